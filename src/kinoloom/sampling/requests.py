"""From what a user asks for to a scene, by the same path as a training clip."""

import math
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

from kinoloom.data.clip import Clip, Stream
from kinoloom.data.examples import givens_of
from kinoloom.data.scene import Cut, Given, Scene
from kinoloom.data.streams import loose_stream
from kinoloom.errors import InputError
from kinoloom.families.base import Family
from kinoloom.geometry import Size
from kinoloom.sampling.settings import Request
from kinoloom.tasks import TASKS, Reference


@dataclass(frozen=True)
class Shape:
    size: Size
    frames: int
    fps: Fraction
    view_ids: tuple[int, ...] = (0,)
    opening: int = 5
    """The frames that `extend` is given."""

    def but(self, **changes: Any) -> "Shape":
        """With those of the changes that are not None."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def plain(self) -> dict[str, Any]:
        return asdict(self) | {"fps": str(self.fps)}

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Shape":
        size, fps, view_ids = tuple(values["size"]), Fraction(values["fps"]), tuple(values["view_ids"])
        return cls(size, values["frames"], fps, view_ids, values["opening"])


def scene_of(request: Request, shape: Shape, family: Family) -> Scene:
    """Check a request and its files, before any model loads."""
    geometry = family.geometry
    geometry.check_frames(shape.frames, "The sample")
    geometry.check_size(shape.size, "The sample")
    clip = Clip("", tuple(_streams(request, shape)))
    task = _task(request, {stream.role for stream in clip.streams})
    family.check(task, len(shape.view_ids))
    target = Cut(Stream(""), shape.size, range(shape.frames), shape.fps)
    givens = tuple(
        _checked(given, shape) for given in givens_of(clip, task, target, geometry) if given.name != "opening"
    )
    if request.extend:
        givens = (_opening(clip.streams[0], shape),)
    if len(request.references) > (room := min(Reference.most, geometry.latent_frames(shape.frames) - 1)):
        raise InputError(f"{shape.frames} frames take at most {room} reference(s); give fewer, or ask for more frames.")
    if len({given.at for given in givens}) < len(request.key_frames):
        raise InputError("Two key frames fall in the same latent frame; spread key_times, or ask for more frames.")
    views = len(shape.view_ids)
    if givens and views > 1:
        raise InputError("A multiview sample needs an input for each camera; take it from a clip with `kinoloom eval`.")
    return Scene(task, shape.size, shape.frames, shape.fps, (request.prompt,) * views, givens, shape.view_ids)


def _streams(request: Request, shape: Shape) -> list[Stream]:
    singles = {"first_frame": request.image, "source": request.source_video, "opening": request.extend}
    last, count = float((shape.frames - 1) / shape.fps), len(request.key_frames)
    times = request.key_times or [last * place / max(count - 1, 1) for place in range(count)]
    if len(times) != count or any(round(time * shape.fps) >= shape.frames for time in times):
        raise InputError(f"key_times is {list(times)}; give one time for each key frame, from 0 to {last:.3f} s.")
    return [
        *(loose_stream(path, role) for role, path in singles.items() if path),
        *(
            replace(loose_stream(path, "key_frame"), at_seconds=at)
            for path, at in zip(request.key_frames, times, strict=True)
        ),
        *(loose_stream(path, "reference") for path in request.references),
        *(replace(loose_stream(path, "control"), name=name) for name, path in request.controls.items()),
    ]


def _task(request: Request, roles: set[str]) -> str:
    inputs = {name: {condition.role for condition in task.conditions} for name, task in TASKS.items()}
    if request.task and inputs[request.task] != roles:
        needed = " and ".join(sorted(inputs[request.task])) or "no input"
        raise InputError(f"The task {request.task} takes {needed}; give just that, or leave the task out.")
    for name in inputs:
        if inputs[name] == roles:
            return name
    raise InputError(f"No task takes {' and '.join(sorted(roles))} together; leave one out.")


def _frames(stream: Stream, shape: Shape, needed: int) -> int:
    frames = math.ceil(stream.duration * shape.fps)
    if frames < needed and not stream.still:
        raise InputError(
            f"{stream.location} has {frames} frames at {float(shape.fps):.5g} fps, but {needed} are needed; "
            "ask for fewer frames, or give a longer video."
        )
    return frames


def _checked(given: Given, shape: Shape) -> Given:
    for cut in given.cuts:
        _frames(cut.stream, shape, len(cut.frames))
    return given


def _opening(stream: Stream, shape: Shape) -> Given:
    """The video's last frames, or an image alone."""
    length = 1 if stream.still else shape.opening
    if length >= shape.frames:
        raise InputError(f"{shape.frames} frames leave nothing to add to the {length} given; ask for more frames.")
    end = 1 if stream.still else _frames(stream, shape, length)
    return Given("frames", "opening", (Cut(stream, shape.size, range(end - length, end), shape.fps),))
