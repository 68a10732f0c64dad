"""Where in its clip a window falls. One placement serves every view and control, so that they stay aligned."""

from fractions import Fraction

from kinoloom.data.choices import Choices
from kinoloom.data.index.clip import Clip
from kinoloom.data.windows.mode import Placement, WindowMode
from kinoloom.data.windows.numbering import Window
from kinoloom.data.windows.spans import Span, Spans


def place(mode: WindowMode, spans: Spans, clip: Clip, window: Window, shortest: int, choices: Choices) -> Placement:
    """Draw a span and an offset, and let the mode place the window there. The task needs `shortest` frames."""
    timing, settings = spans.timing, mode.settings
    base = timing.base_rate(clip)
    if clip.target.still:
        return Placement(range(1), base, clip.start, Span(0, 1))
    frames = mode.frames_to_fit(window.frames, shortest)
    span = choices.pick("stretch", spans.holding(window.row, clip, frames))

    low, high = settings.offset_frames
    spare = span.stop - span.first - timing.needed((window.start or 0) + frames)
    extra = choices.up_to("offset", min(high - low, spare))
    room = int(timing.capacity(span.stop - span.first - extra))
    seconds = clip.start + (span.first + low + extra) / base
    head = Placement(range(window.frames), base / settings.frame_stride, seconds, span)
    return mode.place(head, room, window.start, choices)


def context_time(spans: Spans, clip: Clip, row: int, placed: Placement, choices: Choices) -> Fraction:
    """The time of a random frame for an image context: in another caption window if there is one, or else anywhere."""
    others = spans.apart_from(row, clip, placed.span) or [spans.all_of(clip)]
    span = others[choices.up_to("context stretch", len(others) - 1)]
    frame = span.first + choices.up_to("context frame", span.stop - span.first - 1)
    return clip.start + frame / spans.timing.base_rate(clip)
