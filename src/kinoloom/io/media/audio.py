"""Decoding a file's sound track, and placing its samples on the picture's clock."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby
from math import gcd
from typing import TypeAlias

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition
from numpy.lib.stride_tricks import sliding_window_view

from kinoloom.core.errors import UnusableError
from kinoloom.io.media.container import best_video, damaged, keep_only, moving_pictures, open_container
from kinoloom.io.media.layout import find_layout
from kinoloom.io.media.limits import MAX_HOURS, Budget
from kinoloom.io.media.samples import Samples, mix, resample
from kinoloom.io.media.source import File

AUDIO_SUFFIXES = (".wav", ".flac", ".aiff", ".aif", ".m4a", ".mka", ".opus", ".oga", ".mp3", ".aac", ".wma")
"""The lossless come first."""

NO_TRACK = "no audio stream"

Packets: TypeAlias = "Iterator[av.Packet[AudioStream]]"

_EXPECTED = "a video or a sound file"
_LEAD_IN = 0.5  # Seconds decoded before a window, as a decoder needs earlier packets to settle.
_LEAD_OUT = 0.25  # Seconds decoded after a window, for the resampler and for `_STEADY_OVER`.
_SEEK_EARLY = 2  # Seconds. Containers keep sound somewhat ahead of or behind its picture.
_TOLERANCE = 0.005  # Seconds by which timestamps may stray from the count of samples before they are believed.
_STEADY_OVER = 9  # Blocks. A stray timestamp is outvoted by its neighbours.


@dataclass(frozen=True)
class Block:
    """The samples of one decoded frame."""

    start: float
    """In seconds, as its timestamp has it."""
    rate: int
    speakers: tuple[str, ...]
    samples: Samples

    @property
    def length(self) -> int:
        return int(self.samples.shape[1])

    @property
    def end(self) -> float:
        return self.start + self.length / self.rate


class Audio:
    """The sound track of a file. Time 0 is the first shown frame, or the first sample if there is no picture."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._first: Block | None = None
        self._origins: Sequence[float] = ()
        self.picture_seconds: Fraction | None = None
        with open_container(file, _EXPECTED) as container:
            _main_track(container, file.label)  # a file with none is not read any further
            if moving_pictures(container):
                layout = find_layout(file, container, best_video(container, file.label))
                self.picture_seconds = (layout.with_repeats or layout.timeline).duration
                self._origins = [float(origin) for origin in layout.origins]
        if not self._origins:
            self._origins = [0.0]
            self._origins, self._first = [self.first.start], None

    @property
    def first(self) -> Block:
        """The track's first block, which gives its rate and channels."""
        if self._first is None:
            with closing(self.blocks()) as blocks:
                next(blocks, None)
        if self._first is None:
            raise no_track(self._file.label)
        return self._first

    def read(self, wanted: range, rate: int, channels: int) -> Samples:
        """The `wanted` samples at `rate`, [channels, samples]. Where the track has none, there is silence."""
        start, end = wanted.start / rate, wanted.stop / rate
        blocks = []
        with closing(self.blocks(start, end)) as decoded:
            for block in decoded:
                if block.end > start - _LEAD_IN:
                    blocks.append(block)
                if block.start > end + _LEAD_OUT:
                    break
        first, sound = self.first, np.zeros((channels, len(wanted)), np.float32)
        # A broadcast may change its rate or its channels on the way.
        for (own_rate, speakers), alike in groupby(blocks, lambda block: (block.rate, block.speakers)):
            span = range(round((start - _LEAD_OUT) * own_rate), round((end + _LEAD_OUT) * own_rate))
            joined = _joined(list(alike), span, first)
            sound += resample(mix(joined, speakers, channels), span.start, own_rate, rate, wanted)
        return sound

    def blocks(self, start: float = 0, end: float = MAX_HOURS * 3600) -> Generator[Block, None, None]:
        """The decoded blocks from a little before `start`. Damage is raised if it lies between `start` and `end`."""
        early = self._origins[0] + start - _LEAD_IN
        if start > 2 * _SEEK_EARLY and len(self._origins) == 1:
            with self._open() as (container, stream):
                if packets := _seek(container, stream, early):
                    yield from self._decode(_from(packets, early), start, end)
                    return
        with self._open() as (container, stream):
            for block in self._decode(container.demux(stream), start, end):
                self._first = self._first or block
                yield block

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, AudioStream]]:
        with open_container(self._file, _EXPECTED) as container:
            stream = _main_track(container, self._file.label)
            keep_only(container, stream)
            stream.codec_context.thread_count = 1
            yield container, stream

    def _decode(self, packets: Packets, start: float, end: float) -> Iterator[Block]:
        """The blocks of some packets. The first and last packets may fail, as a cut tears them."""
        budget, origins, recording = Budget(self._file.label), self._origins, 0
        last: Block | None = None
        torn: av.FFmpegError | None = None
        for packet in packets:
            budget.check()
            if not packet.size and packet.pts is not None:  # it would tell the decoder that the track had ended
                continue
            try:
                frames = packet.decode()
            except av.error.MemoryError:
                raise
            except av.FFmpegError as error:
                torn = error
                continue
            for frame in (frame for frame in frames if frame.samples):
                seconds = last.end if last else 0.0
                if frame.time is not None:
                    # Joined recordings restart their clock.
                    if last and recording + 1 < len(origins) and frame.time - origins[recording] < last.start:
                        recording += 1
                    seconds = frame.time - origins[recording]
                if torn and last and seconds > start and last.end < end and packet.size:
                    raise damaged(self._file.label, f"its sound has errors at {last.end:.2f} s") from torn
                speakers = tuple(channel.name for channel in frame.layout.channels)
                last, torn = Block(seconds, frame.sample_rate, speakers, _samples(frame)), None
                yield last
                budget.renew()
        if torn and not last:
            raise damaged(self._file.label, "its sound does not decode") from torn


