"""Turning what a user asks to generate into a video spec, by the same path as a training clip."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

from kinoloom.core.errors import InputError
from kinoloom.core.tasks import AUDIO, TASKS, VIDEO, Frames, Reference
from kinoloom.data.controls.effects import effect
from kinoloom.data.index.clip import CONTROL, TARGET, Clip, Stream
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.plan.conditions import across_views, conditions_of
from kinoloom.data.specs import ConditionInput, Example, FrameSlice, SoundSlice, VideoSpec
from kinoloom.engine.sampling.settings import SampleRequest
from kinoloom.engine.sampling.shape import Shape
from kinoloom.families.base import Family
from kinoloom.io.media import listen

_VIEW = "{view}"
_BESIDE_CONTROLS = {"first_frame": "i2v", "opening": "extend", "reference": "multi_imgs_to_v"}
"""The inputs that the control task may also be given, each with the task that takes it alone."""
_GIVEN_BY = {VIDEO: "sound_for", AUDIO: "audio"}
"""The input that gives each latent stream whole."""


def spec_of(request: SampleRequest, shape: Shape, family: Family) -> VideoSpec:
    """The video spec of a request, checked as in `example_of`."""
    return example_of(request, shape, family).spec


def example_of(request: SampleRequest, shape: Shape, family: Family, length: int | None = None) -> Example:
    """A request as an `Example`, with its files checked. Its targets are the request's `video`, if any.

    `length` is the frames of a long video, which is generated `shape.frames` at a time.
    """
    shape = shape.asked_by(request)
    geometry, frames = family.geometry, length or shape.frames
    geometry.check_frames(shape.frames, "The sample")
    geometry.check_size(shape.size, "The sample")
    clips = [Clip("", tuple(_streams(each, shape, frames))) for each in _by_view(request, shape)]
    roles = {stream.role for stream in clips[0].streams} - {TARGET} | ({"audio"} if request.audio else set())
    beside = sorted(roles & _BESIDE_CONTROLS.keys()) if request.controls or request.computed else []
    if request.image and request.extend and beside:
        raise InputError("An image and a video to extend both give the first frame; leave one out.")
    task = _task(request, roles.difference(beside))
    family.check(task, len(clips))
    most = min(Reference.most, geometry.latent_frames(shape.frames) - 1)
    if task != CONTROL and len(request.references) > most:
        raise InputError(f"{shape.frames} frames take at most {most} reference(s); give fewer, or ask for more frames.")

    wholes = [
        FrameSlice(clip.target if request.video else Stream(""), shape.size, range(frames), shape.fps) for clip in clips
    ]

    def inputs(clip: Clip, name: str, whole: FrameSlice) -> list[ConditionInput]:
        if request.extend and name == "extend":
            return [_opening(clip.having("opening")[0], shape)]
        return list(conditions_of(clip, name, whole, geometry, context_frames=shape.opening))

    names = [task, *map(_BESIDE_CONTROLS.__getitem__, beside)]
    views = [
        [condition for name in names for condition in inputs(clip, name, whole)]
        for clip, whole in zip(clips, wholes, strict=True)
    ]
    conditions = tuple(across_views(views))
    for frame_slice in (frame_slice for condition in conditions for frame_slice in condition.slices):
        _check_length(frame_slice)
    if len({condition.at for condition in conditions}) < len(request.key_frames):
        raise InputError("Two key frames fall in the same latent frame; spread key_times, or ask for more frames.")

    captions = shape.captions(request.prompt, request.view_prompts)
    spec = VideoSpec(task, shape.size, frames, shape.fps, captions, conditions, shape.view_ids, audio=shape.audio)
    if TASKS[task].given:
        spec = _with_given(spec, clips, request.audio)
    if request.extend and geometry.audio and geometry.audio.accompanies(frames, asked=spec.audio):
        (opening,) = spec.of_kind("frames")
        spec = replace(spec, opening_sound=_sound_of(opening.slices))
    shown = min(frames, *map(frames_left, wholes))
    example = Example("", spec, tuple(replace(whole, frames=range(shown)) for whole in wholes if request.video))
    if task == CONTROL or request.control_weights:
        return steer(example, [*request.controls, *request.computed], request.control_weights)
    return example


def steer(example: Example, controls: Sequence[str], weights: Mapping[str, float]) -> Example:
    """The example as a control task, with the named `controls` or, if none is named, its own.

    A control is the name of one that the example has, or else `edge` or `blur`, which is computed from its target, with
    an optional preset as in `blur:high`. `weights` are by name, and `all` stands for the rest.
    """
    spec = example.spec
    conditions = spec.conditions if spec.task == CONTROL else ()
    own = {condition.name: condition for condition in conditions if condition.kind == "aligned"}
    chosen = {}
    for control in controls or own:
        name, _, preset = control.partition(":")
        if control in own:
            chosen[control] = own[control]
        else:
            made = effect(name, preset or "medium")
            slices = _full_targets(example, f"The {name} control is computed from a video")
            chosen[name] = ConditionInput("aligned", name, tuple(replace(each, effect=made) for each in slices))
    if not chosen:
        raise InputError("There is no control to weigh; give one, or leave the weight out.")
    if unknown := sorted(weights.keys() - {"all", *chosen}):
        raise InputError(f"There is a weight for {unknown[0]!r} but no such control; choose from {', '.join(chosen)}.")
    weighed = (
        replace(condition, weight=weights.get(name, weights.get("all", 1.0))) for name, condition in chosen.items()
    )
    others = (condition for condition in conditions if condition.kind != "aligned")
    return replace(example, spec=replace(spec, task=CONTROL, conditions=(*weighed, *others)))


def start_of(example: Example, sigma_max: float) -> tuple[FrameSlice, ...]:
    """Each view's video to noise to `sigma_max` and denoise, as in SDEdit: the source video, or else the target."""
    if not 0 < sigma_max <= 1:
        raise InputError(f"sigma_max is {sigma_max}; give a noise level above 0 and at most 1.")
    if sigma_max == 1:
        return ()
    edited = [condition.slices for condition in example.spec.of_kind("aligned") if condition.name == "source"]
    return edited[0] if edited else _full_targets(example, f"A sigma_max of {sigma_max:g} starts from a video")


