"""Reading the sound of any source, on the clock of `read_video`."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import islice

import numpy as np

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.sound import Track
from kinoloom.io.media import limits
from kinoloom.io.media.audio import NO_TRACK, Audio, no_track
from kinoloom.io.media.container import damaged, decoding_errors
from kinoloom.io.media.images import image_format
from kinoloom.io.media.samples import Samples
from kinoloom.io.media.source import Source, label, local_path, open_source
from kinoloom.io.media.timeline import Number, checked_start, exact, whole
from kinoloom.io.media.truncation import check_complete

_BLOCKS_AT_ONCE = 256
_FULL_SCALE = 0.999


def read_audio(
    source: Source,
    *,
    start_seconds: Number = 0.0,
    seconds: Number | None = None,
    rate: int | None = None,
    channels: int | None = None,
) -> Samples:
    """Read a window of the sound of a video or a sound file as float32, `[channels, samples]`.

    Time 0 is the first frame that `read_video` gives. There are `round(seconds * rate)` samples, with silence where
    the track has none. With no `seconds` the window runs to the end of the picture, or of a sound file. With no `rate`
    or `channels`, they are the track's own. A source with no track raises `UnusableError`.
    """
    name, start = label(source), checked_start(start_seconds)
    length = None if seconds is None else exact(seconds, "seconds")
    if length is not None and not 0 < length <= limits.MAX_HOURS * 3600:
        raise InputError(f"seconds is {seconds}; give a length above 0 and within {limits.MAX_HOURS} hours.")
    rate = None if rate is None else whole(rate, "rate", least=1, most=limits.MAX_SAMPLE_RATE)
    channels = None if channels is None else whole(channels, "channels", least=1, most=limits.MAX_CHANNELS)
    with _open(source, name) as audio:
        end = audio.picture_seconds or Fraction(0)
        if start >= end:
            end = _end_of_track(audio, start, enough=length is not None)
        if start >= end:
            raise UnusableError("too short", f"{name} ends before {float(start):g} s; start earlier.")
        limits.check_duration(name, end)
        return _window(audio, start, length or end - start, rate, channels)


def read_samples(
    source: Source, *, start_seconds: Fraction, seconds: Fraction, rate: int | None, channels: int | None, name: str
) -> Samples:
    """`read_audio` of a window that may lie past the end, for a source that messages call `name`."""
    with _open(source, name) as audio:
        return _window(audio, start_seconds, seconds, rate, channels)


def listen(source: Source, *, name: str = "") -> Track:
    """Decode all of a source's sound, to find its extent and levels. A fault of the file is returned, not raised."""
    name = name or label(source)
    peak, clipped, count, start, end = 0.0, 0, 0, math.inf, -math.inf
    try:
        with _open(source, name) as audio:
            blocks = audio.blocks()
            while batch := list(islice(blocks, _BLOCKS_AT_ONCE)):
                levels = np.abs(np.concatenate([block.samples.ravel() for block in batch]))
                if not np.isfinite(levels).all():
                    raise damaged(name, "its sound has samples that are not numbers")
                peak, count = max(peak, float(levels.max(initial=0))), count + len(levels)
                clipped += int(np.count_nonzero(levels >= _FULL_SCALE))
                start, end = min(start, batch[0].start), max(end, batch[-1].end)
            return Track(audio.first.rate, len(audio.first.speakers), start, end, peak, clipped / (count or 1))
    except UnusableError as error:
        if error.passing:
            raise
        return Track() if error.kind == NO_TRACK else Track(fault=error.message)


def _end_of_track(audio: Audio, start: Fraction, *, enough: bool) -> Fraction:
    """When the track ends, or if it is `enough` to know, some time after `start` that it reaches."""
    end = Fraction(0)
    with closing(audio.blocks(float(start))) as blocks:
        for block in blocks:
            end = max(end, Fraction(round(block.end * block.rate), block.rate))
            if enough and end > start:
                break
    return end


def _window(audio: Audio, start: Fraction, seconds: Fraction, rate: int | None, channels: int | None) -> Samples:
    rate = rate or audio.first.rate
    first = round(start * rate)
    return audio.read(range(first, first + round(seconds * rate)), rate, channels or len(audio.first.speakers))


@contextmanager
def _open(source: Source, name: str) -> Iterator[Audio]:
    path = local_path(source)
    if path and os.path.isdir(path):  # noqa: PTH112 (it never raises, which leaves that to `open_source`)
        raise no_track(name)
    with open_source(source, name) as file, decoding_errors(name):
        if image_format(file):
            raise no_track(name)
        check_complete(file)
        yield Audio(file)
