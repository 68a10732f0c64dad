"""The members of a tar, found from its headers or from the index that `kinoloom pack` puts first."""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt

from kinoloom.core.errors import InputError
from kinoloom.core.settings import Count, Ratio, Settings
from kinoloom.core.sound import Track
from kinoloom.io import storage

INDEX = "__index__"
"""The name of the index member. WebDataset skips a member with such a name."""

_BLOCK = tarfile.BLOCKSIZE
_PAGE = 1 << 16
_LONGEST_HEADER = 1 << 15
"""The most bytes in an extended header. Python's time to parse one can grow with the square of its length."""
_LONGEST_PADDING, _LONGEST_INDEX = 1 << 20, 1 << 28
_COMPRESSED = {
    b"\x1f\x8b\x08": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ\0": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
    b"\x04\x22\x4d\x18": "unlz4",
}


def _positive(value: Fraction) -> Fraction:
    if not value:
        raise ValueError("it should be above 0")
    return value


class Measures(Settings):
    """A member's size and timing, as probing it would find them."""

    width: Count
    height: Count
    frames: Annotated[int, Field(gt=0, lt=2**31)]
    fps: Annotated[Ratio, AfterValidator(_positive)]
    duration: Annotated[Ratio, AfterValidator(_positive)]
    gap: NonNegativeFloat
    amendment: str = ""
    readers: int = 1
    """The `READERS_VERSION` that measured it."""


@dataclass(frozen=True)
class Member:
    name: str
    offset: NonNegativeInt
    size: NonNegativeInt
    text: str | None = None
    measures: Measures | None = None
    track: Track | None = None
    digest: str | None = None
    """With `text`, `measures` and `track`, what an index says of the content as packed, so that it is not read."""


class Contents(Settings):
    """The JSON of an index. Offsets and `size` count from the end of the index's own member."""

    kinoloom: Literal[1]
    size: NonNegativeInt
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Listing:
    members: list[Member]
    fault: str = ""
    reason: str = ""
    """Why some of the tar is not listed."""
    indexed: bool = False
    """Whether the index was taken at its word. If not, a member may have been edited since the index described it."""


class Tar(storage.Pages):
    """One version of a tar. A header and the caption after it cost one request."""

    def __init__(self, location: str, version: storage.Version) -> None:
        super().__init__(location, version, _PAGE)

    def listing(self, *, trust_index: bool = True) -> Listing:
        """The files in it, in order. Raises `InputError` if it is compressed."""
        packed: dict[str, Member] = {}
        members: dict[str, Member] = {}
        found: list[Member] = []
        sparse = ""
        try:
            for header in self._headers():
                name = _normal(header.name)
                if name == INDEX and (contents := self._contents(header)):
                    if trust_index and not found and (indexed := self._from_index(header, contents)):
                        return Listing(indexed, indexed=True)
                    packed = {each.name: each for each in contents.members}
                if header.issparse():
                    sparse = sparse or name
                elif header.isreg():
                    place = Member(name, header.offset_data, header.size)
                    members[name] = replace(packed.get(name, place), offset=place.offset, size=place.size)
                    found.append(members[name])
                elif linked := members.get(_link_target(header)):
                    found.append(replace(linked, name=name))
        except _Broken as broken:
            return Listing(found, *self._explain(*broken.args))
        if sparse:
            reason = f"{self.location} holds {sparse} as a sparse file, which is left out; pack it without --sparse."
            return Listing(found, "sparse member", reason)
        return Listing(found)

    def _headers(self) -> Iterator[tarfile.TarInfo]:
        """Each member's header. The end is checked here, as `tarfile` takes a truncated or bad header for it."""
        offset = 0
        while True:
            block = self.read(offset, _BLOCK)
            if len(block) < _BLOCK:
                raise _Broken(offset, True)
            if any(block):
                header, offset = self._header(offset)
                yield header
                continue
            # The end, unless more follows the padding: tars get joined with `cat`, and downloads are left with holes.
            rest = self.read(offset, _PAGE)
            if len(rest) == _PAGE and not any(rest) and self.size - offset > _LONGEST_PADDING:
                raise _Broken(offset, False)
            while rest and not any(rest):
                offset += len(rest)
                rest = self.read(offset, _PAGE)
            if not rest:
                return
            offset += (len(rest) - len(rest.lstrip(b"\0"))) // _BLOCK * _BLOCK

    def _header(self, offset: int) -> tuple[tarfile.TarInfo, int]:
        """The member that starts at an offset, and the offset of the next."""
        cursor = _Cursor(self, offset)
        try:
            archive = tarfile.TarFile(fileobj=cursor, encoding="utf-8", errors="backslashreplace")  # type: ignore[arg-type]
            header = archive.next()
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
            header = None
        if header is None or header.size < 0 or archive.offset <= offset:
            begun = offset + _BLOCK < self.size or self.read(offset + 257, 5) == b"ustar"  # as a long name's header is
            raise _Broken(offset, begun and cursor.tell() >= self.size)
        if archive.offset > self.size:
            raise _Broken(offset, True)
        return header, archive.offset

    def _contents(self, header: tarfile.TarInfo) -> Contents | None:
        try:
            return Contents.model_validate_json(self.read(header.offset_data, min(header.size, _LONGEST_INDEX)))
        except ValueError:
            return None

    def _from_index(self, header: tarfile.TarInfo, contents: Contents) -> list[Member]:
        """The members that an index lists, or none if the tar's size or last header shows that it has been changed."""
        start = header.offset_data + padded(header.size)
        try:
            members = [replace(each, offset=start + each.offset) for each in contents.members]
            if start + contents.size != self.size or any(each.offset + each.size > self.size for each in members):
                return []
            last, _ = self._header(members[-1].offset - _BLOCK)
        except (ValueError, IndexError, _Broken):
            return []
        return members if (last.name, last.size) == (members[-1].name, members[-1].size) else []

    def _explain(self, offset: int, truncated: bool) -> tuple[str, str]:
        """The fault and the reason for a tar that cannot be read past `offset`."""
        head = self.read(0, 8)
        for magic, program in _COMPRESSED.items():
            if offset == 0 and head.startswith(magic):
                raise InputError(
                    f"{self.location} is compressed, so its samples cannot be read one by one; "
                    f"turn it into a plain .tar with {program}."
                )
        if truncated:
            return "truncated shard", (
                f"{self.location} is truncated: it stops at byte {self.size:,} with no end marker, "
                "and any later samples are lost; copy it again."
            )
        if offset == 0:
            return "unreadable shard", f"{self.location} is not a tar; replace or remove it."
        return "damaged shard", (
            f"{self.location} is damaged at byte {offset:,}, and any later samples are lost; copy it again."
        )


def padded(size: int) -> int:
    return size + -size % _BLOCK


class _Broken(Exception):
    """A tar cannot be read further. The arguments are the offset, and whether the tar is truncated there."""


class _Cursor:
    """As much of a file as `tarfile` needs to read one header."""

    def __init__(self, tar: Tar, position: int) -> None:
        self._tar, self._position = tar, position

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_HEADER:
            raise tarfile.ReadError
        data = self._tar.read(self._position, count)
        self._position += len(data)
        return data

    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position


def _normal(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _link_target(header: tarfile.TarInfo) -> str:
    """The name that a link member points to. `tar` stores the second of two hard-linked files as a link."""
    if header.issym():
        return _normal(posixpath.join(posixpath.dirname(header.name), header.linkname))
    return _normal(header.linkname) if header.islnk() else ""
