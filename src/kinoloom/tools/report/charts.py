"""Line charts, laid out in percent of their frame so that a page can draw them at any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kinoloom.tools.report.page import figure

Reals = NDArray[np.float64]

_POINTS = 160
_DOTS = 40
_TICKS = 4
_LOG_RATIO = 10
"""Values that span more than this get a logarithmic axis, or the first steps would flatten the rest."""


class Stretches(NamedTuple):
    """A series in stretches of steps. Each has the count, sum and extremes of its finite values."""

    counts: Reals
    step_sums: Reals
    sums: Reals
    lows: Reals
    highs: Reals

    @classmethod
    def of(cls, steps: ArrayLike, values: ArrayLike) -> "Stretches":
        """A stretch for each step."""
        at, found = np.asarray(steps, float), np.asarray(values, float)
        at, found = at[np.isfinite(found)], found[np.isfinite(found)]
        return cls(np.ones(len(at)), at, found, found, found)

    @classmethod
    def none(cls) -> "Stretches":
        return cls.of([], [])

    def merged(self, labels: ArrayLike) -> "Stretches":
        """One stretch for each label, in the labels' order."""
        order = np.argsort(labels, kind="stable")
        starts = np.unique(np.asarray(labels)[order], return_index=True)[1]
        ways = np.add, np.add, np.add, np.minimum, np.maximum
        return Stretches(*(way.reduceat(each[order], starts) for way, each in zip(ways, self, strict=True)))


@dataclass(frozen=True)
class Curve:
    """A downsampled series. Each point has the mean, minimum and maximum of a stretch of steps."""

    name: str
    colour: int
    steps: Reals
    means: Reals
    lows: Reals
    highs: Reals
    dashed: bool

    @classmethod
    def of(cls, name: str, colour: int, steps: ArrayLike, values: ArrayLike, *, dashed: bool = False) -> "Curve":
        return cls.over(name, colour, Stretches.of(steps, values), dashed=dashed)

    @classmethod
    def over(cls, name: str, colour: int, stretches: Stretches, scale: float = 1, *, dashed: bool = False) -> "Curve":
        total = len(stretches.counts)
        counts, step_sums, sums, lows, highs = stretches.merged(np.arange(total) * _POINTS // max(total, 1))
        steps = (step_sums / counts).round()
        return cls(name, colour, steps, scale * sums / counts, scale * lows, scale * highs, dashed)


class Tick(NamedTuple):
    percent: float
    label: str


class Line(NamedTuple):
    """A curve as SVG points: its means as `path`, and its range as `band`."""

    curve: Curve
    path: str
    band: str
    dots: bool
    readings: list[tuple[float, str, str]]
    """Each point's place across the chart, step and value, for the pointer to read."""


class Change(NamedTuple):
    """The start of a stage, which a chart marks with an upright line."""

    step: int
    label: str
    description: str
    colour: int | None = None
    """That of its run, where there are several."""


class Chart(NamedTuple):
    title: str
    note: str
    lines: list[Line]
    across: list[Tick]
    up: list[Tick]
    changes: list[tuple[float, Change]]
    """Each with its place across the chart."""


def chart(
    title: str, curves: Sequence[Curve], note: str = "", *, from_zero: bool = False, changes: Sequence[Change] = ()
) -> Chart | None:
    """Lay out curves on shared axes. None if there is nothing to draw."""
    curves = [curve for curve in curves if len(curve.steps)]
    if not curves:
        return None
    means = np.concatenate([curve.means for curve in curves])
    low, high = float(means.min()), float(means.max())
    log = not from_zero and low > 0 and high > _LOG_RATIO * low
    across = _Axis(0, max(1.0, *(float(curve.steps[-1]) for curve in curves)))
    up = _Axis.around(0 if from_zero else low, high, log)

    def points(steps: Reals, values: Reals) -> str:
        return " ".join(f"{x:.2f},{100 - y:.2f}" for x, y in zip(across.place(steps), up.place(values), strict=True))

    def line(curve: Curve) -> Line:
        steps, thinned = curve.steps, (curve.lows < curve.highs).any()
        band = f"{points(steps, curve.highs)} {points(steps[::-1], curve.lows[::-1])}" if thinned else ""
        places = across.place(steps).round(2).tolist()
        readings = list(zip(places, map(figure, map(int, steps)), map(figure, curve.means.tolist()), strict=True))
        return Line(curve, points(steps, curve.means), band, len(steps) <= _DOTS, readings)

    note = ", ".join(filter(None, [note, "log scale" if log else ""]))
    marks = [(round(float(across.place(each.step)), 2), each) for each in changes if each.step <= across.high]
    return Chart(title, note, list(map(line, curves)), across.ticks(finest=1), up.ticks(), marks)


class _Axis(NamedTuple):
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, low: float, high: float, log: bool) -> "_Axis":
        if log:
            return cls(low / 1.3, high * 1.3, log)
        margin = 0.08 * max(high - low, abs(high) / 100) or 1.0
        return cls(max(low - margin, 0) if low >= 0 else low - margin, high + margin)

    def place(self, values: ArrayLike) -> Reals:
        within = np.clip(values, self.low, self.high)
        if self.log:
            return 100 * np.log(within / self.low) / math.log(self.high / self.low)
        return 100 * (within - self.low) / (self.high - self.low)

    def ticks(self, finest: float = 0) -> list[Tick]:
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            values = [each * 10.0**power for power in powers for each in ((1, 3) if len(powers) <= 3 else (1,))]
            values = values[:: math.ceil(len(values) / (2 * _TICKS))]
        else:
            rough = max((self.high - self.low) / (_TICKS + 1), finest)
            power = 10 ** math.floor(math.log10(rough))
            gap = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
            values = [each * gap for each in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        shown = [value for value in values if self.low <= value <= self.high]
        return [Tick(round(float(self.place(value)), 2), _short(value)) for value in shown]


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
