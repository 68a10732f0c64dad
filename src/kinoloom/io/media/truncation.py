"""Telling a half-copied video from a short one. FFmpeg plays whatever is there and says nothing."""

from kinoloom.core.errors import UnusableError
from kinoloom.io.media.source import File

_EBML = b"\x1a\x45\xdf\xa3"
_EBML_SEGMENT = b"\x18\x53\x80\x67"
_MP4_OPENERS = (b"ftyp", b"moov", b"mdat", b"wide", b"free")


def truncated(name: str, evidence: str) -> UnusableError:
    return UnusableError("truncated", f"{name} is cut short ({evidence}); copy or download it again.")


def check_complete(file: File) -> None:
    """Refuse an MP4, Matroska or AVI file that is shorter than its own header says."""
    head = file.read_at(0, 256)
    if head[4:8] in _MP4_OPENERS:
        _check_mp4(file)
    elif head.startswith(_EBML):
        _check_matroska(file, head)
    elif head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        size = int.from_bytes(head[4:8], "little")
        if size != 0xFFFFFFFF:  # A stream that was written to a pipe does not know its size.
            _check_size(file, 8 + size)
            _check_end_written(file)


def _check_size(file: File, declared: int) -> None:
    if declared > file.size:
        raise truncated(file.label, f"it has {file.size:,} of at least {declared:,} bytes")


def _check_mp4(file: File) -> None:
    """Walk the top-level boxes as far as the index and the media. Cameras append data of their own after those."""
    offset, awaited = 0, {b"moov", b"mdat"}
    for _ in range(64):  # Real files have a handful before these two.
        header = file.read_at(offset, 16)
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        elif size == 0:
            size = file.size - offset
        if size < 8:
            break
        offset += size
        _check_size(file, offset)
        awaited.discard(header[4:8])
        if not awaited:
            return
    if b"moov" in awaited:
        raise truncated(file.label, "its index, which is written last, is missing")


def _check_matroska(file: File, head: bytes) -> None:
    start = head.find(_EBML_SEGMENT) + len(_EBML_SEGMENT)
    if not len(_EBML_SEGMENT) <= start < len(head):
        return
    # The leading zeros of an EBML number give its length. All ones means unknown, as in a live recording.
    length = 9 - head[start].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(head[start : start + length]) & unknown
    if size == unknown:
        return
    _check_size(file, start + length + size)
    _check_end_written(file)


def _check_end_written(file: File) -> None:
    """Refuse an AVI or Matroska file that ends in zeros, with which downloaders fill a file before writing it."""
    if file.size > 4096 and not any(file.read_at(file.size - 4096, 4096)):
        raise truncated(file.label, "its end was never written")
