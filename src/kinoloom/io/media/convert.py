"""From a decoded frame to upright 8-bit RGB at the wanted size, in one pass of FFmpeg's scaler."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, NamedTuple, cast

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

from kinoloom.core.geometry import Region, Resampling, Size
from kinoloom.io.media.aperture import Aperture
from kinoloom.io.media.filters import FilterChain
from kinoloom.io.media.tonemap import ColourTags, tone_map

PIXELS_VERSION = 1
"""Part of every cache key. Raise it only if all pixels change; a mend for some files goes in `amendments`."""

BACKGROUND = 255
"""The grey level, white, that shows through transparent pixels."""

Fit = Literal["crop", "stretch"]
Pixels = NDArray[np.uint8]

_KERNELS = {"area": ("area", "bicubic"), "area_lanczos": ("area", "lanczos")} | {
    name: (name, name) for name in ("bilinear", "bicubic", "lanczos")
}
"""The scaler's kernels for shrinking and for enlarging. All are antialiased, as Pillow's are."""


class Orientation(NamedTuple):
    """What makes a stored frame upright: swap its axes, then mirror either."""

    swap: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation":
        matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
        if matrix is None:
            return cls()
        # The stored point (x, y) is shown at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)


@dataclass(frozen=True)
class Picture:
    """A decoded frame, with what its stream says of it."""

    frame: av.VideoFrame
    pixel_aspect: Fraction = Fraction(1)
    trust_mastering: bool = True
    """Whether the frame's mastering data, or its lack of any, holds for the whole clip."""
    aperture: Aperture | None = None
    """The part of the frame to show, if that is not all of it."""

    @property
    def stored_size(self) -> Size:
        """The size of the part to show, in the frame's own pixels."""
        shown = self.aperture or self.frame
        return shown.width, shown.height

    @property
    def size(self) -> Size:
        """The size as displayed. Like players, this keeps the stored height and corrects the width."""
        width, height = self.stored_size
        width = max(round(width * self.pixel_aspect), 1)
        return (height, width) if Orientation.of(self.frame).swap else (width, height)

    def within(self, region: Region) -> "Picture":
        """The picture with only a region of it, as displayed, to show."""
        left, top, right, bottom = region
        swap, mirror_x, mirror_y = Orientation.of(self.frame)
        across = (1 - right, 1 - left) if mirror_x else (left, right)
        down = (1 - bottom, 1 - top) if mirror_y else (top, bottom)
        whole = self.aperture or Aperture(0, 0, *self.stored_size)
        (x, width), (y, height) = map(_pixels_between, (down, across) if swap else (across, down), self.stored_size)
        return replace(self, aperture=Aperture(whole.left + x, whole.top + y, width, height))


def _pixels_between(shares: tuple[Fraction, Fraction], side: int) -> tuple[int, int]:
    """The first of the pixels between two shares of a side, and how many they are: at least one."""
    first = min(round(shares[0] * side), side - 1)
    return first, max(round(shares[1] * side) - first, 1)


def flatten(rgba: Pixels) -> Pixels:
    """Composite [..., 4] RGBA with straight alpha on the background, giving [..., 3]."""
    colour, alpha = rgba[..., :3].astype(np.uint16), rgba[..., 3:].astype(np.uint16)
    return ((colour * alpha + BACKGROUND * (255 - alpha) + 127) // 255).astype(np.uint8)


class Converter:
    """Turns the pictures of one clip into RGB arrays of one size."""

    def __init__(
        self,
        size: Size,
        fit: Fit,
        threads: int = 1,
        *,
        nearest: bool = False,
        region: Region | None = None,
        resampling: Resampling = "area",
    ) -> None:
        self.size = size
        self._region = region
        self._fit = fit
        self._threads = threads
        self._kernels = ("neighbor", "neighbor") if nearest else _KERNELS[resampling]
        self._chain: FilterChain | None = None
        self._built_for: object = None

    def __call__(self, picture: Picture) -> Pixels:
        picture = picture.within(self._region) if self._region else picture
        frame, tags = picture.frame, ColourTags.of(picture.frame)
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            # Before scaling, or the colour hidden under transparent pixels would bleed into the edges.
            frame = av.VideoFrame.from_ndarray(flatten(_array(frame.reformat(format="rgba", threads=1))), "rgb24")
            if tags.amendment:
                frame.color_primaries, frame.color_trc = tags
        tags = ColourTags.of(frame)
        deep = tags.hdr or tags.wide_gamut
        if not deep:  # Near enough to sRGB as it is, and the scaler refuses the reserved values that some files carry.
            frame.color_trc, frame.color_primaries = ColorTrc.UNSPECIFIED, ColorPrimaries.UNSPECIFIED

        filters = list(self._filters(picture, deep))
        needed = (frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range, filters)
        if self._chain is None or needed != self._built_for:  # Any of these may change in mid-stream.
            self._chain, self._built_for = FilterChain(frame, filters, self._threads), needed
        frame = self._chain(frame)
        return tone_map(frame, picture.trust_mastering) if deep else _array(frame)

    def _filters(self, picture: Picture, deep: bool) -> Iterator[str]:
        source, orientation = picture.frame, Orientation.of(picture.frame)
        # Turning comes last, when there are fewest pixels, so until then sizes are as stored.
        width, height = self.size[::-1] if orientation.swap else self.size
        kept_width, kept_height = stored_width, stored_height = picture.stored_size
        if picture.aperture:
            yield "crop=x={}:y={}:w={}:h={}:exact=1".format(*picture.aperture)
        if self._fit == "crop":
            aspect = Fraction(width, height) / picture.pixel_aspect
            kept_width = min(stored_width, max(round(stored_height * aspect), 1))
            kept_height = min(stored_height, max(round(stored_width / aspect), 1))
        if source.interlaced_frame:
            # One field is one moment in time. Unlike a motion-adaptive filter, it needs no neighbouring frames.
            yield "field=top"
            kept_height = (kept_height + 1) // 2
        yield f"crop=w={kept_width}:h={kept_height}:exact=1"

        shrinking, enlarging = self._kernels
        kernel = shrinking if kept_width > width or kept_height > height else enlarging
        # Without the other two flags, every channel comes out one or two levels too dark.
        yield f"scale=w={width}:h={height}:flags={kernel}+accurate_rnd+full_chroma_int:threads={self._threads}"
        # The scaler has vector code for planar RGB only. Interleaving afterwards gives the same pixels twice as fast.
        yield "format=gbrp16le" if deep else "format=gbrp"

        if orientation.swap:
            yield "transpose=cclock_flip"
        if orientation.mirror_x:
            yield "hflip"
        if orientation.mirror_y:
            yield "vflip"
        yield "format=rgb48le" if deep else "format=rgb24"


def resize(pixels: Pixels, size: Size, fit: Fit, resampling: Resampling = "area") -> Pixels:
    """Scale frames in memory, [T, H, W, 3], exactly as they would be scaled from a file."""
    if pixels.shape[2:0:-1] == size:
        return pixels
    convert = Converter(size, fit, resampling=resampling)
    return np.stack(
        [convert(Picture(av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "rgb24"))) for each in pixels]
    )


def _array(frame: av.VideoFrame) -> Pixels:
    return cast(Pixels, frame.to_ndarray())