def no_track(name: str) -> UnusableError:
    return UnusableError(NO_TRACK, f"{name} has no sound track; give a file that has one.")


def _main_track(container: InputContainer, name: str) -> AudioStream:
    """The track that a player would play: the first that is marked as the default, of those that can be decoded."""
    tracks = container.streams.audio
    if not tracks:
        raise no_track(name)
    known = [track for track in tracks if track.codec_context is not None]
    if not known:
        raise UnusableError("unknown codec", f"{name} has sound that FFmpeg cannot decode; re-encode it as AAC.")
    return next((track for track in known if track.disposition & Disposition.default), known[0])


def _seek(container: InputContainer, stream: AudioStream, seconds: float) -> "Packets | None":
    """The packets from no later than `seconds` on the container's clock, or None if seeking does not get there."""
    # Matroska indexes only the picture.
    by = (*moving_pictures(container), stream)[0] if container.format.name.startswith("matroska") else stream
    assert by.time_base is not None
    try:
        container.seek(int((seconds - _SEEK_EARLY) / by.time_base), stream=by)
    except av.FFmpegError:
        return None
    packets = container.demux(stream)
    first = next(packets, None)
    if first is None or first.pts is None or first.pts * first.time_base > seconds:
        return None
    return chain([first], packets)


def _from(packets: Packets, seconds: float) -> Packets:
    """The packets from the last that begins before `seconds` on the container's clock."""
    before: list[av.Packet[AudioStream]] = []
    for packet in packets:
        if packet.pts is None or packet.pts * packet.time_base >= seconds:
            return chain(before, [packet], packets)
        before = [packet]
    return iter(before)


def _samples(frame: av.AudioFrame) -> Samples:
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    scale = np.float32(2 ** (8 * values.itemsize - 1))
    return values.astype(np.float32) / scale - np.float32(values.dtype.kind == "u")


def _joined(blocks: list[Block], span: range, first: Block) -> Samples:
    """The samples in `span`, from blocks of one rate and layout. `first` is the first block of their track.

    Blocks follow one another without a break, as timestamps are rounded or jitter. Where these stray for good, the
    track has a gap or an overlap, and the next block goes where it is stamped.
    """
    rate, lengths = blocks[0].rate, [block.length for block in blocks]
    counted = np.cumsum([0, *lengths[:-1]])
    strays = np.array([round(block.start * rate) for block in blocks]) - counted
    strays = np.median(sliding_window_view(np.pad(strays, _STEADY_OVER // 2, "edge"), _STEADY_OVER), axis=1)
    shift = int(strays[0])
    # Matroska rounds to milliseconds, which would put a window a little off the same part of the whole track. Blocks
    # end a whole number of their lengths after the first one does.
    if (grid := gcd(*lengths[1:-1])) and rate == first.rate:
        error = (shift + lengths[0] - round(first.end * rate) + grid // 2) % grid - grid // 2
        shift -= error if abs(error) <= rate / 1000 + 1 else 0

    joined = np.zeros((len(blocks[0].speakers), len(span)), np.float32)
    for block, count, stray in zip(blocks, counted.tolist(), strays.tolist(), strict=True):
        if abs(stray - shift) > _TOLERANCE * rate:
            shift = int(stray)
        at = count + shift - span.start
        begin, end = max(at, 0), min(at + block.length, len(span))
        if begin < end:
            joined[:, begin:end] = block.samples[:, begin - at : end - at]
    return joined
