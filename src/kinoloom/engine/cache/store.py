"""Cache entries: one safetensors file for each key, with a checksum. A damaged entry is a missing one."""

import json
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import KinoloomError
from kinoloom.core.files import PARTIAL_SUFFIX, atomic, check_format
from kinoloom.families.base import Tensors

FORMAT = 1

_BLANK = "-" * 8
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Store:
    """A folder of cache entries."""

    folder: Path

    @classmethod
    def under(cls, folder: str | Path) -> "Store":
        """The store in the folder that `cache.path` names."""
        return cls(Path(folder, "cache"))

    def path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def __iter__(self) -> Iterator[str]:
        return (path.stem for path in sorted(self.folder.glob("??/*.safetensors")))

    def __contains__(self, key: str) -> bool:
        """Whether an entry is there at its full length. Its checksum is left to `read`."""
        return self.about(key) is not None

    def size(self, key: str) -> int:
        try:
            return self.path(key).stat().st_size
        except FileNotFoundError:
            return 0

    def abandoned(self) -> Iterator[Path]:
        """The half-written files of processes that were killed."""
        for partial in self.folder.glob(f"??/.*{PARTIAL_SUFFIX}"):
            with suppress(FileNotFoundError):  # its writer has just finished
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    yield partial

    def about(self, key: str) -> dict[str, str] | None:
        """The note of what an entry was made from, to show to people. None if the entry is missing or cut short."""
        try:
            with self.path(key).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, 1 << 24)))
                about = header.pop("__metadata__")
                whole = file.seek(0, 2) == 8 + length + max(entry["data_offsets"][1] for entry in header.values())
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return about if whole else None

    def read(self, key: str) -> bytes | None:
        """The entry's bytes, for `tensors`. This needs no torch, so workers can do it."""
        try:
            data = self.path(key).read_bytes()
            start = 8 + int.from_bytes(data[:8], "little")
            about = json.loads(data[8:start])["__metadata__"]
            check_format(self.path(key), int(about["format"]), FORMAT)
            return data if about["crc32"] == _checksum(memoryview(data)[start:]) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, key: str, tensors: Tensors, about: Mapping[str, Any]) -> None:
        from safetensors.torch import save

        metadata = {name: str(value) for name, value in about.items()} | {"format": str(FORMAT), "crc32": _BLANK}
        data = memoryview(save(tensors, metadata))
        start = 8 + int.from_bytes(data[:8], "little")
        blank, checked = (f'"crc32":"{value}"'.encode() for value in (_BLANK, _checksum(data[start:])))
        try:
            with atomic(self.path(key), durable=False) as partial, partial.open("wb") as file:
                file.write(bytes(data[:start]).replace(blank, checked))
                file.write(data[start:])
        except OSError as error:
            raise KinoloomError(
                f"The cache at {self.folder} cannot be written ({error.strerror}); free some space, move it with "
                'cache.path, or set cache.mode = "off". What it holds so far is intact.'
            ) from error


def tensors(entry: bytes) -> Tensors:
    """The tensors of an entry that `Store.read` returned."""
    from safetensors.torch import load

    return load(entry)


def _checksum(payload: memoryview) -> str:
    return f"{zlib.crc32(payload):08x}"
