"""Probing and reading any source: a video, a still, an animation or a folder of frames."""

import math
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Protocol, get_args

import numpy as np

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.geometry import Region, Resampling, Size
from kinoloom.io.media import limits
from kinoloom.io.media.container import decoding_errors
from kinoloom.io.media.convert import Converter, Fit, Picture, Pixels
from kinoloom.io.media.images import FrameFolder, ImageFile, image_format
from kinoloom.io.media.source import Source, label, local_path, open_source
from kinoloom.io.media.timeline import Number, Timeline, checked_rate, checked_start, whole
from kinoloom.io.media.video import open_video


@dataclass(frozen=True)
class MediaInfo:
    """A clip as displayed. `fps` is the mean rate, `frames / duration`, and `duration` is in seconds."""

    width: int
    height: int
    frames: int
    fps: Fraction
    duration: Fraction
    gap: float = field(default=0.0, compare=False)
    """The longest time from one frame to the next, in seconds."""
    amendment: str = field(default="", compare=False)
    """The names in `amendments` that apply to it, with spaces between."""

    @property
    def still(self) -> bool:
        return self.frames == 1

    def frames_at(self, fps: Number) -> int:
        """How many frames the clip has once resampled: frame k exists while `k / fps` is below the duration."""
        rate = checked_rate(fps)
        return 1 if self.still else math.ceil(self.duration * rate)


class Reader(Protocol):
    """An open video, image or folder of frames."""

    timeline: Timeline

    def displayed_size(self) -> Size: ...

    def amendments(self) -> Iterable[str]: ...

    def pictures(self, numbers: Sequence[int]) -> Generator[Picture, None, None]: ...

    def verify(self) -> None: ...


def probe(source: Source, *, name: str = "") -> MediaInfo:
    """The true size, frame count and duration. Of a video, only the first frame is decoded.

    Here and below, `name` is what messages call the source.
    """
    name = name or label(source)
    with open_reader(source, name) as reader:
        frames, duration = len(reader.timeline), reader.timeline.duration
        size, amendment = _displayed_size(reader, name), " ".join(reader.amendments())
        return MediaInfo(*size, frames, frames / duration, duration, reader.timeline.gap, amendment)


def verify(source: Source, *, name: str = "") -> None:
    """Decode every frame, and raise `UnusableError` at the first sign of damage."""
    with open_reader(source, name or label(source)) as reader:
        reader.verify()


def read_video(
    source: Source,
    *,
    start_seconds: Number = 0.0,
    frames: int | None = None,
    fps: Number | None = None,
    size: Size | None = None,
    threads: int = 1,
) -> Pixels:
    """Read a window of a video or image as uint8 RGB, `[T, H, W, 3]`.

    With no `frames` the window runs to the end, and with no `fps` it holds every source frame. The picture covers
    `size`, which is (width, height), and is cropped about its centre.
    """
    name, start = label(source), checked_start(start_seconds)
    rate = None if fps is None else checked_rate(fps)
    wanted = None if frames is None else whole(frames, "frames", least=1)
    size = None if size is None else _size(size)
    with open_reader(source, name, whole(threads, "threads", least=1)) as reader:
        timeline = reader.timeline
        if rate is None or len(timeline) == 1:
            first = timeline.last_before(start + timeline.interval / 2)
            available = len(timeline) - first if start < timeline.duration else 0
            if not 0 < (wanted or available) <= available:
                raise _too_short(name, timeline, start, wanted or 1, f"{available} frames")
            numbers = list(range(first, first + (wanted or available)))
        else:
            indices = range(wanted or max(math.ceil((timeline.duration - start) * rate), 1))
            numbers = _resample(name, timeline, start, rate, indices)
        return _gather(reader, numbers, Converter(size or _displayed_size(reader, name), "crop", threads))


