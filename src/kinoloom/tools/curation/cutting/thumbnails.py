"""A run of frames shrunk to 64×36, and the ways in which the cut detectors compare them."""

from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoloom.data.specs import Pixels

SIZE = WIDTH, HEIGHT = 64, 36
"""Every picture is stretched to this, whatever its shape."""
BLACK_LEVEL = 24
"""The brightest that a black bar or a black frame may be, of 255."""
UNRELATED = 0.33
"""The mismatch above which two frames show different things."""

Floats = NDArray[np.float32]

_NOISE = 0.0025 * WIDTH * HEIGHT
"""Added to both sides of a correlation, so that two pictures with no detail count as alike."""
_GROSS_TINT = 100
_PADDED = 54, 96
_GRID = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), axis=-1).astype(np.float32)


class Thumbnails:
    """Consecutive frames, uint8 RGB [T, 36, 64, 3], that come at about `fps` a second."""

    def __init__(self, pixels: Pixels, fps: float) -> None:
        self.pixels, self.fps = pixels, fps
        self.luma = luma_of(pixels.reshape(-1, WIDTH, 3)).reshape(-1, HEIGHT, WIDTH)
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(0)
        self._mismatches: dict[tuple[int, int], float] = {}

    def __len__(self) -> int:
        return len(self.pixels)

    def frames_in(self, seconds: float) -> int:
        return max(round(seconds * self.fps), 1)

    @cached_property
    def change(self) -> Floats:
        """How much each frame differs from the one before, in levels: the mean absolute difference, [T]."""
        steps = (cv2.norm(a, b, cv2.NORM_L1) for a, b in zip(self.pixels, self.pixels[1:], strict=False))
        return np.array([0, *steps], np.float32) / self.pixels[0].size

    @cached_property
    def brightness(self) -> Floats:
        """Each frame's mean level between any black bars, [T]."""
        return np.array([cv2.mean(each)[0] for each in self.insides], np.float32)

    @cached_property
    def pictures(self) -> list[tuple[slice, slice]]:
        """Each frame's rows and columns without any black bars, whose edges would make all frames look alike."""
        rows, columns = (_inside_bars(self.luma.max(axis=axis) > BLACK_LEVEL // 4) for axis in (2, 1))
        return list(zip(rows, columns, strict=True))

    @cached_property
    def insides(self) -> list[Pixels]:
        """Each frame's luma between any black bars."""
        return [frame[picture] for frame, picture in zip(self.luma, self.pictures, strict=True)]

    @cached_property
    def detail(self) -> Floats:
        """The frames less their blurred selves, [T, 36, 64]. Unrelated pictures are uncorrelated in this."""
        detail = np.zeros(self.luma.shape, np.float32)
        for luma, picture, out in zip(self.insides, self.pictures, detail, strict=True):
            inside = luma.astype(np.float32)
            out[picture] = inside - cv2.blur(inside, (7, 7))
        return detail

    def flow(self, first: int, second: int) -> Floats:
        """Where each pixel of one frame has gone in another, [36, 64, (x, y)]."""
        return self._flow.calc(self.luma[first], self.luma[second], None)  # type: ignore[call-overload]

    def mismatch(self, first: int, second: int) -> float:
        """How unlike two frames are once motion and lighting are allowed for: 0 if alike, and 0.35 to 1 if unrelated.

        It is one less the correlation of their detail, after the best shift and then optical flow have aligned them.
        A gross change of colour counts too, as two plain backgrounds have little detail to differ in.
        """
        if (first, second) not in self._mismatches:
            a, b = (_compressed(self.detail[each]) for each in (first, second))
            shift = _best_shift(a, b)
            a, b = a * _warped(np.ones_like(a), shift), _warped(b, shift)
            flow = self._flow.calc(_as_bytes(a), _as_bytes(b), None)  # type: ignore[call-overload]
            warped = _warped(b, flow)
            tint = np.subtract(cv2.mean(self.pixels[first]), cv2.mean(self.pixels[second]))[:3].std() / _GROSS_TINT
            self._mismatches[first, second] = max(1 - max(_correlation(a, b), _correlation(a, warped)), min(tint, 1))
        return self._mismatches[first, second]


def luma_of(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.uint8, copy=False)


def _warped(picture: Floats, flow: Floats) -> Floats:
    """A picture read at each pixel's place plus `flow`, with zeros beyond its edges."""
    x, y = np.moveaxis(_GRID + flow, -1, 0)
    return cv2.remap(picture, x, y, cv2.INTER_LINEAR).astype(np.float32, copy=False)


def _inside_bars(lit: NDArray[np.bool_]) -> list[slice]:
    """For each frame's flags [T, lines], the lines between two bars, less the one at each edge that is partly bar."""
    count = lit.shape[1]
    bars = np.minimum(lit.argmax(axis=1), lit[:, ::-1].argmax(axis=1))
    bars = np.minimum(bars + (bars > 0), count * 3 // 8)
    return [slice(bar, count - bar) for bar in bars.tolist()]


def _compressed(detail: Floats) -> Floats:
    """Detail with its strong edges weakened, so that a logo or a subtitle does not outweigh the picture."""
    return detail / (np.abs(detail) + 6)


def _as_bytes(compressed: Floats) -> Pixels:
    return (compressed * 127 + 128).astype(np.uint8)


def _correlation(a: Floats, b: Floats) -> float:
    return float((np.vdot(a, b) + _NOISE) / np.sqrt((np.vdot(a, a) + _NOISE) * (np.vdot(b, b) + _NOISE)))


def _best_shift(a: Floats, b: Floats) -> Floats:
    """The (x, y) by which `b` is `a` moved, up to half the width and height."""
    scores = np.fft.irfft2(np.fft.rfft2(a, _PADDED).conj() * np.fft.rfft2(b, _PADDED), _PADDED)
    peak, sides = np.array(np.unravel_index(scores.argmax(), _PADDED)), np.array(_PADDED)
    return ((peak + sides // 2) % sides - sides // 2)[::-1].astype(np.float32)
