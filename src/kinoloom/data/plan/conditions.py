"""The inputs of a task, taken from a clip's streams to match its target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from kinoloom.core.geometry import Geometry
from kinoloom.core.tasks import TASKS, Aligned, Frames, Reference, given_length
from kinoloom.data.index.clip import Clip, Stream
from kinoloom.data.specs import ConditionInput, FrameSlice


def conditions_of(
    clip: Clip,
    task: str,
    target: FrameSlice,
    geometry: Geometry,
    key_frame_indices: tuple[int, ...] | None = None,
    context_frames: int | None = None,
    edition: int = 2,
) -> Iterator[ConditionInput]:
    """The inputs of one view. `key_frame_indices`, `context_frames` and `edition` are as in a `[[data]]` table."""
    for condition in TASKS[task].conditions:
        streams = clip.having(condition.role)
        match condition:
            case Frames():
                at = key_frame_indices if key_frame_indices and len(condition.at) > 1 else condition.at
                length = geometry.covering_frames(given_length(condition, context_frames))
                condition = replace(condition, at=at, length=length)
                # A first frame belongs to the clip's start. The first release gave it to every window.
                opening = clip.start if edition > 1 else target.start + target.frames[0] / target.fps
                own = _from_streams(streams, opening, condition, target, geometry)
                yield from own or _from_target(condition, target, geometry)
            case Reference():
                for place, stream in enumerate(streams):
                    frame_slice = target.fitted_alike(stream)
                    yield ConditionInput(condition.kind, condition.role, (frame_slice,), place)
            case Aligned():
                for stream in streams:
                    yield ConditionInput(condition.kind, stream.name or condition.role, (target.of(stream),))


def across_views(views: Sequence[Sequence[ConditionInput]]) -> list[ConditionInput]:
    """Each view's inputs as one list, with a frame slice for every view. One that some view lacks is left out."""
    first, *others = views
    slices = [
        {(condition.kind, condition.name, condition.at): condition.slices[0] for condition in view} for view in others
    ]
    keys = [(condition.kind, condition.name, condition.at) for condition in first]
    return [
        replace(condition, slices=(*condition.slices, *(view[key] for view in slices)))
        for condition, key in zip(first, keys, strict=True)
        if all(key in view for view in slices)
    ]


def _from_streams(
    streams: Sequence[Stream], opening: Fraction, condition: Frames, target: FrameSlice, geometry: Geometry
) -> list[ConditionInput]:
    """A condition's inputs from those of a clip's images that fall in the window. One with no time is at `opening`."""
    conditions = {}
    for stream in streams:
        seconds = opening if stream.at_seconds is None else stream.at_seconds
        frame = round((seconds - target.start) * target.fps) - target.frames[0]
        if 0 <= frame < len(target.frames):
            frame_slice = replace(target.fitted_alike(stream), frames=range(condition.length), fps=target.fps)
            conditions[geometry.latent_index(frame)] = frame_slice
    return [
        ConditionInput(condition.kind, condition.role, (frame_slice,), at)
        for at, frame_slice in sorted(conditions.items())
    ]


def _from_target(condition: Frames, target: FrameSlice, geometry: Geometry) -> list[ConditionInput]:
    """A condition's inputs from frames of the target. A latent frame beyond the window's end stands for its last."""
    count = geometry.latent_frames(len(target.frames))
    conditions = []
    for at in sorted({min(at, count - 1) if at >= 0 else max(count + at, 0) for at in condition.at}):
        first = at * geometry.temporal
        conditions.append(
            ConditionInput(condition.kind, condition.role, (target.pick(*range(first, first + condition.length)),), at)
        )
    return conditions
