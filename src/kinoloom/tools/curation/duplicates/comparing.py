"""Whether two shots hold the same moments. Alike pictures are not enough: they must also change alike."""

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoloom.tools.curation.tracks import MICROSECONDS, Tracks

RATE = 24
"""Both shots are resampled to this many frames a second."""

Signatures = NDArray[np.float32]
"""A shot's signatures at `RATE`, [T, 144]."""

_SAME_PICTURE, _SAME_CHANGE = 0.98, 0.82
_ALIKE_FRAME = 0.8
_STILL_LEVELS = 0.5
"""A shot that varies less than this has no change to compare, only noise."""
_SAME_STILL = 0.12
"""How far any cell of two such shots may differ, as a share of the picture's contrast, beyond the noise."""


def resampled(tracks: Tracks) -> NDArray[np.uint8]:
    """A shot's signatures at `RATE`."""
    seconds = (tracks.time - tracks.time[0]) / MICROSECONDS
    return tracks.signature[np.searchsorted(seconds, (np.arange(int(seconds[-1] * RATE) + 1) + 0.5) / RATE) - 1]


def smoothed(frames: NDArray[np.uint8]) -> Signatures:
    """Signatures averaged over a sixth of a second, so that dropped or repeated frames matter little."""
    padded = np.concatenate([frames[:1], frames, frames[-1:], frames[-1:]], dtype=np.float32)
    return (padded[:-3] + padded[1:-2] + padded[2:-1] + padded[3:]) / np.float32(4)


def shared_frames(a: Signatures, b: Signatures) -> int:
    """How many frames two shots have in common, or 0 unless that is at least half of the shorter."""
    if (len(a) == 1) != (len(b) == 1):  # a still is no copy of a video, nor the other way round
        return 0
    if not _may_overlap(*sorted((a, b), key=len)):
        return 0
    offset = _best_offset(a, b)
    a, b = a[max(offset, 0) : len(b) + offset], b[max(-offset, 0) : len(a) - offset]
    picture_a, picture_b = a.mean(axis=0), b.mean(axis=0)
    if _correlation(a - a.mean(), b - b.mean()) < _SAME_PICTURE:
        return 0
    change_a, change_b = a - picture_a, b - picture_b
    if max(change_a.std(), change_b.std()) > _STILL_LEVELS:
        return len(a) if _correlation(change_a, change_b) > _SAME_CHANGE else 0
    difference = picture_a - picture_b
    return len(a) if np.abs(difference - difference.mean()).max() < 6 + _SAME_STILL * picture_a.std() else 0


def _may_overlap(shorter: Signatures, longer: Signatures) -> bool:
    """Whether the longer shot has a frame like the shorter's middle one, which any half of that includes.

    In a large set most pairs share a hash by chance, and this spares aligning them.
    """
    middle = shorter[len(shorter) // 2]
    middle, frames = middle - middle.mean(), longer - longer.mean(axis=1, keepdims=True)
    energies = np.einsum("tn,tn->t", frames, frames) * (middle @ middle)
    return bool(np.any(frames @ middle >= _ALIKE_FRAME * np.sqrt(energies)))


def _best_offset(a: Signatures, b: Signatures) -> int:
    """The frame of `a` at which `b` begins, for the least squared difference. It is negative if `b` begins first."""
    a, b = a - a.mean(axis=1, keepdims=True), b - b.mean(axis=1, keepdims=True)
    centre, length = a.mean(axis=0), cv2.getOptimalDFTSize(len(a) + len(b))
    a, b = a - centre, b - centre
    products = np.fft.irfft(
        (np.fft.rfft(a, length, axis=0) * np.fft.rfft(b, length, axis=0).conj()).sum(axis=1), length
    )
    least = (min(len(a), len(b)) + 1) // 2
    offsets = np.arange(least - len(b), len(a) - least + 1)
    first, stop = np.maximum(offsets, 0), np.minimum(offsets + len(b), len(a))
    sums_a, sums_b = (np.append(0, np.cumsum((each * each).sum(axis=1), dtype=np.float64)) for each in (a, b))
    squares = sums_a[stop] - sums_a[first] + sums_b[stop - offsets] - sums_b[first - offsets] - 2 * products[offsets]
    overlap = stop - first
    # Of offsets that fit about as well, as in a shot that repeats itself or hardly moves, the longest overlap wins.
    errors = np.maximum(squares / overlap, 0) + 0.05 * a.shape[1]
    return int(offsets[np.argmin(errors / overlap)])


def _correlation(a: Signatures, b: Signatures) -> float:
    return float(np.vdot(a, b) / np.sqrt(float(np.vdot(a, a)) * float(np.vdot(b, b)) + 1e-6))
