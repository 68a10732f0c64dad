"""How many frames every clip has at the recipe's frame rate."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Geometry, exact_rate
from kinoloom.core.rng import Ints
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings


@dataclass(frozen=True)
class Timing:
    """The frame rates and lengths of a source's clips.

    A clip is resampled to its base rate. Windows then skip `offset_frames` frames and keep each `frame_stride`th.
    """

    index: Index
    settings: DataSettings
    geometry: Geometry
    keep_rates: bool
    """Whether, with no `fps` in the recipe, a clip's base rate is its own and not the family's."""

    @cached_property
    def _fixed_rate(self) -> Fraction | None:
        fps = self.settings.fps or ("source" if self.keep_rates else self.geometry.fps)
        return None if isinstance(fps, str) else exact_rate(fps)

    def base_rate(self, clip: Clip) -> Fraction:
        """The rate that a clip is resampled to, before `frame_stride`."""
        return self._fixed_rate or (Fraction(self.geometry.fps) if clip.target.still else clip.target.fps)

    def source_rates(self) -> NDArray[np.float64]:
        return self.index.column("fps.n") / self.index.column("fps.d")

    def base_rates(self) -> NDArray[np.float64]:
        return np.full(len(self.index), float(self._fixed_rate)) if self._fixed_rate else self.source_rates()

    def resampled(self, numerator: Ints, denominator: Ints, rows: Any = slice(None)) -> Ints:
        """The frames in durations of `numerator / denominator` seconds: those k for which k / fps is below it."""
        column, rate = self.index.column, self._fixed_rate
        n, d = rate.as_integer_ratio() if rate else (column("fps.n")[rows], column("fps.d")[rows])
        return -(-numerator * n // (denominator * d))

    def frames(self) -> Ints:
        """Each clip's frames at its base rate, or 0 for an image."""
        column = self.index.column
        return np.where(column("frames") == 1, 0, self.resampled(column("duration.n"), column("duration.d")))

    def capacity(self, length: Any) -> Any:
        """The longest window that a span of `length` frames holds."""
        return np.maximum(-((self.settings.offset_frames[0] - length) // self.settings.frame_stride), 0)

    def needed(self, frames: int) -> int:
        """The shortest span that holds a window of `frames`."""
        return self.settings.offset_frames[0] + (frames - 1) * self.settings.frame_stride + 1
