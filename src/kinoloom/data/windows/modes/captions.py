"""Cosmos's modes that place a window within a caption window: the frames that one of a clip's captions describes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from kinoloom.core.rng import Ints
from kinoloom.data.choices import Choices
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.refusals import Check, Mask
from kinoloom.data.index.table import Index
from kinoloom.data.windows.mode import DividingMode, Placement, WholeSpanMode, strided
from kinoloom.data.windows.spans import Span, Spans
from kinoloom.data.windows.timing import Timing

_ROUNDING = 1e-6


class CaptionCentred(DividingMode):
    """The middle of a caption window, at the largest stride that fits."""

    name = "caption"
    keys = frozenset({"min_window_seconds"})

    def spans(self, timing: Timing) -> Spans:
        return CaptionWindows(timing)

    def place(self, head: Placement, room: int, start: int | None, choices: Choices) -> Placement:
        stride, spare = divmod(room, len(head.frames))
        return strided(head, spare // 2, stride)


class CaptionHead(DividingMode):
    """The start of any caption window, however brief."""

    name = "caption_head"

    def spans(self, timing: Timing) -> Spans:
        return CaptionWindows(timing, keep_all=True)

    def place(self, head: Placement, room: int, start: int | None, choices: Choices) -> Placement:
        return head


class CaptionWhole(WholeSpanMode):
    """All of a caption window."""

    name = "caption_whole"
    keys = frozenset({"min_window_seconds"})

    def spans(self, timing: Timing) -> Spans:
        return CaptionWindows(timing)


@dataclass(frozen=True)
class CaptionWindows(Spans):
    """A span for each range of frames that a clip's captions name. A clip whose captions name none is one span."""

    keep_all: bool = False
    """Whether to keep the last of a clip's several caption windows, and those under `min_window_seconds`."""
    noun = "caption window"

    def longest(self) -> Ints:
        longest = np.zeros(len(self.timing.index), np.int64)
        np.maximum.at(longest, self._table["row"], self._table["stop"] - self._table["first"])
        return longest

    def of(self, row: int, clip: Clip, frames: int) -> list[Span]:
        table = self._table
        rows = slice(*np.searchsorted(table["row"], [row, row + 1]))
        columns = (table[name][rows].tolist() for name in ("first", "stop", "number", "start_frame", "end_frame"))
        return [
            Span(first, stop, number, (start, end) if end >= 0 else None)
            for first, stop, number, start, end in zip(*columns, strict=True)
        ]

    def apart_from(self, row: int, clip: Clip, span: Span) -> list[Span]:
        return [each for each in self.holding(row, clip, 1) if each != span]

    def checks(self, videos: Mask) -> Iterator[Check]:
        if not self.keep_all:
            yield self._lasts_long_enough(videos, " (the last of several is not used)")

    @cached_property
    def _table(self) -> dict[str, Ints]:
        """The spans of all clips as columns, ordered by `row`."""
        timing = self.timing
        table = _described(timing.index)
        row, whole = table["row"], table["end_frame"] < 0
        total, rate = timing.frames()[row], timing.base_rates()[row]
        start = (timing.index.column("start.n") / timing.index.column("start.d"))[row]
        source_rate = np.maximum(timing.source_rates()[row], _ROUNDING)  # a rejected clip has none

        def at_base_rate(frame: Ints) -> Ints:
            return np.clip(np.ceil((frame / source_rate - start) * rate - _ROUNDING), 0, total).astype(np.int64)

        table["first"] = at_base_rate(table["start_frame"])
        table["stop"] = np.where(whole, total, at_base_rate(table["end_frame"]))
        counts = timing.index.count(row)
        table["number"] = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
        if self.keep_all:
            return table
        # A clip's last window is usually a remnant, which Cosmos leaves out unless it is the only one.
        last = (table["number"] == counts[row] - 1) & (counts[row] > 1)
        usable = ~last & (table["stop"] - table["first"] >= timing.settings.min_window_seconds * rate - _ROUNDING)
        return {name: column[usable] for name, column in table.items()}


def _described(index: Index) -> dict[str, Ints]:
    """The distinct frame ranges of each clip's captions, in their order. A clip with none gets one ending at -1."""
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
