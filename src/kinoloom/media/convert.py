"""From a decoded frame to upright 8-bit RGB at the wanted size, in one pass of FFmpeg's scaler."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

PIXELS_VERSION = 1
"""Part of every cache key. Raise it with any change that alters decoded pixels."""

BACKGROUND = 255
"""The grey level, white, that shows through transparent pixels."""

Fit = Literal["crop", "stretch"]
Size = tuple[int, int]
Pixels = NDArray[np.uint8]

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE_GAMUT = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)


class Orientation(NamedTuple):
    """What makes a stored frame upright: swap its axes, then mirror either."""

    swap: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation":
        matrix = SideDataContainer(frame).get(SideData.DISPLAYMATRIX)
        if matrix is None:
            return cls()
        # The stored point (x, y) is shown at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)


@dataclass(frozen=True)
class Picture:
    """A decoded frame, with the shape of its pixels."""

    frame: av.VideoFrame
    pixel_aspect: Fraction = Fraction(1)

    @property
    def size(self) -> Size:
        """The size as displayed. Like players, this keeps the stored height and corrects the width."""
        width, height = max(round(self.frame.width * self.pixel_aspect), 1), self.frame.height
        return (height, width) if Orientation.of(self.frame).swap else (width, height)


def flatten(rgba: Pixels) -> Pixels:
    """Composite straight alpha on the background."""
    colour, alpha = rgba[..., :3].astype(np.uint16), rgba[..., 3:].astype(np.uint16)
    return ((colour * alpha + BACKGROUND * (255 - alpha) + 127) // 255).astype(np.uint8)


class _Input(NamedTuple):
    """All that a filter graph depends on. Any of it may change in mid-stream."""

    width: int
    height: int
    format: str
    matrix: int
    range: int
    wide: bool
    interlaced: bool
    pixel_aspect: Fraction
    orientation: Orientation


class Converter:
    """Turns the pictures of one clip into RGB arrays of one size."""

    def __init__(self, size: Size, fit: Fit, threads: int) -> None:
        self._size = size
        self._fit = fit
        self._threads = threads
        self._input: _Input | None = None
        self._graph = av.filter.Graph()

    def __call__(self, picture: Picture) -> Pixels:
        frame, orientation = picture.frame, Orientation.of(picture.frame)
        interlaced = frame.interlaced_frame and frame.height > 1
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            # Before scaling, or the colour hidden under transparent pixels would bleed into the edges.
            rgba = frame.to_ndarray(format="rgba", threads=self._threads).astype(np.uint8, copy=False)
            frame = av.VideoFrame.from_ndarray(flatten(rgba), format="rgb24")
        wide = frame.color_trc in _HDR or frame.color_primaries in _WIDE_GAMUT
        if not wide:  # Near enough to sRGB as it is, and the scaler refuses the reserved values that some files carry.
            frame.color_trc, frame.color_primaries = ColorTrc.UNSPECIFIED, ColorPrimaries.UNSPECIFIED
        described = _Input(
            *(frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range),
            *(wide, interlaced, picture.pixel_aspect, orientation),
        )
        if described != self._input:
            self._input, self._graph = described, self._build(described)
        self._graph.vpush(frame)
        return self._graph.vpull().to_ndarray().astype(np.uint8, copy=False)

    def _build(self, source: _Input) -> av.filter.Graph:
        graph = av.filter.Graph()
        graph.threads = self._threads
        buffer = (
            f"video_size={source.width}x{source.height}:pix_fmt={source.format}:time_base=1:pixel_aspect=1"
            f":colorspace={source.matrix}:range={source.range}"
        )
        filters = [("buffer", buffer), *self._filters(source), ("buffersink", None)]
        graph.link_nodes(*(graph.add(name, arguments) for name, arguments in filters)).configure()
        return graph

    def _filters(self, source: _Input) -> Iterator[tuple[str, str | None]]:
        # Turning comes last, when there are fewest pixels, so until then sizes are as stored.
        width, height = self._size[::-1] if source.orientation.swap else self._size
        kept_width, kept_height = source.width, source.height
        if self._fit == "crop":
            aspect = Fraction(width, height) / source.pixel_aspect
            kept_width = min(source.width, max(round(source.height * aspect), 1))
            kept_height = min(source.height, max(round(source.width / aspect), 1))
        if source.interlaced:
            # One field is one moment in time. Unlike a motion-adaptive filter, it needs no neighbouring frames.
            yield "field", "top"
            kept_height = (kept_height + 1) // 2
        yield "crop", f"w={kept_width}:h={kept_height}:exact=1"

        shrinking = kept_width > width or kept_height > height
        flags = ("area" if shrinking else "bicubic") + "+accurate_rnd+full_chroma_int"
        colour = ":out_transfer=bt709:out_primaries=bt709:intent=perceptual" if source.wide else ""
        yield "scale", f"w={width}:h={height}:flags={flags}:threads={self._threads}{colour}"
        yield "format", "rgb24"

        if source.orientation.swap:
            yield "transpose", "cclock_flip"
        if source.orientation.mirror_x:
            yield "hflip", None
        if source.orientation.mirror_y:
            yield "vflip", None
