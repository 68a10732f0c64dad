"""Cosmos's modes that place a window within a section: one of the runs of `section_frames` that make up a clip."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.rng import Ints
from kinoloom.data.choices import Choices
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.refusals import Check, Mask
from kinoloom.data.windows.mode import DividingMode, Placement, WholeSpanMode, strided
from kinoloom.data.windows.spans import Span, Spans
from kinoloom.data.windows.timing import Timing

_WHOLE_SECTION_SECONDS = 8
_LARGEST_STRIDE_SHARE = 0.99


class Section(DividingMode):
    """Consecutive frames from a random start in a section."""

    name = "section"
    keys = frozenset({"section_frames"})

    def spans(self, timing: Timing) -> Spans:
        return Sections(timing)

    def limited_rates(self, rates: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.rint(rates)


class SectionStrided(Section):
    """Frames from a random start in a section, nearly always at the largest stride that `fps_limits` allows."""

    name = "section_strided"

    def place(self, head: Placement, room: int, start: int | None, choices: Choices) -> Placement:
        length, limits = len(head.frames), self.settings.fps_limits
        stride = max(min(room // length, int(round(head.fps) / limits[0])) if limits else room // length, 1)
        if stride > 1:
            stride = choices.pick("stride", [stride, stride - 1], [_LARGEST_STRIDE_SHARE, 1 - _LARGEST_STRIDE_SHARE])
        return strided(head, choices.up_to("window", room - length * stride), stride)


class SectionWhole(WholeSpanMode, Section):
    """All of a section, up to its first eight seconds."""

    name = "section_whole"
    keys = frozenset({"section_frames", "min_window_seconds"})

    def spans(self, timing: Timing) -> Spans:
        return WholeSections(timing)


class Sections(Spans):
    """A span for every `section_frames` of a clip. The frames left over join the last, or make a section more."""

    noun = "section"

    def longest(self) -> Ints:
        frames, size = self.timing.frames(), self.timing.settings.section_frames
        # A rest that becomes a section of its own leaves none longer than `size`, but then the window fits in that.
        return np.minimum(frames, size + frames % size) if size else frames

    def of(self, row: int, clip: Clip, frames: int) -> list[Span]:
        total = self.all_of(clip).stop
        size = self.timing.settings.section_frames or total
        count = max(total // size + bool(self._stands_alone(total % size, frames)), 1)
        stops = [*range(size, count * size, size), total]
        return [Span(number * size, stop, number) for number, stop in enumerate(stops)]

    def _stands_alone(self, rest: Any, frames: int) -> Any:
        """Whether the `rest` after the last full section is a section of its own, for windows of `frames`."""
        return (rest >= self.timing.settings.section_frames // 2) & (rest > self.timing.needed(frames))


class WholeSections(Sections):
    """Sections that last `min_window_seconds`, trimmed to eight. The longest of `frames` decides about the rest."""

    def longest(self) -> Ints:
        longest = super().longest()
        if size := self.timing.settings.section_frames:
            alone = self._stands_alone(self.timing.frames() % size, self._frames)
            longest = np.where(alone, np.minimum(longest, size), longest)
        return self._trimmed(longest, np.rint(self.timing.base_rates()))

    def of(self, row: int, clip: Clip, frames: int) -> list[Span]:
        rate = round(self.timing.base_rate(clip))
        return [
            Span(span.first, span.first + int(self._trimmed(span.stop - span.first, rate)), span.number)
            for span in super().of(row, clip, self._frames)
        ]

    def checks(self, videos: Mask) -> Iterator[Check]:
        yield self._lasts_long_enough(videos)

    @property
    def _frames(self) -> int:
        return self.timing.settings.lengths(self.timing.geometry)[-1]

    def _trimmed(self, length: Any, rate: Any) -> Any:
        kept = np.minimum(length, _WHOLE_SECTION_SECONDS * rate).astype(np.int64)
        return np.where(length >= self.timing.settings.min_window_seconds * rate, kept, 0)
