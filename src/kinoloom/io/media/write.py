"""Writing videos that browsers play, and images."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.core.files import atomic
from kinoloom.io.media.convert import Pixels
from kinoloom.io.media.timeline import Number, checked_rate

_IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_ENCODER_THREADS = 2  # Fixed, because x264's output depends on it.


def write_video(path: str | Path, frames: Pixels | Iterable[Pixels], fps: Number) -> None:
    """Write uint8 RGB frames, `[H, W, 3]` each, as H.264 in MP4. The same frames always give the same bytes.

    Browsers need even sides, so an odd one grows by a copy of its last row or column.
    """
    rate = checked_rate(fps).limit_denominator(65535)  # FFmpeg's fractions have 32 bits.
    rest = (_checked(path, frame) for frame in frames)
    first = next(rest, None)
    if first is None:
        raise InputError(f"There are no frames to write to {path}; give at least one.")
    height, width, _ = first.shape

    with (
        atomic(Path(path)) as partial,
        av.open(f"file:{partial}", "w", format="mp4", options={"movflags": "+faststart", "fflags": "+bitexact"}) as mp4,
    ):
        # Without cpu-independent, x264 gives different files for the same frames on some CPUs.
        options = {"crf": "16", "preset": "fast", "x264-params": "cpu-independent=1"}
        stream = mp4.add_stream("libx264", rate, options=options)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        encoder.thread_count, encoder.thread_type = _ENCODER_THREADS, "FRAME"
        reformatter = VideoReformatter()
        for number, pixels in enumerate(chain([first], rest)):
            if pixels.shape != first.shape:
                raise InputError(f"Frame {number} for {path} has shape {pixels.shape}; make all {first.shape}.")
            frame = _to_yuv(pixels, reformatter)
            frame.pts = number
            mp4.mux(stream.encode(frame))
        mp4.mux(stream.encode(None))


def write_image(path: str | Path, frame: Pixels) -> None:
    """Write one uint8 RGB frame, `[H, W, 3]`, in the format that the suffix names."""
    format = _IMAGE_FORMATS.get(Path(path).suffix.lower())
    if format is None:
        raise InputError(f"{path} names no image format that can be written; end it in {', '.join(_IMAGE_FORMATS)}.")
    image = Image.fromarray(_checked(path, frame))
    with atomic(Path(path)) as partial:
        image.save(partial, format, quality=92)


def _checked(path: str | Path, frame: Pixels) -> Pixels:
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.size == 0:
        raise InputError(f"A frame for {path} is {frame.dtype} of shape {frame.shape}; give uint8 [H, W, 3].")
    return frame


def _to_yuv(pixels: Pixels, reformatter: VideoReformatter) -> av.VideoFrame:
    height, width, _ = pixels.shape
    even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    return reformatter.reformat(
        av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24"),
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        interpolation=Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT,
        threads=1,
    )
