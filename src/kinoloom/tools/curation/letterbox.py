"""Finding the black bars of letterboxed and pillarboxed video, and the crop that leaves them out."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Box, Size
from kinoloom.data.specs import Pixels
from kinoloom.tools.curation.cutting.thumbnails import BLACK_LEVEL

_THINNEST = 4
"""In pixels. A thinner bar is not worth a crop."""


def margins(lines: Pixels) -> tuple[int, int, bool]:
    """How many of a picture's lines, [lines, samples], are black at its two ends, and whether those are bars.

    Bars are about equally thick, and end in a straight edge. The darkness round a lit object does not.
    """
    lit = (lines.max(axis=1) > BLACK_LEVEL) | (lines.mean(axis=1) > BLACK_LEVEL / 3)
    if not lit.any():
        return len(lines) // 2, len(lines) // 2, False
    first, last = int(lit.argmax()), int(lit[::-1].argmax())
    inside = lines[first : len(lines) - last]
    if min(first, last) < _THINNEST or abs(first - last) > 2 + len(lines) // 50 or len(inside) < len(lines) // 4 + 8:
        return first, last, False
    # Compression rings for a line or two into a bar, which then is no longer black but is still far darker.
    edges = [inside[:8].mean(axis=1), inside[:-9:-1].mean(axis=1)]
    rings = [int(np.argmax(edge > edge.max() / 2)) for edge in edges]
    straight = max((inside[rings[0]] > BLACK_LEVEL / 2).mean(), (inside[-1 - rings[1]] > BLACK_LEVEL / 2).mean()) > 0.6
    return first + rings[0], last + rings[1], bool(straight)


def usual_bars(bars: NDArray[np.float32]) -> list[tuple[int, int]]:
    """For each axis of a video's `Tracks.bars`, its commonest bars, which a shot too dark to show its own also has."""
    found = (Counter(map(tuple, axis[axis[:, 2] == 1, :2].astype(int).tolist())) for axis in bars.swapaxes(0, 1))
    return [each.most_common(1)[0][0] if each else (0, 0) for each in found]


def crop_of(bars: NDArray[np.float32], usual: list[tuple[int, int]], size: Size) -> Box | None:
    """The picture between the bars that last through all of a shot's frames, if there are any."""
    bars = bars[~np.isnan(bars[:, 0, 0])]
    if not len(bars):
        return None
    (top, bottom), (left, right) = map(_lasting, bars.swapaxes(0, 1), usual)
    return (left, top, size[0] - left - right, size[1] - top - bottom) if top or left else None


def _lasting(samples: NDArray[np.float32], usual: tuple[int, int]) -> tuple[int, int]:
    own = samples[samples[:, 2] == 1, :2]
    least = samples[:, :2].min(axis=0) + 2  # ringing
    for candidate in (*([np.median(own, axis=0)] if len(own) else []), np.array(usual)):
        if (least >= candidate).all():
            return int(np.ceil(candidate[0])), int(np.ceil(candidate[1]))
    return 0, 0
