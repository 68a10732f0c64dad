"""A chain of FFmpeg filters that gives one frame out for each frame in."""

from collections.abc import Iterable

import av
import av.filter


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

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        self._graph.vpush(frame)
        return self._graph.vpull()
