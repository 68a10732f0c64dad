"""The windows that a source's clips give, numbered in order of cost, with no table of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kinoloom.core.geometry import Geometry, Size, choose_bucket
from kinoloom.core.rng import Ints
from kinoloom.data.index.refusals import Mask
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.sizes import labelled_aspect, table_size


@dataclass(frozen=True)
class Window:
    row: int
    """The clip's place in the index."""
    start: int | None
    """In resampled frames, or None where it is drawn anew each time."""
    frames: int
    size: Size


class Windows:
    """A run of windows for each pair of clip and length. Windows of one shape are neighbours, and cheap shapes lead.

    `rows` are the clips; `available` their frames once resampled, or 0 for an image; `shortest` the least length
    of any use to the task; and `sizes` their sizes as displayed, [clips, 2].
    """

    def __init__(
        self, settings: DataSettings, geometry: Geometry, rows: Ints, available: Ints, shortest: Ints, sizes: Ints
    ) -> None:
        self.settings = settings
        clips, lengths = _lengths(settings, geometry, available, shortest)
        buckets, bucket_of = _buckets(settings, geometry, sizes, available == 0)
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
        self._counts = np.where(available[clips] > 0, _count(settings, self._slack, lengths[order]), 1)
        self._bounds = np.concatenate([[0], np.cumsum(self._counts * settings.repeats)])
        self.shape_bounds: Ints = self._bounds[np.searchsorted(self._shape, np.arange(len(self.shapes) + 1))]
        """The windows of shape s are numbered from `shape_bounds[s]` up to `shape_bounds[s + 1]`."""

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def at(self, numbers: Ints) -> list[Window]:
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
        for runs in np.split(order, np.flatnonzero(np.diff(self.rows[order])) + 1) if len(order) else ():
            counts = self._counts[runs]
            yield self._windows(runs.repeat(counts), np.concatenate([np.arange(count) for count in counts]))

    def _windows(self, runs: Ints, places: Ints) -> list[Window]:
        columns = (self.rows[runs], self._shape[runs], self._slack[runs], places)
        return [
            Window(row, _start(self.settings, slack, self.shapes[shape][1], place), *self.shapes[shape][::-1])
            for row, shape, slack, place in zip(*(column.tolist() for column in columns), strict=True)
        ]


def _lengths(settings: DataSettings, geometry: Geometry, available: Ints, shortest: Ints) -> tuple[Ints, Ints]:
    """The pairs of clip and length that fit, as two arrays."""
    asked = np.array(settings.lengths(geometry))
    lengths = np.broadcast_to(asked, (len(available), len(asked))).copy()
    if settings.windows == "full" or settings.whole:
        most = available if settings.whole else np.minimum(available, asked[-1])
        lengths = geometry.round_frames(most)[:, None]
    fits = (lengths <= available[:, None]) & (available[:, None] > 0)
    lengths[available == 0, 0], fits[available == 0, 0] = 1, True
    clips, columns = np.nonzero(fits & (lengths >= shortest[:, None]))
    return clips, lengths[clips, columns]


def _buckets(settings: DataSettings, geometry: Geometry, sizes: Ints, still: Mask) -> tuple[list[Size], Ints]:
    """The distinct buckets, and which of them each clip goes to."""
    resolution = settings.resolution or geometry.resolution
    if not settings.buckets and not settings.size_table:
        return [resolution], np.zeros(len(sizes), np.int64)

    def bucket(size: Size, still: bool) -> Size:
        if not settings.size_table:
            return choose_bucket(size, resolution, geometry.multiple, upscale=settings.upscale)
        size = table_size(settings.size_table, size, settings.aspect or labelled_aspect(settings.source), still=still)
        geometry.check_size(size, f"A size in table {settings.size_table}")
        return size

    codes, size_of = np.unique((sizes[:, 0] << 31 | sizes[:, 1]) << 1 | still, return_inverse=True)
    chosen = [bucket(divmod(code >> 1, 1 << 31), bool(code & 1)) for code in codes.tolist()]
    distinct = sorted(set(chosen))
    return distinct, np.array([distinct.index(bucket) for bucket in chosen], np.int64)[size_of]


def _count(settings: DataSettings, slack: Ints, lengths: Ints) -> Ints | int:
    """How many windows a clip gives, where `slack` is its frames beyond one window."""
    match settings.windows:
        case "chunk":
            return slack // lengths + 1
        case "slide":
            return slack // settings.window_stride + 1
        case "uniform":
            return settings.window_count
        case _:
            return 1


def _start(settings: DataSettings, slack: int, length: int, place: int) -> int | None:
    match settings.windows:
        case "chunk":
            return place * length
        case "slide":
            return place * settings.window_stride
        case "uniform" if place > 0:
            # In floating point, as musubi-tuner does it, so that its cache files name the same windows.
            return slack if place == settings.window_count - 1 else int(place * (slack / (settings.window_count - 1)))
        case "random" if slack > 0:
            return None
        case _:
            return 0 if settings.cut_from == "clip" else None