def frames_left(frame_slice: FrameSlice) -> int:
    """How many frames the stream has from the slice's first frame on. An image lasts as long as the slice."""
    stream = frame_slice.stream
    return (
        len(frame_slice.frames)
        if stream.still
        else math.ceil((stream.duration - frame_slice.start) * frame_slice.fps) - frame_slice.frames[0]
    )


def _with_given(spec: VideoSpec, clips: Sequence[Clip], audio: str | None) -> VideoSpec:
    """A video spec with the stream that its task is given whole: the file `audio`, or else the clips' frames."""
    if spec.frames == 1:
        raise InputError(f"The task {spec.task} needs a video, as an image has no sound; ask for more frames.")
    if audio:
        sound = SoundSlice(loose_stream(audio, AUDIO), Fraction(0), spec.frames / spec.fps)
        return replace(spec, audio=True, given_sound=sound)
    views = tuple(FrameSlice(clip.having("sound_for")[0], spec.size, range(spec.frames), spec.fps) for clip in clips)
    for frame_slice in views:
        _check_length(frame_slice)
    return replace(spec, audio=True, given_video=views)


def _sound_of(views: Sequence[FrameSlice]) -> SoundSlice | None:
    """The sound of some frames of loose files, from the first view that has any."""
    for view in views:
        track = listen(view.stream.location)
        if track.fault:
            raise InputError(track.fault)
        if sound := SoundSlice.if_heard(view, replace(view.stream, track=track)):
            return sound
    return None


