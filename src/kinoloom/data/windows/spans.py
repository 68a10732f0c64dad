"""Spans: the parts of a clip that a window may lie in, such as its caption windows or its sections."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from kinoloom.core.rng import Ints
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.refusals import Check, Mask
from kinoloom.data.windows.timing import Timing


@dataclass(frozen=True)
class Span:
    """Frames `first` up to `stop` of a clip, at its base rate."""

    first: int
    stop: int
    number: int = 0
    """Its place among the clip's spans."""
    described: tuple[int, int] | None = None
    """The `start_frame` and `end_frame` of the captions that it belongs to."""


@dataclass(frozen=True)
class Spans:
    """The spans of all the clips of a source. Here a clip is one span, and subclasses divide it."""

    timing: Timing
    noun: ClassVar[str] = "clip"
    """What messages call a span."""

    def longest(self) -> Ints:
        """The frames in each clip's longest span, [clips], or 0 where it has none."""
        return self.timing.frames()

    def of(self, row: int, clip: Clip, frames: int) -> list[Span]:
        """The spans of one video, when windows have `frames` frames."""
        return [self.all_of(clip)]

    def all_of(self, clip: Clip) -> Span:
        """The span from a clip's first frame to its last."""
        return Span(0, math.ceil(clip.duration * self.timing.base_rate(clip)))

    def holding(self, row: int, clip: Clip, frames: int) -> list[Span]:
        """The spans of one video that hold a window of `frames`."""
        return [span for span in self.of(row, clip, frames) if span.stop - span.first >= self.timing.needed(frames)]

    def apart_from(self, row: int, clip: Clip, span: Span) -> list[Span]:
        """The spans known to show something other than `span` does, to take an image context from."""
        return []

    def checks(self, videos: Mask) -> Iterator[Check]:
        """The checks that explain why some of the `videos` have no span."""
        return iter(())

    def _lasts_long_enough(self, videos: Mask, aside: str = "") -> Check:
        seconds = self.timing.settings.min_window_seconds
        return Check(
            f"brief {self.noun}s",
            videos & (self.longest() == 0),
            lambda clip: f"{clip.id} has no {self.noun} of {seconds:g} s or more{aside}; lower min_window_seconds.",
        )
