"""Why a clip that can be read may still not serve a task. Checks run over all clips at once, and explain one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.clip import Clip, Stream
from kinoloom.data.index import Index
from kinoloom.data.settings import DataSettings
from kinoloom.geometry import Geometry, exact_rate
from kinoloom.rng import Ints
from kinoloom.tasks import TASKS, Aligned, Frames, Reference

Mask = NDArray[np.bool_]

_ASPECT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Check:
    fault: str
    failed: Mask
    explain: Callable[[Clip], str]


@dataclass(frozen=True)
class Checks:
    index: Index
    settings: DataSettings
    geometry: Geometry

    def rate(self, clip: Clip) -> Fraction:
        """The rate that a clip is resampled to."""
        fps = self.settings.fps
        if fps == "source":
            return Fraction(self.geometry.fps) if clip.target.still else clip.target.fps
        return exact_rate(fps or self.geometry.fps)

    def available(self) -> Ints:
        """Each clip's frames once resampled, or 0 for an image."""
        column = self.index.column
        return np.where(column("frames") == 1, 0, self._resampled(column("duration.n"), column("duration.d")))

    def shortest(self, task: str) -> Ints:
        """For each clip, the least window that holds the task's conditions and leaves something to learn."""
        frames = np.ones(len(self.index), np.int64)
        for condition in TASKS[task].conditions:
            if isinstance(condition, Frames):
                frames = np.maximum(frames, condition.length + self.geometry.temporal)
            elif isinstance(condition, Reference):
                frames = np.maximum(frames, 1 + self.geometry.temporal * self._count(condition.role))
        return frames

    def of(self, task: str) -> Iterator[Check]:
        """A task's checks. The first that a clip fails is the one reported."""
        if TASKS[task].needs_caption and not self.settings.default_caption and not self.settings.trigger:
            yield Check("no caption", ~self.index.column("captioned"), _no_caption)
        yield from self._readable("mask")
        for condition in TASKS[task].conditions:
            yield from self._readable(condition.role)
            if not isinstance(condition, Frames):
                yield self._present(condition.role, task)
            if isinstance(condition, Reference):
                yield self._few_enough(condition)
            if isinstance(condition, Aligned):
                yield from self._aligned(condition.role)
        yield from self._aligned("mask")
        yield from self._long_enough(task)

    def _resampled(self, numerator: Ints, denominator: Ints, rows: Any = slice(None)) -> Ints:
        """Frames in durations. Frame k exists while k / fps is below the duration."""
        if self.settings.fps == "source":
            n, d = self.index.column("fps.n")[rows], self.index.column("fps.d")[rows]
        else:
            n, d = exact_rate(self.settings.fps or self.geometry.fps).as_integer_ratio()  # type: ignore[assignment]
        return -(-numerator * n // (denominator * d))

    def _count(self, role: str) -> Ints:
        return np.bincount(self.index.streams(role)[0], minlength=len(self.index))

    def _any(self, rows: Ints) -> Mask:
        return np.bincount(rows, minlength=len(self.index)) > 0

    def _readable(self, role: str) -> Iterator[Check]:
        rows, streams = self.index.streams(role)
        yield Check(
            f"unusable {role}",
            self._any(rows[streams["fault"].to_numpy() != ""]),
            lambda clip: f"{clip.id} cannot use its {role}: " + next(s.fault for s in clip.having(role) if s.fault),
        )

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

    def _aligned(self, role: str) -> Iterator[Check]:
        rows, streams = self.index.streams(role)
        if not len(rows):
            return
        own = {name: streams[name].to_numpy() for name in ("width", "height", "frames", "duration.n", "duration.d")}
        column = self.index.column
        start_n, start_d = column("start.n")[rows], column("start.d")[rows]
        left = own["duration.n"] * start_d - start_n * own["duration.d"], own["duration.d"] * start_d
        frames = np.where(own["frames"] == 1, 0, self._resampled(*left, rows))
        held = (own["frames"] == 1) & (role == "mask")  # one picture may mask a whole clip
        yield Check(
            f"short {role}",
            self._any(rows[(frames < self.available()[rows]) & ~held]),
            lambda clip: (
                f"The {role} of {clip.id} lasts {float(min(s.duration for s in clip.having(role))):.2f} s, but its "
                f"target runs to {float(clip.start + clip.duration):.2f} s; cut them to the same length."
            ),
        )
        across, down = own["width"] * column("height")[rows], own["height"] * column("width")[rows]
        skewed = (abs(across - down) > _ASPECT_TOLERANCE * down) & (column("views")[rows] == 1)
        yield Check(
            f"misshapen {role}",
            self._any(rows[skewed & (self.settings.fit != "stretch")]),
            lambda clip: (
                f"The {role} of {clip.id} is {_size(clip.having(role)[0])} but its target is {_size(clip.target)}, "
                'so their pixels would not line up; crop them alike, or set fit = "stretch".'
            ),
        )

    def _long_enough(self, task: str) -> Iterator[Check]:
        available, shortest = self.available(), self.shortest(task)
        still = self.index.column("frames") == 1
        lengths = np.unique(self.settings.frames or (self.geometry.frames,))
        yield Check(
            "only an image",
            still & (shortest > 1),
            lambda clip: f"{clip.id} is one image, and {task} needs a video; add t2v to the source's tasks.",
        )
        has_references = any(isinstance(condition, Reference) for condition in TASKS[task].conditions)
        yield Check(
            "too many references" if has_references else "windows too short",
            shortest > lengths[-1],
            lambda clip: (
                f"The conditions of {clip.id} for {task} do not fit in a window of {lengths[-1]} frames; "
                f"add a longer length to `frames`{', or remove references' if has_references else ''}."
            ),
        )
        fitting = lengths[np.minimum(np.searchsorted(lengths, shortest), len(lengths) - 1)]
        needed = shortest if self.settings.windows == "full" else fitting

        def too_short(clip: Clip) -> str:
            rate = self.rate(clip)
            frames = math.ceil(clip.duration * rate)
            return (
                f"{clip.id} has {frames} frames at {float(rate):.5g} fps ({float(clip.duration):.2f} s), too few for "
                f"{task} in windows of {' or '.join(map(str, lengths))}; add a shorter length to `frames`."
            )

        yield Check("too short", ~still & (available < needed), too_short)


def _size(stream: Stream) -> str:
    return f"{stream.width}×{stream.height}"


def _no_caption(clip: Clip) -> str:
    return f"{clip.id} has no caption; write one in a .txt file of the same name or its row, or set default_caption."
