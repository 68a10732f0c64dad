"""Clips whose frames show their own numbers, written with plain PyAV so that tests need not trust our writer."""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

WIDTH, HEIGHT, BITS = 144, 64, 12
RED, BLUE = (200, 60, 40), (40, 80, 200)

_QUICK = {
    "libx264": {"preset": "veryfast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "0"},
    "libsvtav1": {"preset": "11", "crf": "10"},
}


def numbered(number: int) -> Pixels:
    """The top half is the number as bars, lowest bit on the left. The bottom half is red, then blue."""
    frame = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    frame[: HEIGHT // 2] = np.repeat(255 * (number >> np.arange(BITS) & 1), WIDTH // BITS)[:, None]
    frame[HEIGHT // 2 :, : WIDTH // 2] = RED
    frame[HEIGHT // 2 :, WIDTH // 2 :] = BLUE
    return frame


def numbers(frames: Iterable[Pixels]) -> list[int]:
    """Read numbered frames back, at any size that shows the whole width."""

    def number(frame: Pixels) -> int:
        height, width, _ = frame.shape
        return sum(1 << bit for bit in range(BITS) if frame[height // 4, int((bit + 0.5) * width / BITS)].mean() > 128)

    return [number(frame) for frame in frames]


def flat(colour: Sequence[int], width: int = 64, height: int = 64) -> Pixels:
    return np.full((height, width, len(colour)), colour, np.uint8)


def distance(found: object, expected: object) -> int:
    """The largest difference in any channel of any pixel."""
    return int(np.abs(np.asarray(found, int) - np.asarray(expected, int)).max())


def encode(
    path: Path,
    frames: Sequence[Pixels] | Sequence[av.VideoFrame],
    *,
    fps: Fraction | int = 30,
    milliseconds: Sequence[int] | None = None,
    codec: str = "libx264",
    pix_fmt: str = "yuv420p",
    options: dict[str, str] | None = None,
    muxer: dict[str, str] | None = None,
    prepare: Callable[[av.VideoStream], None] | None = None,
) -> Path:
    """Encode frames at a steady `fps`, or at the given `milliseconds`. `prepare` may tag the stream."""
    pictures = [
        av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgba" if frame.shape[2] == 4 else "rgb24")
        if isinstance(frame, np.ndarray)
        else frame
        for frame in frames
    ]
    with av.open(path, "w", container_options=muxer) as container:
        options = _QUICK.get(codec, {}) | (options or {})
        if codec == "libx265" and len(pictures) <= 2:  # too few to reorder: x265 would leave their times unset
            options["x265-params"] += ":bframes=0"
        stream = container.add_stream(codec, fps, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.pix_fmt = pictures[0].width, pictures[0].height, pix_fmt
        stream.thread_count = 1
        time_base = stream.codec_context.time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        if prepare:
            prepare(stream)
        reformatter = VideoReformatter()
        for number, picture in enumerate(pictures):
            picture = reformatter.reformat(picture, format=pix_fmt, threads=1)
            picture.pts, picture.time_base = milliseconds[number] if milliseconds else number, time_base
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))
    return path


def numbered_clip(path: Path, count: int, **settings: Any) -> Path:
    """Frames 0 to `count - 1`, with the settings of `encode`."""
    return encode(path, [numbered(number) for number in range(count)], **settings)


def remux(
    source: Path, path: Path, *, skip: int = 0, stop: int | None = None, shift_seconds: Fraction | int = 0
) -> Path:
    """Copy packets `skip` to `stop` as a cutting tool does. In MP4, times shifted below 0 become an edit list."""
    with av.open(source) as reader, av.open(path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in [packet for packet in reader.demux(video=0) if packet.size][skip:stop]:
            assert packet.pts is not None and packet.dts is not None
            shift = int(shift_seconds / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
            writer.mux(packet)
    return path


def plain_decode(path: Path) -> tuple[list[Fraction], list[int]]:
    """Every frame's time from the first, and its number, by decoding from start to end."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    times = [(frame.pts or 0) * (frame.time_base or Fraction(0)) for frame in frames]
    pixels = (frame.to_ndarray(format="rgb24", threads=1).astype(np.uint8) for frame in frames)
    return [time - times[0] for time in times], numbers(pixels)
