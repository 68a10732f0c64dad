"""Which controls an example gets, and how each is made. Every view gets the same ones, made the same way."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from kinoloom.data.choices import Choices
from kinoloom.data.controls.effects import Blur, Edges, OneObject, Paint, effect
from kinoloom.data.index.clip import RLE, Clip
from kinoloom.data.settings.controls import ControlOptions, ControlSettings
from kinoloom.data.specs import ConditionInput, Effect, FrameSlice

_MASK_SHARE = 0.2


def draw_controls(
    settings: ControlSettings,
    stored: Sequence[ConditionInput],
    views: Sequence[Clip],
    targets: Sequence[FrameSlice],
    choices: Choices,
) -> list[ConditionInput]:
    """The active controls: those `stored` in the clip, and otherwise made from each view's target or objects."""
    options, held = settings.control, {condition.name: condition.slices for condition in stored}

    def objects(showing: Effect) -> list[FrameSlice]:
        return [_objects(view, target, showing) for view, target in zip(views, targets, strict=True)]

    conditions = []
    for name in _active(settings.controls or tuple(held), options.active, choices):
        slices: Sequence[FrameSlice]
        region: Effect | None = None
        if name == "seg" and options.seg == "rle" and name in settings.controls:
            slices = objects(Paint(_key(choices, "seg colours")))
        elif name in held:
            slices = [replace(frame_slice, hold=options.hold_last_frame) for frame_slice in held[name]]
        elif name == "inpaint":
            slices, region = targets, OneObject(_key(choices, name), invert=choices.pick("invert", [False, True]))
        else:
            made = _computed(name, options, choices)
            slices = [replace(target, effect=made) for target in targets]

        share = options.mask_probability
        if region is None and share and choices.pick(f"{name} masked", [False, True], [1 - share, share]):
            region = OneObject(_key(choices, f"{name} mask"), _MASK_SHARE)
        if region:
            slices = [
                replace(frame_slice, mask=mask) for frame_slice, mask in zip(slices, objects(region), strict=True)
            ]
        conditions.append(ConditionInput("aligned", name, tuple(slices)))
    return conditions


def _active(names: tuple[str, ...], weights: tuple[float, ...] | None, choices: Choices) -> tuple[str, ...]:
    """The controls to use: `weights` draws how many, and each such set is equally likely. Without weights, all."""
    shares = {
        chosen: weight / math.comb(len(names), count)
        for count, weight in enumerate(weights or (), start=1)
        if weight > 0
        for chosen in combinations(names, count)
    }
    return choices.pick("controls", list(shares), list(shares.values())) if shares else names


def _computed(name: str, options: ControlOptions, choices: Choices) -> Effect:
    preset = options.edge if name == "edge" else options.blur
    if preset != "random":
        return effect(name, preset)
    return Edges.drawn(choices.free(name)) if name == "edge" else Blur.drawn(choices.free(name))


def _objects(view: Clip, target: FrameSlice, showing: Effect) -> FrameSlice:
    """A frame slice of a view's objects. They have no size or rate of their own, and take the target's."""
    shape = {name: getattr(target.stream, name) for name in ("width", "height", "frames", "fps", "duration")}
    return replace(target.of(replace(view.having(RLE)[0], **shape)), effect=showing)


def _key(choices: Choices, purpose: str) -> int:
    return int(choices.free(purpose).integers(2**63))
