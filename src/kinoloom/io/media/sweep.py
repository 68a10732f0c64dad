"""Decoding every frame of a video once, for work that looks at all of them, and only at a small size."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Size
from kinoloom.io.media.convert import Converter, Picture, Pixels
from kinoloom.io.media.read import Reader, open_reader
from kinoloom.io.media.source import Source

__all__ = ["Picture", "Sweep", "open_sweep"]


class Sweep:
    """The frames of a source that are shown from `start` up to `end`, which are numbered from 0 here."""

    def __init__(self, reader: Reader, start: Fraction, end: Fraction | None) -> None:
        self._reader, timeline = reader, reader.timeline
        self._start, self._end = start, min(end or timeline.duration, timeline.duration)
        first = timeline.last_before(start + timeline.interval / 2)
        self._numbers = range(first, max(timeline.last_inside(self._end), first) + 1)
        self._converters: dict[tuple[Size, bool], Converter] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def seconds_at(self, frame: int) -> Fraction:
        """When a frame appears in its file. Frame 0 gives the sweep's start, and the one after the last its end."""
        if not 0 < frame < len(self):
            return self._end if frame else self._start
        timeline = self._reader.timeline
        return (timeline.ticks[self._numbers[frame]] - timeline.ticks[0]) * timeline.time_base

    def times(self) -> NDArray[np.float64]:
        """`seconds_at` for every frame and for the end, [frames + 1]."""
        timeline = self._reader.timeline
        ticks = np.asarray(timeline.ticks[self._numbers.start + 1 : self._numbers.stop]) - timeline.ticks[0]
        return np.concatenate([[float(self._start)], ticks * float(timeline.time_base), [float(self._end)]])

    def __iter__(self) -> Iterator[Picture]:
        """The decoded frames. Raises `UnusableError` on reaching damage."""
        with closing(self._reader.pictures(self._numbers)) as pictures:
            yield from pictures

    def pixels(self, picture: Picture, size: Size, *, nearest: bool = False) -> Pixels:
        """A frame as upright RGB, stretched to `size`. With `nearest`, only that many of its pixels are read."""
        if (size, nearest) not in self._converters:
            self._converters[size, nearest] = Converter(size, "stretch", nearest=nearest)
        return self._converters[size, nearest](picture)


@contextmanager
def open_sweep(
    source: Source, name: str, start: Fraction = Fraction(0), end: Fraction | None = None
) -> Iterator[Sweep]:
    with open_reader(source, name) as reader:
        yield Sweep(reader, start, end)
