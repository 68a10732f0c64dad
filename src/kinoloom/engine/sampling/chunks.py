"""A long video as a row of chunks, each opening with the last frames of the one before."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.core.tasks import TASKS
from kinoloom.data.specs import ConditionInput, Example, FrameSlice, VideoSpec
from kinoloom.engine.sampling.requests import frames_left
from kinoloom.engine.sampling.shape import Shape


@dataclass(frozen=True)
class Chunks:
    frames: int
    overlap: int
    geometry: Geometry
    task: str | None = None
    """The task that tells the model of a chunk's opening frames, if it has learnt one."""

    @classmethod
    def plan(
        cls, shape: Shape, length: int | None, overlap: int | None, geometry: Geometry, tasks: Collection[str]
    ) -> "Chunks | None":
        """How a model trained on `tasks` makes `length` frames, if that takes more than one video of its shape."""
        frames = shape.frames
        if length is None and overlap is not None:
            raise InputError("--overlap is for a long video; add --length, or leave it out.")
        if length is not None and length < frames:
            raise InputError(f"--length {length} is less than one chunk of {frames} frames; raise it, or use --frames.")
        if length in (None, frames):
            return None
        if overlap is None:  # what the model learnt to go on from
            overlap = 1 if "i2v" in tasks and "extend" not in tasks else shape.opening
        geometry.check_frames(overlap, "--overlap")
        if overlap >= frames:
            raise InputError(f"An overlap of {overlap} leaves nothing new in chunks of {frames} frames; lower it.")
        able = ("i2v", "extend") if overlap == 1 else ("extend",)
        return cls(frames, overlap, geometry, next((task for task in able if task in tasks), None))

    def starts(self, length: int) -> range:
        """The frame at which each chunk begins."""
        return range(0, max(length - self.overlap, 1), self.frames - self.overlap)

    def part(self, frame_slice: FrameSlice, start: int) -> FrameSlice:
        """A chunk of a cut that spans the video. The last chunk may overrun it, and then its last frame stays."""
        return frame_slice.pick(
            *(min(frame, len(frame_slice.frames) - 1) for frame in range(start, start + self.frames))
        )

    def spec(self, whole: VideoSpec, start: int, opening: Sequence[FrameSlice] = ()) -> VideoSpec:
        """The chunk that begins at `start`, with its share of the inputs. `opening` has a cut for each view."""
        offset, count = start // self.geometry.temporal, self.geometry.latent_frames(self.frames)
        taken = self.geometry.latent_frames(self.overlap) if opening else 0
        conditions = []
        for condition in whole.conditions:
            if condition.kind == "aligned":
                conditions.append(
                    replace(condition, slices=tuple(self.part(frame_slice, start) for frame_slice in condition.slices))
                )
            elif condition.kind == "reference":
                conditions.append(condition)
            elif taken <= condition.at - offset < count:
                conditions.append(replace(condition, at=condition.at - offset))
        # No task has an opening beside other inputs, so a model is told of one only when it comes alone.
        task = whole.task if conditions else "t2v"
        if opening and self.task and not conditions:
            task, conditions = (
                self.task,
                [ConditionInput("frames", TASKS[self.task].conditions[0].role, tuple(opening))],
            )
        return replace(whole, task=task, frames=self.frames, conditions=tuple(conditions))


def lengthen(example: Example, length: int) -> Example:
    """A window of a clip, run on to `length` frames, or to the end of its controls if that comes first."""
    spec = example.spec
    length = min(
        [
            length,
            *(frames_left(frame_slice) for condition in spec.of_kind("aligned") for frame_slice in condition.slices),
        ]
    )
    conditions = tuple(
        replace(condition, slices=tuple(_run_on(frame_slice, length) for frame_slice in condition.slices))
        if condition.kind == "aligned"
        else condition
        for condition in spec.conditions
    )
    shown = min(length, *map(frames_left, example.targets))
    targets = tuple(_run_on(frame_slice, shown) for frame_slice in example.targets)
    return replace(example, spec=replace(spec, frames=length, conditions=conditions), targets=targets, masks=())


def _run_on(frame_slice: FrameSlice, length: int) -> FrameSlice:
    first = frame_slice.frames[0]
    return replace(
        frame_slice, frames=range(first, first + length), mask=frame_slice.mask and _run_on(frame_slice.mask, length)
    )
