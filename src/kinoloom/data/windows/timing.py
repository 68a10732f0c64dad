"""How many frames every clip has at the recipe's rate, and which stretches of them windows may be cut from."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoloom.core.geometry import Geometry, exact_rate
from kinoloom.core.rng import Ints
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings

_WHOLE_SECTION_SECONDS = 8
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Stretch:
    """Frames `first` up to `stop` of a clip, at the base rate: one caption's, one section, or all of it."""

    first: int
    stop: int
    number: int = 0
    described: tuple[int, int] | None = None
    """The `start_frame` and `end_frame` of the captions that it belongs to."""


@dataclass(frozen=True)
class Timing:
    """A clip is resampled to its base rate. Windows then skip `offset_frames` frames and keep each `frame_stride`th."""

    index: Index
    settings: DataSettings
    geometry: Geometry

    @cached_property
    def _fixed_rate(self) -> Fraction | None:
        fps = self.settings.fps or ("source" if self.settings.cut_from != "clip" else self.geometry.fps)
        return None if isinstance(fps, str) else exact_rate(fps)

    def base_rate(self, clip: Clip) -> Fraction:
        return self._fixed_rate or (Fraction(self.geometry.fps) if clip.target.still else clip.target.fps)

    def source_rates(self) -> NDArray[np.float64]:
        return self.index.column("fps.n") / self.index.column("fps.d")

    def base_rates(self) -> NDArray[np.float64]:
        return np.full(len(self.index), float(self._fixed_rate)) if self._fixed_rate else self.source_rates()

    def resampled(self, numerator: Ints, denominator: Ints, rows: Any = slice(None)) -> Ints:
        """Frames in durations. Frame k exists while k / fps is below the duration."""
        column, rate = self.index.column, self._fixed_rate
        n, d = rate.as_integer_ratio() if rate else (column("fps.n")[rows], column("fps.d")[rows])
        return -(-numerator * n // (denominator * d))

    def frames(self) -> Ints:
        """Each clip's frames at its base rate, or 0 for an image."""
        column = self.index.column
        return np.where(column("frames") == 1, 0, self.resampled(column("duration.n"), column("duration.d")))

    def longest(self) -> Ints:
        """The length of each clip's longest stretch, or 0 where it has none."""
        if self.settings.cut_from == "caption":
            longest = np.zeros(len(self.index), np.int64)
            np.maximum.at(longest, self._captioned["row"], self._captioned["stop"] - self._captioned["first"])
            return longest
        frames = self.frames()
        if self.settings.cut_from == "clip":
            return frames
        longest = frames
        if size := self.settings.section_frames:
            # A rest that becomes a section of its own leaves none longer than `size`, but then the window fits in that.
            split = self.settings.whole & self._splits(frames % size, self.needed(self._nominal))
            longest = np.minimum(frames, size + np.where(split, 0, frames % size))
        return self._whole_section(longest, np.rint(self.base_rates())) if self.settings.whole else longest

    def capacity(self, length: Any) -> Any:
        """The longest window that a stretch holds."""
        return np.maximum(-((self.settings.offset_frames[0] - length) // self.settings.frame_stride), 0)

    def needed(self, frames: int) -> int:
        """The shortest stretch that holds a window."""
        return self.settings.offset_frames[0] + (frames - 1) * self.settings.frame_stride + 1

    def stretches(self, row: int, clip: Clip, frames: int) -> list[Stretch]:
        """The stretches of a video that hold a window of `frames`."""
        total = math.ceil(clip.duration * self.base_rate(clip))
        if self.settings.cut_from == "caption":
            table = self._captioned
            rows = slice(*np.searchsorted(table["row"], [row, row + 1]))
            columns = (table[name][rows].tolist() for name in ("first", "stop", "number", "start_frame", "end_frame"))
            found = [
                Stretch(first, stop, number, (start, end) if end >= 0 else None)
                for first, stop, number, start, end in zip(*columns, strict=True)
            ]
        elif self.settings.cut_from == "section":
            found = self._sections(total, self._nominal if self.settings.whole else frames, self.base_rate(clip))
        else:
            found = [Stretch(0, total)]
        return [stretch for stretch in found if stretch.stop - stretch.first >= self.needed(frames)]

    @property
    def _nominal(self) -> int:
        return self.settings.lengths(self.geometry)[-1]

    def _splits(self, rest: Any, needed: int) -> Any:
        """Whether the frames left after the last full section are a section of their own."""
        return (rest >= self.settings.section_frames // 2) & (rest > needed)

    def _whole_section(self, length: Any, rate: Any) -> Any:
        kept = np.minimum(length, _WHOLE_SECTION_SECONDS * rate).astype(np.int64)
        return np.where(length >= self.settings.min_window_seconds * rate, kept, 0)

    def _sections(self, total: int, frames: int, rate: Fraction) -> list[Stretch]:
        size = self.settings.section_frames or total
        count = max(total // size + bool(self._splits(total % size, self.needed(frames))), 1)
        lengths = np.array([size] * (count - 1) + [total - (count - 1) * size])
        if self.settings.whole:
            lengths = self._whole_section(lengths, round(rate))
        return [Stretch(place * size, place * size + length, place) for place, length in enumerate(lengths.tolist())]

    @cached_property
    def _captioned(self) -> dict[str, Ints]:
        """The usable caption windows of all clips, by row. A clip whose captions name no frames is one window."""
        table = _described(self.index)
        row, whole = table["row"], table["end_frame"] < 0
        total, rate = self.frames()[row], self.base_rates()[row]
        start = (self.index.column("start.n") / self.index.column("start.d"))[row]
        source_rate = np.maximum(self.source_rates()[row], _ROUNDING)  # a rejected clip has none

        def at_base_rate(frame: Ints) -> Ints:
            return np.clip(np.ceil((frame / source_rate - start) * rate - _ROUNDING), 0, total).astype(np.int64)

        table["first"] = at_base_rate(table["start_frame"])
        table["stop"] = np.where(whole, total, at_base_rate(table["end_frame"]))
        counts = self.index.count(row)
        table["number"] = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
        if self.settings.windows == "caption_head":
            return table
        # A clip's last window is usually a remnant, which Cosmos leaves out unless it is the only one.
        last = (table["number"] == counts[row] - 1) & (counts[row] > 1)
        usable = ~last & (table["stop"] - table["first"] >= self.settings.min_window_seconds * rate - _ROUNDING)
        return {name: column[usable] for name, column in table.items()}


def _described(index: Index) -> dict[str, Ints]:
    """The distinct frame ranges of each clip's captions, in their order; or one that ends at -1."""
    import pyarrow.compute as pc

    captions = pc.list_flatten(index.table["captions"])
    columns = {
        "row": pc.list_parent_indices(index.table["captions"]),
        "start_frame": pc.struct_field(captions, "start_frame"),
        "end_frame": pc.struct_field(captions, "end_frame"),
    }
    table = pa.table(columns).drop_null()
    found = {name: table[name].to_numpy() for name in columns}
    # A window's styles are neighbours, and windows are usually in order, which spares most sources the grouping.
    differs = np.ones(len(table), bool)
    differs[1:] = np.any([column[1:] != column[:-1] for column in found.values()], axis=0)
    found = {name: column[differs] for name, column in found.items()}
    if ((np.diff(found["row"]) == 0) & (np.diff(found["start_frame"]) <= 0)).any():
        table = pa.table(found | {"place": np.arange(len(found["row"]))})
        table = table.group_by(list(columns), use_threads=False).aggregate([("place", "min")]).sort_by("place_min")
        found = {name: table[name].to_numpy() for name in columns}
    rest = np.flatnonzero(index.count(found["row"]) == 0)
    places = np.searchsorted(found["row"], rest)
    whole: dict[str, Ints | int] = {"row": rest, "start_frame": 0, "end_frame": -1}
    return {name: np.insert(found[name], places, value) for name, value in whole.items()}
