"""Checks that a clip's views line up with each other, and its controls, sources and masks with their views."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoloom.core.rng import Ints
from kinoloom.data.index.clip import CONTROL, MASK, RLE, TARGET, Clip, Stream
from kinoloom.data.index.refusals import Check, Mask
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.rigs import views
from kinoloom.data.windows.timing import Timing

_ASPECT_TOLERANCE = 0.02
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Alignment:
    """The checks that a clip's streams line up in time and shape. Arrays are [clips] unless they say otherwise."""

    index: Index
    settings: DataSettings
    timing: Timing

    def of_views(self) -> Iterator[Check]:
        names = [camera.name for camera in self.settings.selected]
        wrong = self.index.column("views") != views(self.settings)
        if names:
            wrong |= ~self._by_view("frames").all(axis=1)

        def wrong_views(clip: Clip) -> str:
            held = ", ".join(stream.view or "one unnamed view" for stream in clip.having(TARGET))
            wanted = ", ".join(names) or "one view"
            return f"{clip.id} has {held}, but the recipe asks for {wanted}; set `rig` and `cameras` to match."

        yield Check("wrong views", wrong, wrong_views)
        if len(names) > 1:
            limit = self.settings.max_skew_seconds
            yield Check("still view", (self._by_view("frames") == 1).any(axis=1) & ~self._all_still, _still_view)

            def skewed(clip: Clip) -> str:
                worst = max(clip.having(TARGET), key=lambda stream: max(stream.gap, 1 / (stream.fps or 1)))
                return (
                    f"The views of {clip.id} can be {self._skew_of(clip):.3f} s apart, as {worst.view} drops frames or "
                    f"is slow, and the limit is {limit:g} s; raise max_skew_seconds, or leave that camera out."
                )

            yield Check("skewed views", self.skew > limit + _ROUNDING, skewed)

    @cached_property
    def ends_early(self) -> Mask:
        """The clips in which one view stops more than a frame before another."""
        if views(self.settings) == 1:
            return np.zeros(len(self.index), bool)
        seconds = self._by_view("duration.n") / np.maximum(self._by_view("duration.d"), 1)
        return np.ptp(seconds, axis=1) > self._by_view("gap").max(axis=1) + _ROUNDING

    @cached_property
    def skew(self) -> NDArray[np.float64]:
        """For each clip, the most seconds that can lie between the frames that its views show together."""
        if views(self.settings) == 1:
            return np.zeros(len(self.index))
        rates = self._by_view("fps.n") / np.maximum(self._by_view("fps.d"), 1)
        skew = _skew(rates, self._by_view("gap"), self.timing.base_rates() / self.settings.frame_stride)
        return np.where(self._all_still, 0, skew)

    def of_crops(self) -> Check:
        """The check that a crop lies inside its picture."""
        import pyarrow.compute as pc

        crops, outside = self.index.table["crop"], np.zeros(len(self.index), bool)
        if crops.null_count < len(crops):
            rows = pc.list_parent_indices(crops).to_numpy()[::4]
            x, y, width, height = pc.list_flatten(crops).to_numpy().reshape(-1, 4).T
            outside[rows] = (x + width > self._uncropped("width")[rows]) | (
                y + height > self._uncropped("height")[rows]
            )
        return Check(
            "crop outside the picture",
            outside,
            lambda clip: (
                f"The crop {list(clip.crop or ())} of {clip.id} leaves its {clip.target.width}×{clip.target.height} "
                "picture; give x, y, width and height in pixels."
            ),
        )

    def _uncropped(self, side: str) -> Ints:
        """The width or height of each clip's target. The index's own column has that of the crop."""
        sides = self.index.column(side)
        if self.index.table["crop"].null_count < len(sides):
            rows, targets = self.index.streams(TARGET)
            sides = sides.copy()
            sides[rows] = targets[side].to_numpy()
        return sides

    def of_controls(self) -> Iterator[Check]:
        """The checks that each view has the controls that the recipe names, or at least one if it names none."""
        settings, count = self.settings, views(self.settings)
        rows, streams = self.index.streams(CONTROL)

        def held(name: str) -> Mask:
            return self.index.count(rows[_among(streams["name"], [name])]) >= count

        for name in settings.stored_controls:
            yield _lacking(name, f"{name} control", ~held(name), "add one, or take it out of `controls`")
        if not settings.controls:
            some = np.any([held(name) for name in streams["name"].unique().to_pylist() or [""]], axis=0)
            yield _lacking(CONTROL, CONTROL, ~some, 'give it one, or compute one with controls = ["edge"]')
        if settings.needs_objects:
            lacking = self.index.count(self.index.streams(RLE)[0]) < count
            remedy = "add a segmentation_sam2 member, or do without inpainting, control masks and painted `seg`"
            yield _lacking("objects", "run-length coded objects", lacking, remedy)

    def readable(self, role: str) -> Check:
        rows, streams = self._streams(role)
        return Check(
            f"unusable {role}",
            self.index.count(rows[~_among(streams["fault"], [""])]) > 0,
            lambda clip: (
                f"{clip.id} cannot use its {role}: " + next(s.fault for s in self._used(clip, role) if s.fault)
            ),
        )

    def of_streams(self, role: str) -> Iterator[Check]:
        """The checks that the streams of a role last as long as the target, and have its shape."""
        rows, streams = self._streams(role)
        if not len(rows):
            return
        own = {name: streams[name].to_numpy() for name in ("width", "height", "frames", "duration.n", "duration.d")}
        column = self.index.column
        start_n, start_d = column("start.n")[rows], column("start.d")[rows]
        left = own["duration.n"] * start_d - start_n * own["duration.d"], own["duration.d"] * start_d
        frames = np.where(own["frames"] == 1, 0, self.timing.resampled(*left, rows))
        held = (own["frames"] == 1) & (role == MASK)  # one picture may mask a whole clip
        held |= role == CONTROL and self.settings.control.hold_last_frame

        def short(clip: Clip) -> str:
            stream = min(self._used(clip, role), key=lambda each: each.duration)
            return (
                f"The {_label(stream)} of {clip.id} lasts {float(stream.duration):.2f} s, but its target runs to "
                f"{float(clip.start + clip.duration):.2f} s; cut them to the same length"
                f"{', or set control.hold_last_frame' * (role == CONTROL)}."
            )

        def misshapen(clip: Clip) -> str:
            pairs = [(stream, clip.seen_from(stream.view).target) for stream in self._used(clip, role)]
            stream, target = max(pairs, key=lambda p: abs(p[0].width * p[1].height / (p[0].height * p[1].width) - 1))
            return (
                f"The {_label(stream)} of {clip.id} is {stream.width}×{stream.height} but its target is "
                f"{target.width}×{target.height}, so their pixels would not line up; crop them alike, or set "
                'fit = "stretch".'
            )

        yield Check(f"short {role}", self.index.count(rows[(frames < self.timing.frames()[rows]) & ~held]) > 0, short)
        if self.settings.fit != "stretch":
            width, height = (
                self._by_view(name)[rows, np.maximum(self._places(streams), 0)]
                if self.settings.rig
                else self._uncropped(name)[rows]
                for name in ("width", "height")
            )
            across, down = own["width"] * height, own["height"] * width
            yield Check(
                f"misshapen {role}",
                self.index.count(rows[abs(across - down) > _ASPECT_TOLERANCE * down]) > 0,
                misshapen,
            )

    def _names(self, role: str) -> tuple[str, ...]:
        """The names of a role's streams that are in use, or none for all. A fault in an unused stream is ignored."""
        return self.settings.controls if role == CONTROL else ()

    def _streams(self, role: str) -> tuple[Ints, pa.Table]:
        rows, streams = self.index.streams(role)
        if not (names := self._names(role)):
            return rows, streams
        used = _among(streams["name"], list(names))
        return rows[used], streams.filter(used)

    def _used(self, clip: Clip, role: str) -> list[Stream]:
        return [stream for stream in clip.having(role) if stream.name in (self._names(role) or [stream.name])]

    def _places(self, streams: pa.Table) -> Ints:
        """The place of each stream's camera among those in use, or -1."""
        import pyarrow.compute as pc

        names = pa.array([camera.name for camera in self.settings.selected])
        return pc.index_in(streams["view"], names).fill_null(-1).to_numpy()

    @cached_property
    def _targets(self) -> tuple[Ints, Ints, pa.Table]:
        rows, streams = self.index.streams(TARGET)
        places = self._places(streams)
        numbers = streams.select(["width", "height", "frames", "fps.n", "fps.d", "duration.n", "duration.d", "gap"])
        return rows[places >= 0], places[places >= 0], numbers.filter(places >= 0)

    def _by_view(self, name: str) -> NDArray[Any]:
        """A column of the targets as [clips, views], with 0 for a view that a clip lacks."""
        rows, places, streams = self._targets
        values = streams[name].to_numpy()
        table = np.zeros((len(self.index), views(self.settings)), values.dtype)
        table[rows, places] = values
        return table

    @property
    def _all_still(self) -> Mask:
        return (self._by_view("frames") == 1).all(axis=1)

    def _skew_of(self, clip: Clip) -> float:
        rates, gaps = np.array([[(float(stream.fps), stream.gap) for stream in clip.having(TARGET)]]).transpose(2, 0, 1)
        return float(_skew(rates, gaps, np.array([float(self.timing.base_rate(clip) / self.settings.frame_stride)]))[0])


