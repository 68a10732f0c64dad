"""A chain of FFmpeg filters that gives one frame out for each frame in."""

import gc
from collections.abc import Iterable

import av
import av.filter

_COLLECT_AFTER_PIXELS = 2**25  # A graph's buffers take about 8 bytes a pixel, so this bounds the waste near 270 MB.
_uncollected_pixels = 0


class FilterChain:
    """`filters`, written as on FFmpeg's command line, for frames with the size and format of `like`."""

    def __init__(self, like: av.VideoFrame, filters: Iterable[str], threads: int = 1) -> None:
        source = (
            f"buffer=video_size={like.width}x{like.height}:pix_fmt={like.format.name}:time_base=1:pixel_aspect=1"
            f":colorspace={like.colorspace}:range={like.color_range}"
        )
        self._graph = av.filter.Graph()
        self._graph.threads = threads
        nodes = [self._graph.add(*text.split("=", 1)) for text in (source, *filters, "buffersink")]
        self._graph.link_nodes(*nodes).configure()
        self._counted = False

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        self._graph.vpush(frame)
        output = self._graph.vpull()
        if not self._counted:
            self._counted = True
            _count_garbage(output.width * output.height)
        return output


def _count_garbage(pixels: int) -> None:
    """PyAV's graphs are reference cycles that look small to Python, which would let gigabytes of them pile up."""
    global _uncollected_pixels
    _uncollected_pixels += pixels
    if _uncollected_pixels > _COLLECT_AFTER_PIXELS:
        _uncollected_pixels = 0
        gc.collect()
