"""Generating a long video autoregressively, in chunks that each begin with the last frames of the one before."""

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
    """How a long video is split: into chunks of `frames`, each sharing `overlap` frames with the one before."""

    frames: int
    overlap: int
    geometry: Geometry
    task: str | None = None
    """The task that conditions the model on a chunk's opening frames, if it was trained on one."""
    opens_controls: bool = False
    """Whether the control task was trained with clean opening frames, and so is given a chunk's."""

    @classmethod
    def plan(
        cls,
        shape: Shape,
        length: int | None,
        overlap: int | None,
        geometry: Geometry,
        tasks: Collection[str],
        *,
        opens_controls: bool = False,
    ) -> "Chunks | None":
        """The chunks in which a model trained on `tasks` makes `length` frames. None if one video of `shape` does."""
        frames = shape.frames
        if length is None and overlap is not None:
            raise InputError("--overlap is for a long video; add --length, or leave it out.")
        if length is not None and length < frames:
            raise InputError(f"--length {length} is less than one chunk of {frames} frames; raise it, or use --frames.")
        if length in (None, frames):
            return None
        if overlap is None:  # as many frames as the model was trained to continue from
            overlap = 1 if "i2v" in tasks and "extend" not in tasks else shape.opening
        geometry.check_frames(overlap, "--overlap")
        if overlap >= frames:
            raise InputError(f"An overlap of {overlap} leaves nothing new in chunks of {frames} frames; lower it.")
        able = ("i2v", "extend") if overlap == 1 else ("extend",)
        return cls(frames, overlap, geometry, next((task for task in able if task in tasks), None), opens_controls)

    def starts(self, length: int) -> range:
        """The frame at which each chunk begins: 0, 12 and 24 for 41 frames in chunks of 17 that overlap by 5."""
        return range(0, max(length - self.overlap, 1), self.frames - self.overlap)

    def part(self, frame_slice: FrameSlice, start: int) -> FrameSlice:
        """One chunk of a frame slice that spans the video. Past the slice's end, its last frame repeats."""
        last = len(frame_slice.frames) - 1
        return frame_slice.pick(*(min(frame, last) for frame in range(start, start + self.frames)))

    def spec(self, whole: VideoSpec, start: int, opening: Sequence[FrameSlice] = ()) -> VideoSpec:
        """The video spec of the chunk that begins at `start`. `opening` has a frame slice for each view."""
        if TASKS[whole.task].given:
            sound = whole.given_sound
            sound = sound and replace(sound, start=sound.start + start / whole.fps, seconds=self.frames / whole.fps)
            views = tuple(self.part(each, start) for each in whole.given_video)
            return replace(whole, frames=self.frames, given_video=views, given_sound=sound)
        offset, count = start // self.geometry.temporal, self.geometry.latent_frames(self.frames)
        taken = self.geometry.latent_frames(self.overlap) if opening else 0
        conditions = []
        for condition in whole.conditions:
            if condition.kind == "aligned":
                conditions.append(replace(condition, slices=tuple(self.part(each, start) for each in condition.slices)))
            elif condition.kind == "reference":
                conditions.append(condition)
            elif taken <= condition.at - offset < count:
                conditions.append(replace(condition, at=condition.at - offset))
        task = whole.task if conditions else "t2v"
        if opening and self.opens_controls and task == "control":
            conditions.append(ConditionInput("frames", "opening", tuple(opening)))
        elif opening and self.task and not conditions:  # no other task has an opening beside its own inputs
            task = self.task
            conditions = [ConditionInput("frames", TASKS[task].conditions[0].role, tuple(opening))]
        sound = None if start else whole.opening_sound
        return replace(whole, task=task, frames=self.frames, conditions=tuple(conditions), opening_sound=sound)


def lengthen(example: Example, length: int) -> Example:
    """An example with its window extended to `length` frames, or to the end of its controls if that comes first."""
    spec = example.spec
    length = min([length, *(frames_left(each) for condition in spec.of_kind("aligned") for each in condition.slices)])
    if TASKS[spec.task].given:
        length = min(length, *map(frames_left, example.targets))
    conditions = tuple(
        replace(condition, slices=tuple(_with_length(each, length) for each in condition.slices))
        if condition.kind == "aligned"
        else condition
        for condition in spec.conditions
    )
    shown = min(length, *map(frames_left, example.targets))
    targets = tuple(_with_length(each, shown) for each in example.targets)
    return replace(example, spec=replace(spec, frames=length, conditions=conditions), masks=()).with_targets(targets)


def _with_length(part: FrameSlice, length: int) -> FrameSlice:
    first = part.frames[0]
    return replace(part, frames=range(first, first + length), mask=part.mask and _with_length(part.mask, length))
