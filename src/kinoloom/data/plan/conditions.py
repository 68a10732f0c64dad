"""The inputs of a task, cut from a clip's streams to match its target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kinoloom.core.geometry import Geometry
from kinoloom.core.tasks import TASKS, Aligned, Frames, Reference, given_length
from kinoloom.data.index.clip import Clip
from kinoloom.data.specs import Cut, Given


def givens_of(
    clip: Clip,
    task: str,
    target: Cut,
    geometry: Geometry,
    key_frame_indices: tuple[int, ...] | None = None,
    context_frames: int | None = None,
) -> Iterator[Given]:
    """The inputs of one view. `key_frame_indices` and `context_frames` are as in a `[[data]]` table."""
    for condition in TASKS[task].conditions:
        streams = clip.having(condition.role)
        match condition:
            case Frames():
                at = key_frame_indices if key_frame_indices and len(condition.at) > 1 else condition.at
                condition = replace(condition, at=at, length=given_length(condition, context_frames))
                yield from _shown(clip, condition, target, geometry) or _own(condition, target, geometry)
            case Reference():
                for place, stream in enumerate(streams):
                    yield Given(condition.kind, condition.role, (Cut(stream, target.size, fit=target.fit),), place)
            case Aligned():
                for stream in streams:
                    yield Given(condition.kind, stream.name or condition.role, (target.of(stream),))


def across_views(views: Sequence[Sequence[Given]]) -> list[Given]:
    """Each view's inputs as one list, with a cut for every view. What some view lacks is left out."""
    first, *others = views
    cuts = [{(given.kind, given.name, given.at): given.cuts[0] for given in view} for view in others]
    keys = [(given.kind, given.name, given.at) for given in first]
    return [
        replace(given, cuts=(*given.cuts, *(view[key] for view in cuts)))
        for given, key in zip(first, keys, strict=True)
        if all(key in view for view in cuts)
    ]


def _shown(clip: Clip, condition: Frames, target: Cut, geometry: Geometry) -> list[Given]:
    """The clip's own pictures for a condition, of those whose time falls in the window."""
    givens = {}
    for stream in clip.having(condition.role):
        seconds = target.start + target.frames[0] / target.fps if stream.at_seconds is None else stream.at_seconds
        frame = round((seconds - target.start) * target.fps) - target.frames[0]
        if 0 <= frame < len(target.frames):
            cut = Cut(stream, target.size, range(condition.length), target.fps, fit=target.fit)
            givens[geometry.latent_index(frame)] = cut
    return [Given(condition.kind, condition.role, (cut,), at) for at, cut in sorted(givens.items())]


def _own(condition: Frames, target: Cut, geometry: Geometry) -> list[Given]:
    """Parts of the target. A latent frame beyond the window's end stands for its last."""
    count = geometry.latent_frames(len(target.frames))
    givens = []
    for at in sorted({min(at, count - 1) if at >= 0 else max(count + at, 0) for at in condition.at}):
        first = at * geometry.temporal
        givens.append(
            Given(condition.kind, condition.role, (target.pick(*range(first, first + condition.length)),), at)
        )
    return givens
