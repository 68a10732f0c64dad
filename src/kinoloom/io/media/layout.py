"""Finding a video's frames without decoding them. Headers give wrong counts and rates, so packets are read."""

from array import array
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from kinoloom.core.errors import UnusableError
from kinoloom.io.media import limits
from kinoloom.io.media.container import open_stream, packets
from kinoloom.io.media.source import File
from kinoloom.io.media.timeline import Timeline
from kinoloom.io.media.truncation import truncated

_FALLBACK_FPS = Fraction(25)  # What FFmpeg assumes of a stream that states no rate.
_LONG = 1000  # Frames. Reading every packet of a shorter local video costs next to nothing.
_ORDER_FRAMES = 16  # How many are decoded to see if their timestamps are in order, where that is in doubt.
_REMEMBERED = 64  # Layouts, of about 1 MB for an hour of video.


@dataclass(frozen=True)
class Layout:
    """When a video's frames are shown, and where its key frames are."""

    timeline: Timeline
    key_ticks: list[int]
    """The timestamps of the key frames, which is roughly where decoding can start."""
    stamped: bool
    """Whether a decoded frame is known by its timestamp. If not, frames can only be counted from the start."""
    with_repeats: Timeline | None = None
    """The timeline with the frames that only say to repeat the one before, if there are any. Those are not decoded."""
    origins: tuple[Fraction, ...] = ()
    """The container's time, in seconds, at the timeline's 0. Joined recordings have one each; a bare stream none."""
    misordered: bool = False
    """Whether the container claims display times, but gives those of decoding. It is then not `stamped`."""


_recent: dict[str, Layout] = {}


def find_layout(file: File, container: InputContainer, stream: VideoStream) -> Layout:
    """A video's layout. Those of long videos are cached, as one gives many windows and may be read whole for this."""
    key = file.version
    layout = _recent.get(key) or _read_layout(file, container, stream)
    if key and key not in _recent and len(layout.timeline) > _LONG and not file.outage:
        if len(_recent) >= _REMEMBERED:
            _recent.clear()
        _recent[key] = layout
    return layout


def _read_layout(file: File, container: InputContainer, stream: VideoStream) -> Layout:
    layout = _as_stated(file, container, stream)
    if layout.stamped and _is_misordered(file, stream):
        return replace(layout, stamped=False, misordered=True)
    return layout


def _is_misordered(file: File, stream: VideoStream) -> bool:
    """Whether frames leave the decoder with their timestamps out of order, as in an MP4 remuxed from a bare stream.

    Nothing is decoded if the index or the first packets state that frames are shown later than they are decoded.
    """
    if not stream.has_b_frames or not stream.container.format.name.startswith("mov") or not stream.index_entries:
        return False
    if stream.index_entries[0].timestamp != stream.start_time:
        return False
    with suppress(av.FFmpegError), open_stream(file) as (container, afresh):  # damage is for the read to report
        first = list(islice(packets(container, afresh), _ORDER_FRAMES))
        if all(packet.pts == packet.dts for packet in first):
            ticks = [frame.pts or 0 for packet in (*first, None) for frame in afresh.decode(packet)]
            return ticks != sorted(ticks)
    return False


def _as_stated(file: File, container: InputContainer, stream: VideoStream) -> Layout:
    if not _has_index(container, stream, longer_than=1 if file.remote else _LONG):
        return _from_packets(file, container, stream)
    if layout := _from_index(container, stream):
        return layout
    with open_stream(file) as afresh:
        return _from_packets(file, *afresh)


def _has_index(container: InputContainer, stream: VideoStream, *, longer_than: int) -> bool:
    # Only MP4 lists every frame, and a fragmented one counts too few in its header.
    return container.format.name.startswith("mov") and longer_than < len(stream.index_entries) <= stream.frames


def _from_index(container: InputContainer, stream: VideoStream) -> Layout | None:
    """The layout of an MP4 at a constant rate, which spares a short window the reading of a long file.

    The index has decoding times only. They give the times shown if they are evenly spaced and both ends agree.
    """
    entries = [(entry.timestamp, entry.is_keyframe, entry.is_discard) for entry in stream.index_entries]
    times, keys, hidden = np.array(entries).T
    step = int(times[1] - times[0])
    first = next(packets(container, stream), None)
    if step <= 0 or np.any(np.diff(times) != step) or hidden.any() or first is None or first.pts is None:
        return None
    ticks = range(first.pts, first.pts + step * len(times), step)
    container.seek(ticks[-1], stream=stream)
    last = max(packets(container, stream), key=lambda packet: packet.pts or 0, default=None)
    if not first.is_keyframe or last is None or last.pts != ticks[-1] or not _is_written(bytes(last), stream):
        return None
    timeline, key_ticks = _timeline(ticks, last.duration, stream), [ticks[n] for n in np.flatnonzero(keys)]
    return Layout(timeline, key_ticks, stamped=True, origins=(ticks[0] * timeline.time_base,))