def read_frames(
    source: Source,
    *,
    fps: Number,
    indices: Iterable[int],
    size: Size,
    start_seconds: Number = 0,
    fit: Fit = "crop",
    resampling: Resampling = "area",
    nearest: bool = False,
    hold: bool = False,
    region: Region | None = None,
    end_seconds: Fraction | None = None,
    name: str = "",
) -> Pixels:
    """Read frames `indices` of the clip as resampled at `fps` from `start_seconds`, as uint8 `[T, H, W, 3]`.

    Indices are sorted, and may repeat or leave gaps. A still answers every index with itself. With `nearest`,
    scaling blends no colours. With `hold`, the last frame answers for those past the end. Only a `region` of the
    picture is fitted to `size`, and no frame is taken that appears at `end_seconds` or later.
    """
    name, start, rate, size = name or label(source), checked_start(start_seconds), checked_rate(fps), _size(size)
    indices = [whole(index, "An index", least=0) for index in indices]
    if not indices or indices != sorted(indices):
        raise InputError(f"The indices for {name} are empty or out of order; give one or more, sorted.")
    if fit not in get_args(Fit):
        raise InputError(f"fit is {fit!r}; use 'crop' or 'stretch'.")
    with open_reader(source, name) as reader:
        if hold or len(reader.timeline) == 1:
            numbers = reader.timeline.resample(start, rate, indices)
        else:
            numbers = _resample(name, reader.timeline, start, rate, indices)
        if end_seconds is not None:
            last = reader.timeline.last_inside(end_seconds)
            numbers = [min(number, last) for number in numbers]
        return _gather(reader, numbers, Converter(size, fit, nearest=nearest, region=region, resampling=resampling))


@contextmanager
def open_reader(source: Source, name: str, threads: int = 1) -> Iterator[Reader]:
    path = local_path(source)
    if path and os.path.isdir(path):  # noqa: PTH112 (it never raises, which leaves that to `open_source`)
        yield FrameFolder(path)
        return
    with open_source(source, name) as file, decoding_errors(file.label):
        format = image_format(file)
        with nullcontext(ImageFile(file, format)) if format else open_video(file, threads) as reader:
            limits.check_duration(file.label, reader.timeline.duration)
            yield reader


def _displayed_size(reader: Reader, name: str) -> Size:
    size = reader.displayed_size()
    limits.check_pixels(name, *size)
    return size


def _resample(name: str, timeline: Timeline, start: Fraction, fps: Fraction, indices: Sequence[int]) -> list[int]:
    seconds = max(timeline.duration - start, Fraction(0))
    available = math.ceil(seconds * fps)
    if indices[-1] >= available:
        calculation = f"{float(seconds):.3f} s × {float(fps):g} fps = {available} frames"
        raise _too_short(name, timeline, start, indices[-1] + 1, calculation)
    return timeline.resample(start, fps, indices)


def _too_short(name: str, timeline: Timeline, start: Fraction, needed: int, available: str) -> UnusableError:
    return UnusableError(
        "too short",
        f"{name} has {len(timeline)} frames at {float(len(timeline) / timeline.duration):.5g} fps, which last "
        f"{float(timeline.duration):.3f} s. From {float(start):g} s that leaves {available}, but the read needs "
        f"{needed}; ask for fewer or start earlier.",
    )


def _gather(reader: Reader, numbers: list[int], convert: Converter) -> Pixels:
    """Source frames `numbers` as [T, H, W, 3], each decoded and converted once however often it repeats."""
    width, height = convert.size
    output = np.empty((len(numbers), height, width, 3), np.uint8)
    repeats, filled = Counter(numbers), 0
    with closing(reader.pictures(list(repeats))) as pictures:
        for count, picture in zip(repeats.values(), pictures, strict=True):
            output[filled : filled + count] = convert(picture)
            filled += count
    return output


def _size(size: Size) -> Size:
    try:
        width, height = size
    except (TypeError, ValueError):
        raise InputError(f"size is {size!r}; give (width, height).") from None
    width, height = whole(width, "The width", least=1), whole(height, "The height", least=1)
    if width * height > limits.MAX_PIXELS:
        raise InputError(f"size is {width}×{height}; ask for at most {limits.MAX_PIXELS:,} pixels.")
    return width, height
