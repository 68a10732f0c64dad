"""A row's frames at the size that a model wants."""

import math
from dataclasses import dataclass
from fractions import Fraction

from kinoloom.core.geometry import Size
from kinoloom.data.decode import decode
from kinoloom.data.specs import FrameSlice, Pixels
from kinoloom.tools.curation.rows import Row

_MOST_FPS = 2


@dataclass(frozen=True)
class Framing:
    """A row's whole picture at some size, and the part of that which its crop keeps."""

    size: Size
    kept: tuple[slice, slice]
    """Rows and columns."""

    @classmethod
    def of(cls, row: Row, longest: int) -> "Framing":
        """The framing in which the crop's longer side is at most about `longest`."""
        own = row.stream.width, row.stream.height
        size = even_size(own, min(longest / max(row.size), 1))
        box = row.crop or (0, 0, *own)
        across, down = (
            slice(start * new // old, math.ceil((start + length) * new / old))
            for start, length, new, old in zip(box[:2], box[2:], size, own, strict=True)
        )
        return cls(size, (down, across))


def even_size(size: Size, scale: float) -> Size:
    width, height = (max(2 * round(side * scale / 2), 2) for side in size)
    return width, height


def sample_frames(row: Row, most: int, longest: int) -> Pixels:
    """Up to `most` cropped frames, [T, H, W, 3], at no more than two a second: the middles of equal parts of a row."""
    framing, count = Framing.of(row, longest), max(min(most, math.ceil(row.seconds * _MOST_FPS)), 1)
    step = row.seconds / count
    fps = 1 / step if step else Fraction(1)
    (frames,) = decode([FrameSlice(row.stream, framing.size, range(count), fps, row.start + step / 2, "stretch")])
    return frames[:, *framing.kept]
