"""When each frame is shown, and which frame is on show at a given time. All times are exact fractions."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Integral, Rational, Real

import numpy as np

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import exact_rate

Number = Fraction | int | float

END_ROUNDING = Fraction(1, 1000)
"""A frame that appears no more than this many seconds before a span's end is taken to come after it."""


def exact(value: Number, name: str) -> Fraction:
    """The fraction that a number stands for: 0.1 is 1/10."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} is {value!r}; give a finite number.")
    if isinstance(value, Rational):
        return Fraction(int(value.numerator), int(value.denominator))
    return Fraction(float(value)).limit_denominator(1_000_000)


def whole(value: object, name: str, *, least: int, most: int | None = None) -> int:
    """A caller's whole number, within bounds."""
    if not isinstance(value, Integral) or int(value) < least or (most and int(value) > most):
        bounds = f"from {least} to {most:,}" if most else f"{least} or more"
        raise InputError(f"{name} is {value!r}; give a whole number, {bounds}.")
    return int(value)


def checked_start(start_seconds: Number) -> Fraction:
    start = exact(start_seconds, "start_seconds")
    if start < 0:
        raise InputError(f"start_seconds is {start_seconds}; give 0 or more.")
    return start


def checked_rate(fps: Number) -> Fraction:
    """A caller's `fps` as a fraction above 0. A float is read as in a recipe, so 29.97 is 30000/1001."""
    rate = exact(fps, "fps")
    if rate > 0 and not isinstance(fps, Rational):
        rate = exact_rate(float(fps))
    if rate <= 0:
        raise InputError(f"fps is {fps}; give a rate above 0.")
    return rate


@dataclass(frozen=True)
class Timeline:
    """Frame n appears at `(ticks[n] - ticks[0]) * time_base` seconds, and the last one ends at `duration`."""

    ticks: Sequence[int]
    time_base: Fraction
    duration: Fraction

    @classmethod
    def steady(cls, frames: int, fps: Fraction) -> "Timeline":
        """The timeline of frames at a constant rate."""
        return cls(range(frames), 1 / fps, frames / fps)

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def interval(self) -> Fraction:
        """The median time between frames, in seconds."""
        if len(self) == 1:
            return self.duration
        return Fraction(float(np.median(np.diff(self.ticks)))) * self.time_base

    @property
    def gap(self) -> float:
        """The longest time from one frame to the next, in seconds."""
        return float(int(np.diff(self.ticks).max(initial=0)) * self.time_base)

    def resample(self, start: Fraction, fps: Fraction, indices: Iterable[int]) -> list[int]:
        """The source frame for each output frame k: the last whose timestamp is below `start + k/fps + slack`.

        The slack, half of the shorter frame interval, keeps timestamps that a container rounded on the right side.
        """
        slack = min(self.interval, 1 / fps) / 2
        return [self.last_before(start + k / fps + slack) for k in indices]

    def last_inside(self, end: Fraction) -> int:
        """The number of the last frame of a span that ends at `end`, which may have been rounded up a little."""
        return self.last_before(end - min(END_ROUNDING, self.interval / 2))

    def last_before(self, seconds: Fraction) -> int:
        """The number of the last frame that appears before `seconds`, or 0."""
        tick = self.ticks[0] + math.ceil(seconds / self.time_base)
        return max(bisect_left(self.ticks, tick) - 1, 0)