def _from_packets(file: File, container: InputContainer, stream: VideoStream) -> Layout:
    """The layout of any video, from reading all its packets."""
    assert stream.time_base is not None
    budget, time_base = limits.Budget(file.label), stream.time_base
    shown: list[tuple[int | None, int | None]] = []
    key_ticks: list[int] = []
    repeats: list[int] = []
    restarts: list[int] = []
    started, last_dts, last = False, None, None
    for packet in container.demux(stream):
        budget.check()
        if not packet.size:
            if started and packet.pts is not None and stream.codec_context.name == "theora":
                repeats.append(packet.pts)
            continue
        last = packet
        # A broadcast capture may open with frames that refer to ones before the cut.
        started |= packet.is_keyframe
        if packet.is_keyframe and packet.pts is not None:
            key_ticks.append(packet.pts)
        if started and not packet.is_discard:  # Edit lists hide frames that others need.
            shown.append((packet.pts, packet.duration))
            if packet.dts is not None:
                if last_dts is not None and packet.dts < last_dts:
                    restarts.append(len(shown) - 1)
                last_dts = packet.dts
    if last is not None and (last.is_corrupt or not _is_written(bytes(last), stream)):
        raise truncated(file.label, "its last frame is incomplete")
    if not shown:
        raise _no_frames(file.label)

    timed = sorted((pts, duration or 0) for pts, duration in shown if pts is not None)
    if len(timed) < len(shown) or restarts:  # A bare stream has no clock, and joined recordings restart theirs.
        rate = stream.guessed_rate or _FALLBACK_FPS
        firsts = ((number, shown[number][0]) for number in (0, *restarts))
        origins = tuple(pts * time_base - number / rate for number, pts in firsts if pts is not None)
        return Layout(Timeline.steady(len(shown), rate), [], stamped=False, origins=origins)
    ticks = array("q", (pts for pts, _ in timed))
    # AVI stores no display times, and the ones that FFmpeg makes up are wrong where frames are reordered.
    stamped = len(set(ticks)) == len(ticks) and not (container.format.name == "avi" and stream.has_b_frames)
    if key_ticks and ticks[0] < key_ticks[0]:
        # Frames shown ahead of the first key frame may or may not refer to ones that were cut off.
        origin = _first_decoded_tick(file)
        ticks = array("q", (tick for tick in ticks if tick >= origin)) or ticks
    with_repeats = _timeline(array("q", sorted({*ticks, *repeats})), timed[-1][1], stream) if repeats else None
    origin = 0 if container.format.name == "avi" and not stamped else ticks[0]
    return Layout(
        _timeline(ticks, timed[-1][1], stream), sorted(key_ticks), stamped, with_repeats, (origin * time_base,)
    )


def _is_written(data: bytes, stream: VideoStream) -> bool:
    """Whether a packet holds data. Downloaders fill a file with zeros first, and only a raw frame can be all zeros."""
    return any(data) or stream.codec_context.name == "rawvideo"


def _first_decoded_tick(file: File) -> int:
    with open_stream(file) as (container, stream):
        for frame in container.decode(stream):
            return frame.pts or 0
    raise _no_frames(file.label)


def _timeline(ticks: "array[int] | range", last_duration: int | None, stream: VideoStream) -> Timeline:
    assert stream.time_base is not None
    time_base, count = stream.time_base, len(ticks)
    offsets = np.asarray(ticks) - ticks[0]
    held = (last_duration or 0) * time_base
    for rate in map(_unrounded, filter(None, (stream.guessed_rate, stream.average_rate))):
        # Matroska rounds to milliseconds. Believing that would give 24 fps clips an extra frame at 24 fps.
        step = float(1 / rate / time_base)
        if np.abs(offsets - step * np.arange(count)).max() <= min(1, step / 4) and held * rate < 1.5:
            return Timeline(ticks, time_base, count / rate)
    span = int(offsets[-1]) * time_base
    if span == 0:
        return Timeline(ticks, time_base, held or count / _FALLBACK_FPS)
    return Timeline(ticks, time_base, span + (held or Timeline(ticks, time_base, span).interval))


def _unrounded(rate: Fraction) -> Fraction:
    """The exact NTSC rate, if `rate` is nearly one. Matroska and FLV turn 60000/1001 into 19001/317."""
    ntsc = Fraction(round(rate) * 1000, 1001)
    return ntsc if abs(ntsc / rate - 1) < 1e-5 else rate


def _no_frames(name: str) -> UnusableError:
    return UnusableError("no frames", f"{name} has a video stream with no frame that can be shown; remove it.")
