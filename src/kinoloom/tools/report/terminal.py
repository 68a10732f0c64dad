"""Previews in a terminal, as strips of frames. A character shows two pixels, one above the other."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
from rich.color import Color
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from kinoloom.core.errors import InputError
from kinoloom.data.specs import Pixels
from kinoloom.io.console import say, warn
from kinoloom.tools.report.previews import Preview, filmstrip

_WIDTH = 38
_MOST_FRAMES = 4


def show_previews(previews: Sequence[Preview], width: int | None = None) -> None:
    """Print previews, each frame `width` characters wide. They go to stderr, so that stdout can still be parsed."""
    exact = os.environ.get("COLORTERM") in ("truecolor", "24bit")
    console = Console(stderr=True, force_terminal=True, no_color=False, color_system="truecolor" if exact else "256")
    width = min(width or _WIDTH, console.width)
    for preview in previews:
        say("\n" + ", ".join(filter(None, [preview.clip, preview.task, preview.window])))
        for view in preview.views:
            labels = [": ".join(filter(None, [view.camera, view.caption])), *(name for name, _ in view.inputs)]
            try:
                decoded = view.pixels(width)
            except InputError as error:
                warn(f"No preview: {error}")
                break
            for label, pixels in zip(labels, decoded, strict=True):
                say(label)
                console.print(Segments(_blocks(filmstrip(pixels, min(console.width // width, _MOST_FRAMES)))))


def _blocks(picture: Pixels) -> Iterator[Segment]:
    rows = np.pad(picture, ((0, len(picture) % 2), (0, 0), (0, 0)), "edge").tolist()
    for above, below in zip(rows[::2], rows[1::2], strict=True):
        for top, bottom in zip(above, below, strict=True):
            yield Segment("▀", Style(color=Color.from_rgb(*top), bgcolor=Color.from_rgb(*bottom)))
        yield Segment.line()
