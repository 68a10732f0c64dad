"""The part of a frame that its container says to show: QuickTime's clean aperture, or Matroska's PixelCrop.

FFmpeg reads both, but leaves it to the player to crop, and PyAV does not pass them on.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from av.container import InputContainer
from av.video.stream import VideoStream

from kinoloom.io.media.source import File

_MOST_CHILDREN = 256  # Headers come well before that, and a fragmented file has a box for every second.
_SEGMENT, _TRACKS, _TRACK, _VIDEO = b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_SIZE_AND_MARGINS = (b"\xb0", b"\xba", b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")
"""PixelWidth and PixelHeight, then PixelCropLeft, Top, Right and Bottom."""

_Children = Callable[[File, range], Iterator[tuple[bytes, range]]]
"""Lists the boxes or elements in a range of bytes, each as its name and the range of its content."""


class Aperture(NamedTuple):
    """A rectangle of a frame as it is stored, before any turning."""

    left: int
    top: int
    width: int
    height: int

    def crops(self, width: int, height: int) -> bool:
        """Whether it is a proper part of such a frame. It is the whole where the codec has made the same crop."""
        inside = 0 <= self.left <= width - self.width and 0 <= self.top <= height - self.height
        return inside and min(self.width, self.height) > 0 and (self.width, self.height) != (width, height)


def find_aperture(file: File, container: InputContainer, stream: VideoStream) -> Aperture | None:
    with suppress(struct.error, ZeroDivisionError):  # Players, too, ignore one that is malformed.
        if container.format.name.startswith("mov"):
            return _clean_aperture(file, stream.id)
        if container.format.name.startswith("matroska"):
            return _pixel_crop(file, container.streams.video.index(stream))
    return None


def _clean_aperture(file: File, track_id: int) -> Aperture | None:
    for track in _descend(file, range(file.size), _boxes, b"moov", b"trak"):
        header = _content(file, next(_descend(file, track, _boxes, b"tkhd"), range(0)))
        if struct.unpack_from(">I", header, 20 if header[:1] == b"\1" else 12) != (track_id,):
            continue
        for table in _descend(file, track, _boxes, b"mdia", b"minf", b"stbl", b"stsd"):
            for _, entry in islice(_boxes(file, table[8:]), 1):
                stored_width, stored_height = struct.unpack_from(">HH", _content(file, entry), 24)
                for box in _descend(file, entry[78:], _boxes, b"clap"):
                    terms = struct.unpack_from(">8i", _content(file, box))
                    # The offsets are from the frame's centre to the aperture's.
                    width, height, across, down = map(Fraction, terms[::2], terms[1::2])
                    left, top = (stored_width - width) / 2 + across, (stored_height - height) / 2 + down
                    return Aperture(int(left), int(top), round(width), round(height))
        break  # The boxes that follow may be a long way off, in a store.
    return None


def _pixel_crop(file: File, place: int) -> Aperture | None:
    """The aperture of the video track at a `place` among them."""
    for video in islice(_descend(file, range(file.size), _elements, _SEGMENT, _TRACKS, _TRACK, _VIDEO), place, None):
        values = {name: int.from_bytes(_content(file, span)) for name, span in _elements(file, video)}
        width, height, left, top, right, bottom = (values.get(name, 0) for name in _SIZE_AND_MARGINS)
        return Aperture(left, top, width - left - right, height - top - bottom) if left + top + right + bottom else None
    return None


def _descend(file: File, span: range, children: _Children, *path: bytes) -> Iterator[range]:
    """The content of every box or element at a path of names."""
    for name, content in islice(children(file, span), _MOST_CHILDREN):
        if name == path[0]:
            yield from _descend(file, content, children, *path[1:]) if path[1:] else [content]


def _boxes(file: File, span: range) -> Iterator[tuple[bytes, range]]:
    while len(header := _content(file, span[:16])) >= 8:
        size, start = int.from_bytes(header[:4]) or len(span), 8
        if size == 1:
            size, start = int.from_bytes(header[8:]), 16
        if size < start:
            return
        yield header[4:8], span[start:size]
        span = span[size:]


def _elements(file: File, span: range) -> Iterator[tuple[bytes, range]]:
    # An EBML element is a name, a size and content. The leading zeros of the first two give their lengths.
    while (header := _content(file, span[:12])) and (named := 9 - header[0].bit_length()) < len(header):
        sized = 9 - header[named].bit_length()
        start = named + sized
        end = start + (int.from_bytes(header[named:start]) & (1 << 7 * sized) - 1)
        yield header[:named], span[start:end]
        span = span[end:]


def _content(file: File, span: range) -> bytes:
    """The first bytes of a range, which hold every field that is read here."""
    return file.read_at(span.start, min(len(span), 32))
