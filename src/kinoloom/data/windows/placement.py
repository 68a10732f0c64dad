"""Where in its clip a window falls. One placement serves every view and control, so that they stay aligned."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from kinoloom.data.choices import Choices
from kinoloom.data.index.clip import Clip
from kinoloom.data.windows.numbering import Window
from kinoloom.data.windows.timing import Stretch, Timing

_LARGEST_STRIDE_SHARE = 0.99


@dataclass(frozen=True)
class Placement:
    """Frame k is shown at `start + k / fps` seconds, as in a cut."""

    frames: range
    fps: Fraction
    start: Fraction
    stretch: Stretch


def place(timing: Timing, clip: Clip, window: Window, shortest: int, choices: Choices) -> Placement:
    """`shortest` is the window's own length, unless it takes a whole stretch and so may come out shorter."""
    settings, base = timing.settings, timing.base_rate(clip)
    rate = base / settings.frame_stride
    if clip.target.still:
        return Placement(range(1), base, clip.start, Stretch(0, 1))
    stretch = choices.pick("stretch", timing.stretches(window.row, clip, shortest))

    low, high = settings.offset_frames
    spare = stretch.stop - stretch.first - timing.needed((window.start or 0) + shortest)
    extra = choices.up_to("offset", min(high - low, spare))
    room = int(timing.capacity(stretch.stop - stretch.first - extra))
    placed = Placement(range(window.frames), rate, clip.start + (stretch.first + low + extra) / base, stretch)

    match settings.windows:
        case "caption_whole" | "section_whole":
            return replace(placed, frames=range(timing.geometry.round_frames(room)))
        case "caption":
            stride = room // window.frames
            first = (room - window.frames * stride) // 2
        case "section_strided":
            stride = _stride(room // window.frames, rate, settings.fps_limits, choices)
            first = choices.up_to("window", room - window.frames * stride)
        case "caption_head":
            return placed
        case _:
            first = choices.up_to("window", room - window.frames) if window.start is None else window.start
            return replace(placed, frames=range(first, first + window.frames))
    return replace(placed, fps=rate / stride, start=placed.start + first / rate)


def elsewhere(timing: Timing, clip: Clip, row: int, placed: Placement, choices: Choices) -> Fraction:
    """The time of a random frame: in another caption's window if the clip has one, or else anywhere."""
    base = timing.base_rate(clip)
    stretches = timing.stretches(row, clip, 1) if timing.settings.cut_from == "caption" else []
    others = [each for each in stretches if each != placed.stretch] or [Stretch(0, math.ceil(clip.duration * base))]
    stretch = others[choices.up_to("context stretch", len(others) - 1)]
    return clip.start + (stretch.first + choices.up_to("context frame", stretch.stop - stretch.first - 1)) / base


def _stride(most: int, rate: Fraction, limits: tuple[float, float] | None, choices: Choices) -> int:
    """Nearly always the largest stride that keeps the rate within its limits, and otherwise the next."""
    largest = max(min(most, int(round(rate) / limits[0])) if limits else most, 1)
    weights = [_LARGEST_STRIDE_SHARE, 1 - _LARGEST_STRIDE_SHARE]
    return choices.pick("stride", [largest, largest - 1], weights) if largest > 1 else 1
