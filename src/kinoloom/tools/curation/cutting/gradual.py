"""Finding dissolves, in which one shot is blended into the next, and fades to or from black or white."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoloom.tools.curation.cutting.thumbnails import UNRELATED, WIDTH, Floats, Thumbnails

LONGEST_SECONDS = 4
"""The longest dissolve or fade that is followed to its end."""

_HALF_SPANS_SECONDS = (0.08, 0.12, 0.16, 0.24, 0.32, 0.48, 0.64, 1.0)
_MOST_MISFIT = 0.3
_MISFIT_PER_SECOND = 0.2
"""The further apart the frames, the more their shots have moved, and the less a blurred pan can pass for a blend."""
_FAINT_LEVELS = 28
"""How near to black or white a fade must come. A quick one may have no frame that is quite blank."""


def find_dissolves(frames: Thumbnails, shot: range) -> Iterator[range]:
    """The dissolves between two hard cuts.

    A frame in the middle of one is the mean of two unrelated frames at equal distances before and after it. It then
    also has half of their detail's energy, whereas a frame in the middle of any motion keeps all of it.
    """
    detail = frames.detail[shot.start : shot.stop].reshape(len(shot), -1)
    stacked = frames.pixels[shot.start : shot.stop].reshape(-1, WIDTH, 3)
    coarse = cv2.resize(stacked, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)  # motion matters less in these
    coarse = coarse.reshape(len(shot), -1).astype(np.float32)
    halves = {frames.frames_in(seconds) for seconds in _HALF_SPANS_SECONDS}
    candidates = sorted(
        each
        for half in halves
        if 2 * half < len(shot)
        for each in _blends(detail, coarse, half, _MOST_MISFIT + _MISFIT_PER_SECOND * max(half / frames.fps - 0.2, 0))
    )

    taken = np.zeros(len(shot), bool)
    for _, middle, half in candidates:
        first, last = middle - half, middle + half
        if taken[first : last + 1].any() or frames.mismatch(shot[first], shot[last]) < UNRELATED:
            continue
        blended = _extent(coarse, first, last)
        taken[blended.start : blended.stop] = True
        yield shot[blended.start : blended.stop]


def _blends(detail: Floats, coarse: Floats, half: int, most: float) -> Iterator[tuple[float, int, int]]:
    """The frames that look like the mean of those `half` before and after: (misfit, frame, half)."""
    before, middle, after = slice(None, -2 * half), slice(half, -half), slice(2 * half, None)
    energy = _mean_product(detail, detail) + 0.5
    shared = _mean_product(detail[before], detail[after])
    likeness = shared / np.sqrt(energy[before] * energy[after])
    surplus = energy[middle] / ((energy[before] + energy[after]) / 4 + shared / 2) - 1
    across, off = coarse[after] - coarse[before], coarse[middle] - (coarse[before] + coarse[after]) / 2
    distance = np.sqrt(_mean_product(across, across))
    misfit = np.sqrt(_mean_product(off, off)) / np.maximum(distance, 1) + 0.3 * (np.abs(surplus) + likeness)
    for at in np.flatnonzero((misfit < most) & (distance > 8) & (likeness < 0.5) & (np.abs(surplus) < 0.35)).tolist():
        yield float(misfit[at]), at + half, half


def _mean_product(a: Floats, b: Floats) -> Floats:
    return np.einsum("tn,tn->t", a, b) / a.shape[1]


def _extent(coarse: Floats, first: int, last: int) -> range:
    """The frames over which the picture moves steadily in the direction from frame `first` to frame `last`."""
    middle, quarter, reach = (first + last) // 2, max((last - first) // 4, 1), last - first + 2
    low = max(middle - reach, 0)
    progress = coarse[low : middle + reach + 1] @ (coarse[last] - coarse[first])
    at = middle - low
    pace = (progress[at + quarter] - progress[at - quarter]) / (2 * quarter)
    start, stop = middle - _ramp_length(-progress[at::-1], pace), middle + _ramp_length(progress[at:], pace)
    spare = (stop - start) // 10  # an eased dissolve begins too slowly to be seen
    return range(max(start - spare, 0), min(stop + spare + 1, len(coarse)))


def _ramp_length(values: NDArray[np.floating], pace: float) -> int:
    """For how many steps some values go on rising at a good part of `pace`. A repeated frame does not end the rise."""
    return int(np.argmax(values - 0.3 * pace * np.arange(len(values))))


def find_fades(frames: Thumbnails, shot: range) -> Iterator[range]:
    """The fades in and out between two hard cuts, each with its faintest frames."""
    level = frames.brightness[shot.start : shot.stop]
    reach, longest = frames.frames_in(0.25), frames.frames_in(LONGEST_SECONDS)
    for depth in (level, 255 - level):
        lowest = cv2.erode(depth[None], np.ones((1, 2 * reach + 1), np.uint8))[0]
        for floor in runs((depth < _FAINT_LEVELS) & (depth <= lowest + 0.5)):
            out = _fade_length(depth[floor.start :: -1][:longest], reach)
            back = _fade_length(depth[floor.stop - 1 :][:longest], reach)
            if len(floor) <= 2 * reach and (out or back):
                yield shot[max(floor.start - out, 0) : floor.stop + back]
            else:  # what lies between is a scene of its own, if only a black one
                yield shot[max(floor.start - out, 0) : floor.start]
                yield shot[floor.stop : floor.stop + back]


def _fade_length(depth: Floats, reach: int) -> int:
    """The frames that a picture takes to emerge, given its distance from black or white. 0 if it does not."""
    steps = min(2 * reach, len(depth) - 1)
    if steps < 2:
        return 0
    # A fade begins at once, and ends where the picture stops brightening for good or for a while.
    pace = float(np.max((depth[1 : steps + 1] - depth[0]) / np.arange(1, steps + 1)))
    pause = np.flatnonzero(depth[steps:] - depth[:-steps] <= 0.15 * pace * steps + 0.5)
    length = _ramp_length(depth[: pause[0] + 1] if len(pause) else depth, pace / 2)
    return length + 1 + length // 10 if length > 1 and depth[length] > 4 * depth[0] + 6 else 0


def runs(flags: NDArray[np.bool_]) -> list[range]:
    """Each stretch of consecutive flags that are set."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
