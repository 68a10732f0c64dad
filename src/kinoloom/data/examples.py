"""From a window of a clip to an example: its cuts, its caption, and the inputs of its task."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kinoloom.data.clip import TARGET, Caption, Clip
from kinoloom.data.scene import Cut, Example, Given, Scene
from kinoloom.data.settings import DataSettings
from kinoloom.data.source import Source
from kinoloom.data.windows import Window
from kinoloom.geometry import Geometry
from kinoloom.tasks import TASKS, Aligned, Frames, Reference

Chance = Callable[[str], np.random.Generator]
"""The generator of one draw, for a purpose such as "caption"."""


def draw_example(source: Source, window: Window, task: str, chance: Chance) -> Example:
    clip = source.index[window.row]
    start = window.start
    if start is None:
        available = math.ceil(clip.duration * source.checks.rate(clip))
        start = int(chance("window").integers(available - window.frames + 1))
    captions = _captions(clip, source.settings)
    weights = np.array([caption.weight for caption in captions])
    chosen = chance("caption").choice(len(captions), p=weights / weights.sum()) if len(captions) > 1 else 0
    return _example(source, clip, window, start, task, captions[chosen].text)


def every_example(source: Source, window: Window, task: str) -> Iterator[Example]:
    """What `draw_example` can give, for filling the cache. Of what never repeats, one instance stands for all."""
    clip = source.index[window.row]
    for caption in _captions(clip, source.settings):
        yield _example(source, clip, window, window.start or 0, task, caption.text)


def with_trigger(text: str, trigger: str) -> str:
    return text if trigger in text else f"{trigger}, {text}" if text else trigger


def _captions(clip: Clip, settings: DataSettings) -> list[Caption]:
    captions = [caption for caption in clip.captions if caption.text] or [Caption(settings.default_caption)]
    return [replace(caption, text=with_trigger(caption.text, settings.trigger)) for caption in captions]


def _example(source: Source, clip: Clip, window: Window, start: int, task: str, caption: str) -> Example:
    rate = source.checks.rate(clip)
    frames = range(start, start + window.frames)
    target = Cut(clip.target, window.size, frames, rate, clip.start, source.settings.fit)
    givens = tuple(givens_of(clip, task, target, source.geometry, source.settings.key_frames))
    scene = Scene(task, window.size, window.frames, rate, (caption,), givens)
    targets, masks = (tuple(replace(target, stream=each) for each in clip.having(role)) for role in (TARGET, "mask"))
    return Example(clip.id, scene, targets, masks, repeatable=window.start is not None)


def givens_of(
    clip: Clip, task: str, target: Cut, geometry: Geometry, key_frames: tuple[int, ...] | None = None
) -> Iterator[Given]:
    """The inputs of a task, cut from a clip's streams to match `target`."""
    for condition in TASKS[task].conditions:
        streams = clip.having(condition.role)
        match condition:
            case Frames():
                at = key_frames if key_frames and len(condition.at) > 1 else condition.at
                yield from _shown(clip, condition, target, geometry) or _own(
                    replace(condition, at=at), target, geometry
                )
            case Reference():
                for place, stream in enumerate(streams):
                    yield Given(condition.kind, condition.role, (Cut(stream, target.size, fit=target.fit),), place)
            case Aligned():
                for stream in streams:
                    yield Given(condition.kind, stream.name or condition.role, (replace(target, stream=stream),))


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
