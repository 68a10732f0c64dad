"""The modes that take windows from anywhere in a clip. All but `random` are musubi-tuner's."""

import numpy as np

from kinoloom.core.rng import Ints
from kinoloom.data.windows.mode import WindowMode


class Head(WindowMode):
    """One window, at the start of the clip."""

    name = "head"

    def start(self, slack: int, length: int, number: int) -> int:
        return 0


class Full(Head):
    """One window from the start, as long as the clip allows, up to the longest of `frames`."""

    name = "full"

    def lengths(self, available: Ints) -> Ints:
        return self.geometry.round_frames(np.minimum(available, self.asked_lengths[-1]))[:, None]

    def shortest_length(self, shortest: Ints) -> Ints:
        return shortest


class Chunk(WindowMode):
    """Windows end to end, as many as fit."""

    name = "chunk"

    def count(self, slack: Ints, lengths: Ints) -> Ints:
        return slack // lengths + 1

    def start(self, slack: int, length: int, number: int) -> int:
        return number * length


class Slide(WindowMode):
    """A window every `window_stride` frames."""

    name = "slide"
    keys = frozenset({"window_stride"})

    def count(self, slack: Ints, lengths: Ints) -> Ints:
        return slack // self.settings.window_stride + 1

    def start(self, slack: int, length: int, number: int) -> int:
        return number * self.settings.window_stride

    def frames_shown(self, slack: Ints, lengths: Ints) -> Ints:
        stride = self.settings.window_stride
        return lengths + slack // stride * np.minimum(stride, lengths)


class Uniform(WindowMode):
    """`window_count` windows, evenly spaced from the clip's start to its end."""

    name = "uniform"
    keys = frozenset({"window_count"})

    def count(self, slack: Ints, lengths: Ints) -> int:
        return self.settings.window_count

    def start(self, slack: int, length: int, number: int) -> int:
        if number == 0:
            return 0
        last = self.settings.window_count - 1
        # In floating point, as musubi-tuner does it, so that its cache files name the same windows.
        return slack if number == last else int(number * (slack / last))


class Random(WindowMode):
    """One window, from a new random start at each draw."""

    name = "random"

    def start(self, slack: int, length: int, number: int) -> int | None:
        return None if slack else 0

    def frames_shown(self, slack: Ints, lengths: Ints) -> Ints:
        return lengths + slack
