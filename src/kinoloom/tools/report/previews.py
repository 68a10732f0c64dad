"""A few examples from a corpus, sliced and resized as training would see them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
from PIL import Image

from kinoloom.core import rng
from kinoloom.core.geometry import Region
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.decode import decode
from kinoloom.data.index.captions import with_trigger
from kinoloom.data.index.clip import AUDIO, EMBEDDING, RLE, TARGET, Stream
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.specs import FrameSlice, Pixels, SoundSlice
from kinoloom.data.windows.numbering import Window
from kinoloom.tools.report.choosing import spread

_STORED_SECONDS = Fraction(3)
_STORED_FPS = Fraction(30)
_STORED_SIDE = 640
_UNSEEN = (TARGET, AUDIO, EMBEDDING, RLE)
"""The roles that are not shown as inputs."""


class View(NamedTuple):
    """One camera's part of a preview."""

    camera: str
    caption: str
    target: FrameSlice
    inputs: list[tuple[str, FrameSlice]]
    """Conditions, controls and the loss mask, by name."""
    sound: SoundSlice | None = None

    def pixels(self, width: int | None) -> list[Pixels]:
        """The target and then each input. They are decoded at their training size, and only then scaled to be seen."""
        return [_scaled(frames, width) for frames in decode([self.target, *(each for _, each in self.inputs)])]


@dataclass(frozen=True)
class Preview:
    """One example to show, not yet decoded."""

    clip: str
    task: str
    """Empty where there is no recipe, and the clip is shown as it is stored."""
    views: list[View]

    @property
    def window(self) -> str:
        target = self.views[0].target
        size = "×".join(map(str, target.size if self.task else (target.stream.width, target.stream.height)))
        if target.stream.still:
            return size
        start = float(target.start + target.frames[0] / target.fps)
        return f"{size}, {len(target.frames)} frames at {float(target.fps):.5g} fps from {start:.2f} s"


def choose(corpus: Corpus, count: int, *, windows: bool) -> list[Preview]:
    """`count` previews, the same every time.

    Sources and tasks take turns, and every bucket shows before any repeats.
    """
    if windows:
        turns = [_as_trained(source, task, count) for source in corpus.sources for task in source.tasks]
    else:
        turns = [_as_stored(source, count) for source in corpus.sources]
    return list(islice(filter(None, chain.from_iterable(zip_longest(*turns))), count))


def filmstrip(pixels: Pixels, frames: int) -> Pixels:
    """Some frames side by side, from the first to the last, as one picture."""
    return np.concatenate([pixels[frame] for frame in spread(range(len(pixels)), frames)], axis=1)


def _as_trained(source: Source, task: str, count: int) -> Iterator[Preview]:
    generator = rng.generator("preview", task)
    trained = source.serves[task] & ~source.held_out
    if not trained.any():
        return
    buckets = sorted(source.windows(task, trained).rows_by_size().values(), key=len, reverse=True)
    drawn = [*(generator.choice(rows) for rows in buckets), *generator.permutation(np.flatnonzero(trained))[:count]]
    for row in dict.fromkeys(map(int, drawn)):
        own = source.windows(task, np.arange(len(trained)) == row)
        (window,) = own.at(generator.integers(len(own), size=1))
        yield _preview(source, window, task)


def _preview(source: Source, window: Window, task: str) -> Preview:
    example = draw_example(source, window, task, partial(rng.generator, "preview", window.row))
    inputs = [(condition.name, condition.slices) for condition in example.spec.conditions]
    inputs += [("loss mask", example.masks)] if example.masks else []
    sound = SoundSlice.of_clip(source.index[window.row], example.targets[0])  # whether or not it is trained on
    views = [
        View(
            target.stream.view,
            caption,
            target,
            [(name, each[index]) for name, each in inputs],
            None if index else sound,
        )
        for index, (target, caption) in enumerate(zip(example.targets, example.spec.captions, strict=True))
    ]
    return Preview(example.clip, task, views)


def _as_stored(source: Source, count: int) -> Iterator[Preview]:
    settings = source.settings
    for row in np.sort(rng.generator("preview").permutation(np.flatnonzero(source.used))[:count]).tolist():
        clip, views = source.index[row], list[View]()
        opening = partial(_opening, start=clip.start, seconds=min(clip.duration, _STORED_SECONDS), end=clip.end)
        for target in clip.having(TARGET):
            texts = (each.text for each in clip.captions if each.text and each.view in ("", target.view))
            caption = with_trigger(next(texts, settings.default_caption), settings)
            others = (each for each in clip.seen_from(target.view).streams if each.role not in _UNSEEN)
            inputs = [(each.name or each.role, opening(each)) for each in others if each.frames and not each.fault]
            sound = None if views else SoundSlice.of_clip(clip, opening(target))
            views.append(View(target.view, caption, opening(target, region=clip.region), inputs, sound))
        yield Preview(clip.id, "", views)


def _opening(
    stream: Stream, start: Fraction, seconds: Fraction, end: Fraction | None, region: Region | None = None
) -> FrameSlice:
    left, top, right, bottom = region or (0, 0, 1, 1)
    width, height = stream.width * (right - left), stream.height * (bottom - top)
    scale = min(_STORED_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    if stream.still or start >= stream.duration:
        return FrameSlice(stream, size, region=region)
    fps = min(stream.fps, _STORED_FPS)
    frames = range(max(math.ceil(min(seconds, stream.duration - start) * fps), 1))
    return FrameSlice(stream, size, frames, fps, start, region=region, end=end)


def _scaled(pixels: Pixels, width: int | None) -> Pixels:
    _, height, own, _ = pixels.shape
    if width is None or width == own:
        return pixels
    size = width, max(round(height * width / own), 1)
    kernel = Image.Resampling.NEAREST if width > own else Image.Resampling.BILINEAR
    return np.stack([np.asarray(Image.fromarray(frame).resize(size, kernel)) for frame in pixels])
