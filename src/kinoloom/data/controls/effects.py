"""The controls that are computed from frames, with Cosmos's presets and training ranges."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

import numpy as np

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.data.settings.controls import Preset
from kinoloom.data.specs import Effect, Pixels

_EDGE_PRESETS = {
    "none": (20, 50),
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
_BLUR_PRESETS = {"very_low": (1, 4), "low": (4, 4), "medium": (2, 10), "high": (1, 16), "very_high": (4, 16)}


@cache
def _opencv() -> Any:
    import cv2

    cv2.setNumThreads(1)  # Workers already fill the cores, and a thread pool does not survive their fork.
    return cv2


# If other code has started OpenCV's threads, they must be stopped here: a forked worker would wait for them for ever.
if sys.platform == "linux":
    os.register_at_fork(before=lambda: "cv2" in sys.modules and _opencv())


@dataclass(frozen=True)
class Edges:
    """Canny's edges of the colour picture, white on black."""

    low: int
    high: int

    @classmethod
    def drawn(cls, chance: np.random.Generator) -> "Edges":
        low = int(chance.integers(20, 100))
        return cls(low, low + int(chance.integers(50, 150)))

    def __call__(self, pixels: Pixels) -> Pixels:
        found = np.empty(pixels.shape, np.uint8)
        for frame, output in zip(pixels, found, strict=True):
            output[:] = _opencv().Canny(np.ascontiguousarray(frame), self.low, self.high)[..., None]
        return found

    def stored(self) -> str:
        return f"Edges(low={self.low}, high={self.high})"


@dataclass(frozen=True)
class Blur:
    """A blur: filters applied at 1/`filter_shrink` of the size, then scaling down by `shrink` and up again."""

    filter_shrink: int = 1
    shrink: int = 1
    bilateral: tuple[int, int, int] | None = None
    """The diameter, and σ in colour and in space."""
    gaussian: tuple[int, float] | None = None
    """The kernel's side, and σ."""

    @classmethod
    def drawn(cls, chance: np.random.Generator) -> "Blur":
        filter_shrink, shrink, diameter, colour, space, side = chance.integers(
            (1, 4, 15, 100, 50, 21), (4, 17, 49, 299, 149, 29), endpoint=True
        ).tolist()
        bilateral, gaussian = (diameter, colour, space), (side | 1, float(chance.uniform(10.5, 14.5)))
        filters = [(bilateral, None), (None, gaussian), (bilateral, gaussian)][chance.choice(3, p=[0.3, 0.5, 0.2])]
        return cls(filter_shrink, shrink, *filters)

    def __call__(self, pixels: Pixels) -> Pixels:
        blurred = np.empty(pixels.shape, np.uint8)
        for frame, output in zip(pixels, blurred, strict=True):
            output[:] = self._coarsen(self._filter(np.ascontiguousarray(frame)))
        return blurred

    def stored(self) -> str:
        filters = f"bilateral={self.bilateral}, gaussian={self.gaussian}"
        return f"Blur(filter_shrink={self.filter_shrink}, shrink={self.shrink}, {filters})"

    def _filter(self, frame: Pixels) -> Pixels:
        cv2, size = _opencv(), frame.shape[1::-1]
        frame = cv2.resize(frame, _shrunk(size, self.filter_shrink), interpolation=cv2.INTER_AREA)
        if self.bilateral:
            frame = cv2.bilateralFilter(frame, *self.bilateral)
        if self.gaussian:
            side, sigma = self.gaussian
            frame = cv2.GaussianBlur(frame, (side, side), sigma)
        return cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR)

    def _coarsen(self, frame: Pixels) -> Pixels:
        from PIL import Image  # OpenCV's bicubic filter does not antialias

        image, bicubic = Image.fromarray(frame), Image.Resampling.BICUBIC
        return np.asarray(image.resize(_shrunk(image.size, self.shrink), bicubic).resize(image.size, bicubic))


@dataclass(frozen=True)
class Paint:
    """A segmentation picture: each object of a label picture in a random colour, on black."""

    key: int

    def __call__(self, pixels: Pixels) -> Pixels:
        colours = rng.generator(self.key).integers(0, 256, (256, 3), np.uint8)
        colours[0] = 0
        return colours[pixels[..., 0]]

    def stored(self) -> str:
        return f"Paint(key={self.key})"


@dataclass(frozen=True)
class OneObject:
    """A mask of one random object among those that cover a `share` of a label picture; all white if none does."""

    key: int
    share: float = 0.0
    invert: bool = False

    def __call__(self, pixels: Pixels) -> Pixels:
        areas = np.sum([np.bincount(frame[..., 0].ravel(), minlength=256) for frame in pixels], axis=0)
        labels = 1 + np.flatnonzero(areas[1:] >= max(self.share * areas.sum(), 1))
        if not len(labels):
            return np.full(pixels.shape, 255, np.uint8)
        inside = pixels == rng.generator(self.key).choice(labels)
        return (inside != self.invert) * np.uint8(255)

    def stored(self) -> str:
        return f"OneObject(key={self.key}, share={self.share}, invert={self.invert})"


def effect(name: str, preset: str | tuple[int, int] = "medium") -> Effect:
    """The effect that computes the control `edge` or `blur`. For edges, two thresholds may stand for the preset."""
    if name not in ("edge", "blur"):
        raise InputError(f"The control {name!r} cannot be computed from a video; use edge or blur, or give its file.")
    if name == "edge" and not isinstance(preset, str):
        return Edges(*preset)
    if not isinstance(preset, str) or preset not in get_args(Preset):
        raise InputError(f"The {name} control has no preset {preset!r}; choose from {', '.join(get_args(Preset))}.")
    if name == "edge":
        return Edges(*_EDGE_PRESETS[preset])
    return Blur() if preset == "none" else Blur(*_BLUR_PRESETS[preset], bilateral=(30, 150, 100))


def edges(pixels: Pixels, preset: str | tuple[int, int] = "medium") -> Pixels:
    """The edge control of uint8 RGB frames, [T, H, W, 3], in three equal channels."""
    return effect("edge", preset)(pixels)


def blur(pixels: Pixels, preset: str = "medium") -> Pixels:
    """The blur control of uint8 RGB frames, [T, H, W, 3]."""
    return effect("blur", preset)(pixels)


def _shrunk(size: tuple[int, ...], factor: int) -> tuple[int, int]:
    return max(size[0] // factor, 1), max(size[1] // factor, 1)
