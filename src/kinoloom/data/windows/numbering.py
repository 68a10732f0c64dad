"""The windows that a source's clips give, numbered in order of cost, with no table of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry, Size
from kinoloom.core.rng import Ints
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.buckets import assign_buckets
from kinoloom.data.windows.mode import WindowMode, window_mode


@dataclass(frozen=True)
class Window:
    """The frames of one clip that make a sample, and the bucket that they are scaled to."""

    row: int
    """The clip's row in the index."""
    start: int | None
    """The first frame, after resampling; or None where it is drawn anew each time."""
    frames: int
    size: Size


class Runs(NamedTuple):
    """The pairs of clip and length, [pairs], each of whose windows are numbered from one bound up to the next."""

    rows: Ints
    lengths: Ints
    counts: Ints
    """The windows of each pair, without `repeats`."""
    bounds: Ints


class Windows:
    """The windows of some clips, numbered so that those of one shape are neighbours and cheap shapes come first.

    Only a run of numbers is stored for each pair of clip and length, and the window mode works out the rest on demand.
    `rows` are the clips, [clips]; `available` their frames once resampled, or 0 for an image; `shortest` the least
    length of any use to the task; and `sizes` their sizes as displayed, [clips, 2].
    """

    def __init__(
        self, settings: DataSettings, geometry: Geometry, rows: Ints, available: Ints, shortest: Ints, sizes: Ints
    ) -> None:
        self.settings = settings
        self._mode = mode = window_mode(settings, geometry)
        clips, lengths = _fitting_lengths(mode, available, shortest)
        buckets, bucket_of = assign_buckets(settings, geometry, sizes, available == 0)
        codes, shape_of = np.unique(lengths * len(buckets) + bucket_of[clips], return_inverse=True)
        shapes = [(buckets[code % len(buckets)], code // len(buckets)) for code in codes.tolist()]
        self.shapes: list[tuple[Size, int]] = sorted(shapes, key=lambda shape: (geometry.tokens(*shape), shape))
        places = {shape: place for place, shape in enumerate(self.shapes)}
        ranked = np.array([places[shape] for shape in shapes], np.int32)[shape_of]

        order = np.argsort(ranked, kind="stable")
        clips = clips[order]
        self.rows: Ints = rows[clips]
        self._shape = ranked[order]
        self._slack = np.maximum(available[clips] - lengths[order], 0)
        self._counts = np.where(available[clips] > 0, mode.count(self._slack, lengths[order]), 1)
        if (self._counts < 1).any():
            raise InputError(f"The window mode {mode.name} gives a clip no window; make its `count` at least 1.")
        self._bounds = np.concatenate([[0], np.cumsum(self._counts * settings.repeats)])
        self.shape_bounds: Ints = self._bounds[np.searchsorted(self._shape, np.arange(len(self.shapes) + 1))]
        """The windows of shape s are numbered from `shape_bounds[s]` up to `shape_bounds[s + 1]`."""

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def runs(self) -> Runs:
        lengths = np.array([length for _, length in self.shapes], np.int64)[self._shape]
        return Runs(self.rows, lengths, self._counts, self._bounds)

    def at(self, numbers: Ints) -> list[Window]:
        """The windows that have some `numbers`, [n]."""
        runs = np.searchsorted(self._bounds, numbers, side="right") - 1
        return self._windows(runs, (numbers - self._bounds[runs]) % self._counts[runs])

    def rows_by_size(self) -> dict[Size, Ints]:
        """The clips that go to each bucket."""
        shapes: dict[Size, list[int]] = {}
        for place, (size, _) in enumerate(self.shapes):
            shapes.setdefault(size, []).append(place)
        return {size: self.rows[np.isin(self._shape, places)] for size, places in shapes.items()}

    def by_clip(self) -> Iterator[list[Window]]:
        """Each clip's windows, in the order of the index and without `repeats`."""
        order = np.argsort(self.rows, kind="stable")
        if not len(order):
            return
        for runs in np.split(order, np.flatnonzero(np.diff(self.rows[order])) + 1):
            counts = self._counts[runs]
            yield self._windows(runs.repeat(counts), np.concatenate([np.arange(count) for count in counts]))

    def _windows(self, runs: Ints, numbers: Ints) -> list[Window]:
        columns = (self.rows[runs], self._shape[runs], self._slack[runs], numbers)
        return [self._window(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]

    def _window(self, row: int, shape: int, slack: int, number: int) -> Window:
        size, length = self.shapes[shape]
        start = self._mode.start(slack, length, number)
        if start is not None and not 0 <= start <= slack:
            raise InputError(
                f"The window mode {self._mode.name} starts a window at frame {start}, so that it leaves its clip; "
                f"make its `start` return 0 to `slack`, which is {slack} here."
            )
        return Window(row, start, length, size)


def _fitting_lengths(mode: WindowMode, available: Ints, shortest: Ints) -> tuple[Ints, Ints]:
    """The pairs of clip and length that fit, as two arrays. An image has the one length 1."""
    lengths, still = np.array(mode.lengths(available)), available == 0
    fits = (lengths <= available[:, None]) & ~still[:, None]
    lengths[still, 0], fits[still, 0] = 1, True
    clips, columns = np.nonzero(fits & (lengths >= shortest[:, None]))
    return clips, lengths[clips, columns]
