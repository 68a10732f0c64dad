"""A row's frames going into a model, and the model's pictures going into a file that lines up with the row's video."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from kinoloom.data.index.streams import open_stream
from kinoloom.data.specs import Pixels
from kinoloom.io.media import write_image
from kinoloom.io.media.sweep import Sweep, open_sweep
from kinoloom.io.media.write import timed_video
from kinoloom.tools.curation.frames import Framing
from kinoloom.tools.curation.rows import Row

LONGEST_SIDE = 1280

_CRF = 12
_LONGEST_HOLD_TICKS = 2**30
"""MP4 has 31 bits for a frame's duration."""


class AlignedFrames:
    """Every frame of a row, cropped, and writers for pictures that answer them one for one.

    Training reads a control at its target's times and applies its target's crop. So a file has the whole picture, and
    opens with a black frame that is held until the row starts, which takes no room however late that is.
    """

    def __init__(self, row: Row, sweep: Sweep) -> None:
        self._row, self._sweep, self._framing = row, sweep, Framing.of(row, LONGEST_SIDE)

    def __iter__(self) -> Iterator[Pixels]:
        return (self._sweep.pixels(picture, self._framing.size)[self._framing.kept] for picture in self._sweep)

    @contextmanager
    def writer(self, path: Path) -> Iterator[Callable[[Pixels], None]]:
        """Yield `add(picture)`, to call once for each frame."""
        width, height = self._framing.size
        canvas = np.zeros((height, width, 3), np.uint8)

        def uncropped(picture: Pixels) -> Pixels:
            canvas[self._framing.kept] = picture
            return canvas

        if self._row.end is None:
            yield lambda picture: write_image(path, uncropped(picture))
            return
        times = [self._sweep.seconds_at(frame) for frame in range(len(self._sweep))]
        rate = math.lcm(*(time.denominator for time in times[1:] or [self._row.stream.fps**-1]))
        ticks, written = [math.floor(time * rate) for time in times], count()
        with timed_video(path, self._framing.size, rate, _CRF) as add:
            for tick in range(0, ticks[0], _LONGEST_HOLD_TICKS):
                add(canvas, tick)
            yield lambda picture: add(uncropped(picture), ticks[next(written)])
            add(canvas, max(math.ceil(self._row.end * rate), ticks[-1] + 1))  # so that the last frame lasts to the end


@contextmanager
def aligned_frames(row: Row) -> Iterator[AlignedFrames]:
    with open_sweep(open_stream(row.stream), row.id, row.start, row.end) as sweep:
        yield AlignedFrames(row, sweep)
