"""The stages that give each kept row a depth control, and a loss mask with a `seg` control."""

import colorsys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kinoloom.core.files import digest
from kinoloom.io.console import count, warn
from kinoloom.tools.curation.controls.files import LONGEST_SIDE, aligned_frames
from kinoloom.tools.curation.frames import sample_frames
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.stage import Stage, each_row

if TYPE_CHECKING:
    from kinoloom.tools.curation.controls.objects import Detector, Labels, Tracker

DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"
DETECTOR = "google/owlvit-base-patch32"
TRACKER = "facebook/sam2.1-hiera-tiny"

_FRAMES_FOR_RANGE = 8
_SEARCHES_PER_SECOND = 2
_COLOURS = (255 * np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(n * 0.382 % 1, 1, 1) for n in range(255))])).astype("u1")
"""Black for no object, and then hues that lie far apart."""


@dataclass(frozen=True)
class _FileStage(Stage):
    out: Path

    def _path(self, row: Row, kind: str) -> Path:
        name = digest(row.key, self.identity(row))
        return self.out / "controls" / kind / f"{name}{'.png' if row.end is None else '.mp4'}"

    def _with_control(self, row: Row, kind: str) -> Row:
        """The row with a control, unless its owner gave it one of that name."""
        return row.with_columns(controls={kind: self._path(row, kind), **row.columns.get("controls", {})})


@dataclass(frozen=True)
class DepthMaps(_FileStage):
    name = "depth"
    label = "Estimating depth"

    model: str

    def wants(self, row: Row) -> bool:
        return "depth" not in row.columns.get("controls", {})

    def identity(self, row: Row) -> Any:
        return self.model

    def compute(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
        from kinoloom.tools.curation.controls.depth import Depth

        depth = Depth(self.model)

        def write(row: Row) -> bool:
            with aligned_frames(row) as frames, frames.writer(self._path(row, "depth")) as add:
                for picture in depth(frames, sample_frames(row, _FRAMES_FOR_RANGE, LONGEST_SIDE)):
                    add(picture)
            return True

        return each_row(write, rows)

    def is_intact(self, row: Row, result: Any) -> bool:
        return self._path(row, "depth").exists()

    def apply(self, row: Row, result: Any) -> Row:
        return self._with_control(row, "depth")


@dataclass(frozen=True)
class ObjectMasks(_FileStage):
    """Its result is the mean share of the picture that the objects cover. A row with none gets no files."""

    name = "masks"
    label = "Tracking objects"

    phrases: Sequence[str]
    detector: str
    tracker: str

    def wants(self, row: Row) -> bool:
        return "mask" not in row.columns

    def identity(self, row: Row) -> Any:
        return self.phrases, self.detector, self.tracker

    def compute(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Any]]:
        from kinoloom.tools.curation.controls.objects import Detector, Tracker

        detector, tracker, bare = Detector(self.detector), Tracker(self.tracker), []
        for row, area in each_row(lambda row: self._write(row, detector, tracker), rows):
            bare += [row.id] * (area == 0)
            yield row, area
        if bare:
            warn(
                f"Nothing like {' or '.join(map(repr, self.phrases))} was found in {count(len(bare), 'clip')}, such as "
                f"{bare[0]}. Those have no mask, and a mask_area of 0."
            )

    def is_intact(self, row: Row, result: Any) -> bool:
        return not result or all(self._path(row, kind).exists() for kind in ("mask", "seg"))

    def apply(self, row: Row, result: Any) -> Row:
        row = row.scored(mask_area=result)
        return self._with_control(row, "seg").with_columns(mask=self._path(row, "mask")) if result else row

    def _write(self, row: Row, detector: "Detector", tracker: "Tracker") -> float:
        paths, areas = [self._path(row, kind) for kind in ("mask", "seg")], []
        with aligned_frames(row) as frames, frames.writer(paths[0]) as add_mask, frames.writer(paths[1]) as add_seg:
            for labels in self._labels(row, iter(frames), detector, tracker):
                add_mask(np.where(labels[..., None], np.uint8(255), np.uint8(0)))
                add_seg(_COLOURS[labels])
                areas.append(np.count_nonzero(labels) / labels.size)
        if not any(areas):
            for path in paths:
                path.unlink()
        return float(np.mean(areas))

    def _labels(self, row: Row, frames: Iterator[Any], detector: "Detector", tracker: "Tracker") -> Iterator["Labels"]:
        """Each frame's labels: none until a search finds the objects, which are tracked from there."""
        stride = max(round(row.stream.fps / _SEARCHES_PER_SECOND), 1)
        for number, frame in enumerate(frames):
            if number % stride == 0 and (boxes := detector(frame, self.phrases)):
                yield from tracker(chain([frame], frames), boxes)
                return
            yield np.zeros(frame.shape[:2], np.uint8)
