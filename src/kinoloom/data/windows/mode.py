"""The base class of the window modes. Each module in `modes/` adds some, and nothing else tests a mode's name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Geometry
from kinoloom.core.rng import Ints
from kinoloom.data.choices import Choices
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.windows import WINDOW_MODES, WindowModeBase
from kinoloom.data.windows.spans import Span, Spans
from kinoloom.data.windows.timing import Timing


@dataclass(frozen=True)
class Placement:
    """A window's frames in time: each k in `frames` is shown at `start + k / fps` seconds, as in a `FrameSlice`."""

    frames: range
    fps: Fraction
    start: Fraction
    span: Span


class WindowMode(WindowModeBase, ABC):
    """A way to take windows from clips: it counts them, places them and reports how much of a clip they show.

    A mode needs only `name` and `start`. Frames are counted after resampling, `offset_frames` and `frame_stride`,
    and a clip's `slack` is the number of frames that it has beyond one window. Methods that take arrays get all the
    clips of a source at once, which may be millions.
    """

    divides_clips: ClassVar[bool] = False
    """Whether `spans` gives parts of a clip, and not all of it. Such a mode keeps each clip's rate by default."""

    def __init__(self, settings: DataSettings, geometry: Geometry) -> None:
        self.settings, self.geometry = settings, geometry
        self.asked_lengths: Ints = np.array(settings.lengths(geometry))
        """The recipe's `frames`, shortest first."""

    def lengths(self, available: Ints) -> Ints:
        """The window lengths to try, [clips, lengths], for clips with `available` frames, [clips]."""
        return np.tile(self.asked_lengths, (len(available), 1))

    def count(self, slack: Ints, lengths: Ints) -> Ints | int:
        """How many windows each pair of clip and length gives: at least 1, in the shape of `slack` or one for all."""
        return 1

    @abstractmethod
    def start(self, slack: int, length: int, number: int) -> int | None:
        """The first frame, 0 to `slack`, of a clip's window `number`; or None to leave it to `place` at each draw."""

    def spans(self, timing: Timing) -> Spans:
        """The parts of each clip that a window may lie in."""
        return Spans(timing)

    def frames_to_fit(self, length: int, shortest: int) -> int:
        """The frames that a span must hold to be drawn for a window of `length`, where the task needs `shortest`."""
        return length

    def place(self, head: Placement, room: int, start: int | None, choices: Choices) -> Placement:
        """The window of one draw. `head` is the window at the front of a span that holds `room` frames."""
        length = len(head.frames)
        first = choices.up_to("window", room - length) if start is None else start
        return replace(head, frames=range(first, first + length))

    def shortest_length(self, shortest: Ints) -> Ints:
        """The shortest window of at least `shortest` frames, [clips]; or the longest, where none is that long."""
        asked = self.asked_lengths
        return asked[np.minimum(np.searchsorted(asked, shortest), len(asked) - 1)]

    def longest_length(self) -> float:
        """The longest window that any clip can give."""
        return int(self.asked_lengths[-1])

    def limited_rates(self, rates: NDArray[np.float64]) -> NDArray[np.float64]:
        """The clips' frame rates, [clips], as `fps_limits` is compared with them."""
        return rates

    def frames_shown(self, slack: Ints, lengths: Ints) -> Ints:
        """How many of a clip's frames fall in some window, for `scan`. By default windows overlap only if they must."""
        return np.minimum(self.count(slack, lengths) * lengths, lengths + slack)


class DividingMode(WindowMode):
    """A mode that gives a clip one window of each length, in a span that is chosen anew at each draw."""

    divides_clips = True

    def start(self, slack: int, length: int, number: int) -> None:
        return None


class WholeSpanMode(DividingMode):
    """A mode whose window is all of the chosen span, whatever `frames` says."""

    def lengths(self, available: Ints) -> Ints:
        return self.geometry.round_frames(available)[:, None]

    def frames_to_fit(self, length: int, shortest: int) -> int:
        return shortest

    def place(self, head: Placement, room: int, start: int | None, choices: Choices) -> Placement:
        return replace(head, frames=range(self.geometry.round_frames(room)))

    def shortest_length(self, shortest: Ints) -> Ints:
        return shortest

    def longest_length(self) -> float:
        return np.inf


def strided(head: Placement, first: int, stride: int) -> Placement:
    """`head` moved on by `first` frames, and showing every `stride`th frame from there."""
    return replace(head, fps=head.fps / stride, start=head.start + first / head.fps)


def window_mode(settings: DataSettings, geometry: Geometry) -> WindowMode:
    """The mode that a `[[data]]` table names."""
    return cast(type[WindowMode], WINDOW_MODES[settings.windows])(settings, geometry)
