"""What each frame is: part of a shot, or of something between shots."""

from enum import IntEnum
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kinoloom.tools.curation.cutting.gradual import find_dissolves, find_fades, runs
from kinoloom.tools.curation.cutting.hard_cuts import find_cuts, find_flashes
from kinoloom.tools.curation.cutting.thumbnails import BLACK_LEVEL, Thumbnails

_BLANK_LEVELS = 10
"""A picture whose lightest and darkest parts are no further apart shows nothing."""


class Label(IntEnum):
    """The name of each but the first, in lower case, is the reason for which such frames are rejected."""

    SHOT = 0
    DISSOLVE = 1
    FADE = 2
    BLACK = 3
    BLANK = 4
    FROZEN = 5
    DAMAGED = 6


def label_frames(frames: Thumbnails) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Each frame's label, and whether a hard cut comes just before it. Frozen frames are found by their times."""
    flashes = find_flashes(frames)
    cuts = find_cuts(frames, flashes)
    labels = np.zeros(len(frames), np.uint8)
    shots = [range(start, stop) for start, stop in pairwise([0, *cuts, len(frames)])]
    for label, find in ((Label.DISSOLVE, find_dissolves), (Label.FADE, find_fades)):
        for found in (each for shot in shots for each in find(frames, shot)):
            if not any(flash.start in found and len(found) <= len(flash) + 4 for flash in flashes):
                labels[found.start : found.stop] = label

    for run in runs(labels > 0):  # a fade is also a dissolve, from or to nothing
        labels[run.start : run.stop] = labels[run.start : run.stop].max()

    empty = emptiness(frames)
    for flash in flashes:
        empty[flash.start : flash.stop] = Label.SHOT
    for run in runs(empty > 0):
        if len(run) > frames.frames_in(0.5) or not labels[max(run.start - 1, 0) : run.stop + 1].any():
            labels[run.start : run.stop] = empty[run.start : run.stop]
        else:  # the bottom of a fade
            labels[run.start : run.stop] = Label.FADE
    return labels, np.isin(np.arange(len(frames)), cuts)


def emptiness(frames: Thumbnails) -> NDArray[np.uint8]:
    """For each frame, `BLACK`, `BLANK` if it is all of another colour, or else `SHOT`."""
    blank = np.array([np.ptp(each) <= _BLANK_LEVELS for each in frames.insides])
    black = frames.luma.max(axis=(1, 2)) <= BLACK_LEVEL
    return np.where(black, Label.BLACK, np.where(blank, Label.BLANK, Label.SHOT)).astype(np.uint8)
