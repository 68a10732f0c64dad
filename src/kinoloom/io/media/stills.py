"""Stills whose colours are described as a video's are, by code points for their primaries and transfer curve."""

import io
import re
from contextlib import suppress
from typing import cast

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from kinoloom.io.media.filters import FilterChain
from kinoloom.io.media.tonemap import ColourTags


def colour_tags(image: Image.Image, data: bytes) -> ColourTags | None:
    """An image's tags, if they say that it is HDR, or that it has a wide gamut for which it has no ICC profile."""
    tags, profiled = None, bool(image.info.get("icc_profile"))
    if nclx := image.info.get("nclx_profile"):
        tags = ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"])
    elif image.format == "PNG" and (found := re.search(rb"(?s)\0\0\0\x04cICP(.)(.)", data[: data.find(b"IDAT")])):
        tags = ColourTags(*map(ord, found.groups()))
    elif image.format == "AVIF" and not profiled:  # With a profile, the first tags may be those of a gain map.
        found = re.search(rb"(?s)\0\0\0\x13colrnclx\0(.)\0(.)", data)
        tags = ColourTags(*map(ord, found.groups())) if found else None
    return tags if tags and (tags.hdr or (tags.wide_gamut and not profiled)) else None


def deep_signal(image: Image.Image, data: bytes) -> NDArray[np.uint16] | None:
    """An opaque still's R'G'B' at its full depth, upright, [H, W, 3]. Pillow keeps 8 bits, at which HDR shows bands.

    It is None where Pillow must do, as for an AVIF that is stored as tiles, which FFmpeg does not join.
    """
    if image.format == "HEIF":
        import pillow_heif

        signal = np.asarray(pillow_heif.open_heif(data, convert_hdr_to_8bit=False))
        return signal if signal.dtype == np.uint16 and signal.shape[2:] == (3,) else None
    frame, format = None, "png_pipe" if image.format == "PNG" else "mov"
    with suppress(av.FFmpegError), av.open(io.BytesIO(data), "r", format=format) as container:
        frame = next(container.decode(video=0), None)
    if frame is None or (frame.width, frame.height) != image.size:
        return None
    frame = FilterChain(frame, ["scale=flags=bicubic+accurate_rnd+full_chroma_int", "format=rgb48le"])(frame)
    channels = [Image.fromarray(each) for each in np.moveaxis(frame.to_ndarray(), 2, 0)]
    for channel in channels:
        channel.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return cast(NDArray[np.uint16], np.dstack([np.asarray(ImageOps.exif_transpose(each)) for each in channels]))
