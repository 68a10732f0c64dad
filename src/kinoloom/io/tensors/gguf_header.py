"""The header of a GGUF file: its metadata, and where each tensor lies.

llama.cpp's own reader makes an array of every token in a vocabulary, which for umT5 takes 12 s and 740 MB each time.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""The code in `struct` of each `GGUFValueType` that is a number."""


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    offset: int
    """In bytes, from the start of the first tensor."""

    @property
    def size_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // values * size


class Header:
    """Raises `ValueError` or `struct.error` for a file that is damaged or cut short."""

    def __init__(self, mapped: mmap.mmap) -> None:
        self._mapped, self._at = mapped, 0
        magic, version, tensors, keys = self._unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not begin as versions 2 and 3 do")
        self.metadata = {self._text(): self._value(*self._unpack("I")) for _ in range(keys)}
        self.entries = [self._entry() for _ in range(tensors)]
        self.data_offset = self._at + -self._at % self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if any(self.data_offset + entry.offset + entry.size_bytes > len(mapped) for entry in self.entries):
            raise ValueError("it ends before its last tensor does")

    def _entry(self) -> Entry:
        name, [axes] = self._text(), self._unpack("I")
        *last_axis_first, kind, offset = self._unpack(f"{axes}QIQ")
        return Entry(name, tuple(reversed(last_axis_first)), GGMLQuantizationType(kind), offset)

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._unpack(_NUMBERS[kind])[0]
        if GGUFValueType(kind) == GGUFValueType.STRING:
            return self._text()
        kind, count = self._unpack("IQ")
        if kind in _NUMBERS:
            return self._unpack(f"{count}{_NUMBERS[kind]}")
        return tuple(self._value(kind) for _ in range(count))

    def _text(self) -> str:
        [size] = self._unpack("Q")
        return self._unpack(f"{size}s")[0].decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._mapped, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values