def _full_targets(example: Example, reason: str) -> tuple[FrameSlice, ...]:
    if not example.targets:
        raise InputError(f"{reason}, and there is none; give one as `video`.")
    for target in example.targets:
        _check_length(replace(target, frames=range(target.frames[0], target.frames[0] + example.spec.frames)))
    return example.targets


def _check_length(frame_slice: FrameSlice) -> None:
    frames, needed = frame_slice.frames[0] + frames_left(frame_slice), frame_slice.frames[-1] + 1
    if frames < needed and not frame_slice.stream.still:
        raise InputError(
            f"{frame_slice.stream.location} has {frames} frames at {float(frame_slice.fps):.5g} fps, "
            f"but {needed} are needed; "
            "ask for fewer frames, or give a longer video."
        )


def _by_view(request: SampleRequest, shape: Shape) -> list[SampleRequest]:
    """A request for each camera, with `{view}` in its paths replaced by the camera's name."""
    names = [view.name for view in shape.views]

    def path_for(name: str, path: str) -> str:
        if len(names) > 1 and _VIEW not in path and path not in (*request.references, request.audio):
            raise InputError(
                f"The run has {len(names)} cameras, but {path} is one file; "
                f"write {_VIEW} in the path where their names ({', '.join(names)}) go."
            )
        return path.replace(_VIEW, name)

    return [request.with_paths(partial(path_for, name)) for name in names]


def _streams(request: SampleRequest, shape: Shape, frames: int) -> list[Stream]:
    singles = {TARGET: request.video, "first_frame": request.image}
    singles |= {"source": request.source_video, "opening": request.extend, "sound_for": request.sound_for}
    last, count = float((frames - 1) / shape.fps), len(request.key_frames)
    times = request.key_times or [last * index / max(count - 1, 1) for index in range(count)]
    if len(times) != count or any(round(time * shape.fps) >= frames for time in times):
        raise InputError(f"key_times is {list(times)}; give one time for each key frame, from 0 to {last:.3f} s.")
    return [
        *(loose_stream(path, role) for role, path in singles.items() if path),
        *(
            replace(loose_stream(path, "key_frame"), at_seconds=at)
            for path, at in zip(request.key_frames, times, strict=True)
        ),
        *(loose_stream(path, "reference") for path in request.references),
        *(replace(loose_stream(path, CONTROL), name=name) for name, path in request.controls.items()),
    ]


def _task(request: SampleRequest, roles: set[str]) -> str:
    """The task whose conditions take exactly the inputs with these `roles`."""
    inputs = {name: {condition.role for condition in task.conditions} for name, task in TASKS.items()}
    inputs |= {name: inputs[name] | {_GIVEN_BY[task.given]} for name, task in TASKS.items() if task.given}
    if request.computed:
        roles = roles | {CONTROL}
    if request.task and request.video:
        roles = roles | {each.role for each in TASKS[request.task].conditions if isinstance(each, Frames)}
    if request.task and inputs[request.task] != roles:
        needed = " and ".join(sorted(inputs[request.task])) or "no input"
        raise InputError(f"The task {request.task} takes {needed}; give just that, or leave the task out.")
    for name in inputs:
        if inputs[name] == roles:
            return name
    raise InputError(f"No task takes {' and '.join(sorted(roles))} together; leave one out.")


def _opening(stream: Stream, shape: Shape) -> ConditionInput:
    """The condition that `extend` starts from: a video's last frames, or an image."""
    length = 1 if stream.still else shape.opening
    if length >= shape.frames:
        raise InputError(f"{shape.frames} frames leave nothing to add to the {length} given; ask for more frames.")
    frame_slice = FrameSlice(stream, shape.size, range(length), shape.fps)
    _check_length(frame_slice)
    end = frames_left(frame_slice)
    return ConditionInput("frames", "opening", (replace(frame_slice, frames=range(end - length, end)),))
