"""Cache entries: one safetensors file for each key, with a checksum. A damaged entry is a missing one."""

import json
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kinoloom.core.errors import KinoloomError
from kinoloom.core.files import PARTIAL_SUFFIX, atomic, check_format

if TYPE_CHECKING:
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

    @property
    def location(self) -> str:
        return str(self.folder)

    def place(self, key: str) -> str:
        """An entry's path or URL."""
        return str(self.path(key))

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
                length = file.read(8)
                header = length + file.read(min(int.from_bytes(length, "little"), 1 << 24))
                return whole_note(header, file.seek(0, 2))
        except OSError:
            return None

    def read(self, key: str) -> bytes | None:
        """The entry's bytes, for `tensors`. This needs no torch, so workers can do it."""
        return self.read_stored(key)

    def read_stored(self, key: str) -> bytes | None:
        """`read`, from where the entry is stored and never from a copy of it."""
        try:
            data = self.path(key).read_bytes()
        except OSError:
            return None
        return data if is_intact(data, self.place(key)) else None

    def remove(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def write(self, key: str, tensors: "Tensors", about: Mapping[str, Any]) -> None:
        from safetensors.torch import save

        metadata = {name: str(value) for name, value in about.items()} | {"format": str(FORMAT), "crc32": _BLANK}
        data = memoryview(save(tensors, metadata))
        start = 8 + int.from_bytes(data[:8], "little")
        blank, checked = (f'"crc32":"{value}"'.encode() for value in (_BLANK, _checksum(data[start:])))
        self._put(key, bytes(data[:start]).replace(blank, checked), data[start:])

    def _put(self, key: str, header: bytes, payload: memoryview) -> None:
        try:
            with atomic(self.path(key), durable=False) as partial, partial.open("wb") as file:
                file.write(header)
                file.write(payload)
        except OSError as error:
            raise KinoloomError(
                f"The cache at {self.folder} cannot be written ({error.strerror}); free some space, move it with "
                'cache.path, or set cache.mode = "off". What it holds so far is intact.'
            ) from error


def tensors(entry: bytes) -> "Tensors":
    """The tensors of an entry that `Store.read` returned."""
    from safetensors.torch import load

    return load(entry)


def whole_note(start: bytes, size: int) -> dict[str, str] | None:
    """The note in an entry's first bytes, if an entry of `size` bytes is as long as they say."""
    length = int.from_bytes(start[:8], "little")
    try:
        header = json.loads(start[8 : 8 + length])
        about = header.pop("__metadata__")
        return about if size == 8 + length + max(entry["data_offsets"][1] for entry in header.values()) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def is_intact(entry: bytes, place: str) -> bool:
    start = 8 + int.from_bytes(entry[:8], "little")
    try:
        about = json.loads(entry[8:start])["__metadata__"]
        check_format(place, int(about["format"]), FORMAT)
        return about["crc32"] == _checksum(memoryview(entry)[start:])
    except (ValueError, KeyError, TypeError):
        return False


def _checksum(payload: memoryview) -> str:
    return f"{zlib.crc32(payload):08x}"
