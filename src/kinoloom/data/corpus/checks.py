"""Why a clip that can be read may still not serve a task. Checks run over all clips at once, and explain one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from kinoloom.core.geometry import Geometry
from kinoloom.core.rng import Ints
from kinoloom.core.tasks import TASKS, Aligned, Frames, Reference, given_length
from kinoloom.data.corpus.alignment import Alignment, early_end
from kinoloom.data.corpus.scores import score_checks
from kinoloom.data.corpus.sounds import Sounds
from kinoloom.data.index.clip import CONTROL, MASK, Clip
from kinoloom.data.index.refusals import Check, Mask
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.mode import WindowMode, window_mode
from kinoloom.data.windows.spans import Spans
from kinoloom.data.windows.timing import Timing


@dataclass(frozen=True)
class Checks:
    """The checks of one source's clips under its `[[data]]` table. Arrays are [clips], by row of the index."""

    index: Index
    settings: DataSettings
    geometry: Geometry

    @cached_property
    def mode(self) -> WindowMode:
        return window_mode(self.settings, self.geometry)

    @cached_property
    def timing(self) -> Timing:
        return Timing(self.index, self.settings, self.geometry, keep_rates=self.mode.divides_clips)

    @cached_property
    def spans(self) -> Spans:
        return self.mode.spans(self.timing)

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(self.index, self.settings, self.timing)

    @cached_property
    def sounds(self) -> Sounds:
        return Sounds(self.index)

    @property
    def has_sound(self) -> Mask:
        """The clips whose sound is trained on."""
        return self.sounds.present if self.settings.audio else np.zeros(len(self.index), bool)

    def rate(self, clip: Clip) -> Fraction:
        """The rate that a clip is resampled to."""
        return self.timing.base_rate(clip) / self.settings.frame_stride

    def available(self) -> Ints:
        """The longest window that each clip can give, or 0 for an image."""
        return self.timing.capacity(self.spans.longest())

    def shortest(self, task: str) -> Ints:
        """For each clip, the shortest window that holds the task's conditions and leaves something to learn."""
        frames = np.full(len(self.index), 1 + self.geometry.temporal if TASKS[task].given else 1, np.int64)
        for condition in TASKS[task].conditions:
            if isinstance(condition, Frames):
                length = given_length(condition, self.settings.context_frames)
                frames = np.maximum(frames, length + self.geometry.temporal)
            elif isinstance(condition, Reference):
                frames = np.maximum(frames, 1 + self.geometry.temporal * self._count(condition.role))
        return frames

    def of(self, task: str) -> Iterator[Check]:
        """A task's checks. The first that a clip fails is the one reported."""
        yield from self.alignment.of_views()
        yield self.alignment.of_crops()
        yield from score_checks(self.index, self.settings)
        if TASKS[task].needs_caption and not self.settings.default_caption and not self.settings.trigger:
            yield Check("no caption", ~self.index.column("captioned"), _no_caption)
        yield self.alignment.readable(MASK)
        if self.settings.audio:
            yield from self.sounds.checks(task)
        for condition in TASKS[task].conditions:
            yield self.alignment.readable(condition.role)
            if condition.role == CONTROL:
                yield from self.alignment.of_controls()
            elif not isinstance(condition, Frames):
                yield self._present(condition.role, task)
            if isinstance(condition, Reference):
                yield self._few_enough(condition)
            if isinstance(condition, Aligned):
                yield from self.alignment.of_streams(condition.role)
        yield from self.alignment.of_streams(MASK)
        if self.settings.fps_limits:
            yield self._within(*self.settings.fps_limits)
        yield from self._long_enough(task)

    def _count(self, role: str) -> Ints:
        return self.index.count(self.index.streams(role)[0])

    def _present(self, role: str, task: str) -> Check:
        return Check(
            f"no {role}",
            self._count(role) == 0,
            lambda clip: f"{clip.id} has no {role}, which {task} needs; give it one in the manifest.",
        )

    def _few_enough(self, condition: Reference) -> Check:
        return Check(
            "too many references",
            self._count(condition.role) > condition.most,
            lambda clip: (
                f"{clip.id} has {len(clip.having(condition.role))} references, "
                f"but at most {condition.most} fit; remove some."
            ),
        )

    def _within(self, low: float, high: float) -> Check:
        rates = self.mode.limited_rates(self.timing.source_rates())
        return Check(
            "frame rate out of limits",
            ((rates < low) | (rates > high)) & (self.index.column("frames") > 1),
            lambda clip: (
                f"{clip.id} runs at {float(clip.target.fps):.5g} fps, outside {low:g} to {high:g}; widen fps_limits."
            ),
        )

    def _long_enough(self, task: str) -> Iterator[Check]:
        settings, available, shortest = self.settings, self.available(), self.shortest(task)
        still = self.index.column("frames") == 1
        lengths = self.mode.asked_lengths
        for_images = "it serves t2v" if settings.tasks.get("t2v") else "add t2v to the source's tasks"
        yield Check(
            "only an image",
            still & (shortest > 1),
            lambda clip: f"{clip.id} is one image, and {task} needs a video; {for_images}.",
        )
        has_references = any(isinstance(condition, Reference) for condition in TASKS[task].conditions)
        yield Check(
            "too many references" if has_references else "windows too short",
            shortest > self.mode.longest_length(),
            lambda clip: (
                f"The conditions of {clip.id} for {task} do not fit in a window of {lengths[-1]} frames; "
                f"add a longer length to `frames`{', or remove references' if has_references else ''}."
            ),
        )
        needed = self.mode.shortest_length(shortest)
        asked = " or ".join(map(str, lengths))

        def too_short(clip: Clip) -> str:
            rate = self.rate(clip)
            frames = math.ceil(clip.duration * rate)
            own = "" if rate == clip.target.fps else f" of {float(clip.target.fps):.5g} fps video"
            offset = f" after skipping {settings.offset_frames[0]}" if settings.offset_frames[0] else ""
            cause = f", as {end}" if (end := early_end(clip)) else ""
            return (
                f"{clip.id} has {frames} frames at {float(rate):.5g} fps ({float(clip.duration):.2f} s{own}{cause}), "
                f"too few for {task} in windows of {asked}{offset}; add a shorter length to `frames`."
            )

        yield Check("too short", ~still & (self.timing.capacity(self.timing.frames()) < needed), too_short)
        if not self.mode.divides_clips:
            return
        yield from self.spans.checks(~still)
        part = self.spans.noun
        yield Check(
            f"short {part}s",
            ~still & (available < needed),
            lambda clip: (
                f"No {part} of {clip.id} holds {asked} frames for {task}; add a shorter length to `frames`, "
                "or lower frame_stride or offset_frames."
            ),
        )


def _no_caption(clip: Clip) -> str:
    return f"{clip.id} has no caption; write one in a .txt file of the same name or its row, or set default_caption."