def early_end(clip: Clip) -> str:
    """Which view of a clip stops first, and when; or nothing if all last alike."""
    first, longest = clip.shortest_view, max(stream.duration for stream in clip.having(TARGET))
    if longest - first.duration <= max(stream.gap for stream in clip.having(TARGET)) + _ROUNDING:
        return ""
    return f"{first.view} stops at {float(first.duration):.2f} of {float(longest):.2f} s"


def _skew(rates: NDArray[Any], gaps: NDArray[Any], output_rates: NDArray[Any]) -> NDArray[np.float64]:
    """The most seconds between frames shown together, [clips], from the views' `rates` and `gaps`, [clips, views].

    At time t a view shows its last frame before t + slack, and that frame is at most one gap older than t + slack.
    """
    intervals = 1 / np.maximum(rates, _ROUNDING)
    slack = np.minimum(intervals, 1 / np.maximum(output_rates, _ROUNDING)[:, None]) / 2
    in_step = ((rates == rates[:, :1]) & (gaps < 1.5 * intervals)).all(axis=1)
    return np.where(in_step, 0, slack.max(axis=1) + (np.maximum(gaps, intervals) - slack).max(axis=1))


def _among(column: pa.ChunkedArray, values: list[str]) -> Mask:
    import pyarrow.compute as pc

    return pc.is_in(column, pa.array(values)).to_numpy()


def _label(stream: Stream) -> str:
    return " ".join(filter(None, (stream.view, stream.name, stream.role)))


def _lacking(fault: str, what: str, failed: Mask, remedy: str) -> Check:
    def explain(clip: Clip) -> str:
        return f"{clip.id} has no {what}{' for some view' * (len(clip.having(TARGET)) > 1)}; {remedy}."

    return Check(f"no {fault}", failed, explain)


def _still_view(clip: Clip) -> str:
    view = next(stream.view for stream in clip.having(TARGET) if stream.still)
    return f"The {view} view of {clip.id} is one image among videos; replace it, or leave that camera out."
