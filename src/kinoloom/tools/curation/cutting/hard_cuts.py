"""Finding hard cuts: frames that differ from the one before in a way that neither motion nor a flash explains."""

import numpy as np

from kinoloom.tools.curation.cutting.thumbnails import UNRELATED, Floats, Thumbnails

_LEAST_CHANGE = 3.0
"""In levels. A cut between two dark shots changes little more."""
_CONTEXT_SECONDS = 0.25
_FLASH_SECONDS = 0.25
_FLASH_LEVELS = 8


def find_cuts(frames: Thumbnails, flashes: list[range]) -> list[int]:
    """The first frame of each new shot."""
    change = frames.change.copy()
    for flash in flashes:
        change[flash.start : flash.stop + 1] = 0
    return [at for at in np.flatnonzero(change > _LEAST_CHANGE).tolist() if _is_cut(frames, change, at)]


def _is_cut(frames: Thumbnails, change: Floats, at: int) -> bool:
    """Whether a frame stands out from those near it, both in how much it changes and in how badly it can be aligned.

    It is compared with the second largest change nearby. That passes over one other cut, and over the repeated frames
    of animation, while every frame of a pan has others like it.
    """
    reach = max(frames.frames_in(_CONTEXT_SECONDS), 3)
    near = [each for each in range(max(at - reach, 1), min(at + reach + 1, len(frames))) if each != at]
    usual = sorted(near, key=change.__getitem__)[-2:-1]
    ratio = change[at] / (change[usual].sum() + 1)
    calm = {step for step in (-2, -1, 1, 2) if change[at] > 4 * change[at + step : at + step + 1].sum()}
    alone = calm >= {-1, 1} or calm >= {-2, 1} or calm >= {-1, 2}  # or one of the two round a shot of a single frame
    if ratio < 1.2 and not alone:
        return False
    mismatch = frames.mismatch(at - 1, at)
    if alone and mismatch > UNRELATED:  # even among many other cuts
        return True
    # The plainer the jump, the more alike its two sides may be: a jump cut keeps its background.
    excess = mismatch - sum(frames.mismatch(each - 1, each) for each in usual)
    return bool(excess > 0.05 and excess * ratio > 0.6)


def find_flashes(frames: Thumbnails) -> list[range]:
    """The runs of a few bright frames after which the same shot goes on."""
    brightness, flashes = frames.brightness, list[range]()
    for start in (np.flatnonzero(np.diff(brightness) > _FLASH_LEVELS) + 1).tolist():
        if flashes and start <= flashes[-1].stop:
            continue
        before = brightness[start - 1]
        for stop in range(start + 1, min(start + frames.frames_in(_FLASH_SECONDS) + 2, len(frames))):
            if brightness[stop] - before < (brightness[start:stop].max() - before) / 3:
                if frames.mismatch(start - 1, stop) < UNRELATED:
                    flashes.append(range(start, stop))
                break
    return flashes
