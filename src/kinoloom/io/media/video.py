"""Decoding chosen frames of a video, and as few others as possible."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from functools import cached_property
from itertools import chain, dropwhile, repeat

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from kinoloom.core.geometry import Size
from kinoloom.io.media import amendments
from kinoloom.io.media.aperture import find_aperture
from kinoloom.io.media.container import Packet, damaged, decoder_of, open_stream, packets
from kinoloom.io.media.convert import Picture
from kinoloom.io.media.layout import find_layout
from kinoloom.io.media.limits import Budget
from kinoloom.io.media.source import File
from kinoloom.io.media.tonemap import ColourTags
from kinoloom.io.media.truncation import check_complete

VIDEO_SUFFIXES = frozenset(
    suffix
    for container in (
        ".mp4 .m4v .mov .qt .f4v .3gp .3gpp .3g2 .mj2 .ismv .insv",
        ".mkv .mk3d .webm",
        ".avi .divx .xvid",
        ".ts .mts .m2ts .m2t .tod .trp",
        ".mpg .mpeg .mpe .m2p .vob .vro .mod",
        ".ogv .ogm .ogx .ogg",
        ".wmv .asf",
        ".flv .mxf .dv .dif .nut .ivf .y4m",
        ".h264 .264 .avc .hevc .h265 .265 .obu .m1v .m2v .mpv",  # bare streams
    )
    for suffix in container.split()
)

_SEEK_GAIN = 8  # Frames that a seek must pass over to be worth restarting the decoder.


@contextmanager
def open_video(file: File, threads: int) -> Iterator["Video"]:
    check_complete(file)
    with open_stream(file, threads) as (container, stream):
        yield Video(file, container, stream)


class Video:
    """A file that FFmpeg reads."""

    def __init__(self, file: File, container: InputContainer, stream: VideoStream) -> None:
        self._file = file
        self._container = container
        self._stream = stream
        self._layout = find_layout(file, container, stream)
        self._aperture = find_aperture(file, container, stream)
        self._coded = self._layout.timeline
        self.timeline = self._layout.with_repeats or self._coded

    def displayed_size(self) -> Size:
        """The size of the first decoded frame. A header may miss the rotation, or describe a stream that fails."""
        return self._first.size

    def amendments(self) -> Iterator[str]:
        if colour := ColourTags.of(self._first.frame).amendment:
            yield colour
        if self._first.aperture:
            yield amendments.CROP
        if self._layout.with_repeats:
            yield amendments.REPEATS
        if self._layout.misordered:
            yield amendments.ORDER

    @cached_property
    def _first(self) -> Picture:
        with closing(self.pictures([0])) as pictures:
            return next(pictures)

    def pictures(self, numbers: Sequence[int]) -> Generator[Picture, None, None]:
        """The frames with these numbers, which are in rising order and distinct."""
        if self._layout.with_repeats:
            numbers = [bisect_right(self._coded.ticks, self.timeline.ticks[number]) - 1 for number in numbers]
        uses = Counter(numbers)
        with closing(self._decoded(list(uses))) as pictures:
            for count, picture in zip(uses.values(), pictures, strict=True):
                yield from repeat(picture, count)

    def _decoded(self, numbers: Sequence[int]) -> Generator[Picture, None, None]:
        """The frames with these numbers among the coded ones."""
        done = 0
        if self._layout.stamped and self._layout.key_ticks:
            for picture in self._by_seeking(numbers):
                done += 1
                yield picture
        # Seeking stops at the first frame that is missing or corrupt. Decoding from the start then shows whether the
        # file is damaged or only unusual.
        if done < len(numbers):
            yield from self._from_start(numbers[done:])

    def verify(self) -> None:
        for _ in self._from_start(range(len(self._coded)), strict=True):
            pass

    def _by_seeking(self, numbers: Sequence[int]) -> Iterator[Picture]:
        budget = Budget(self._file.label)
        with suppress(av.FFmpegError):
            for key_tick, ticks in self._runs(numbers):
                self._seek_before(key_tick)
                run = _from_key_frame(packets(self._container, self._stream), ticks[0])
                wanted = deque(ticks)
                for frame in _decode_run(self._stream, run, ticks, budget):
                    if frame.is_corrupt:
                        return
                    if wanted and frame.pts == wanted[0]:
                        wanted.popleft()
                        yield self._picture(frame)
                        budget.renew()
                if wanted:
                    return

    def _seek_before(self, key_tick: int) -> None:
        """Seek to a second before a key frame: some containers seek by decoding time, and some land past it."""
        try:
            self._container.seek(key_tick - round(1 / self._coded.time_base), stream=self._stream)
        except av.FFmpegError:  # AVI and FLV will not go before their first frame.
            self._container.seek(self._layout.key_ticks[0], stream=self._stream)

    def _runs(self, numbers: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Group frames into runs with a seek before each: a run's key frame, and the timestamps wanted from it."""
        ticks, key_ticks = self._coded.ticks, self._layout.key_ticks
        runs: list[tuple[int, list[int]]] = []
        previous = 0
        for number in numbers:
            key_tick = key_ticks[max(bisect_right(key_ticks, ticks[number]) - 1, 0)]
            if not runs or bisect_left(ticks, key_tick) > previous + _SEEK_GAIN:
                runs.append((key_tick, []))
            runs[-1][1].append(ticks[number])
            previous = number
        return runs

    def _from_start(self, numbers: Sequence[int], *, strict: bool = False) -> Iterator[Picture]:
        name, budget, done, number = self._file.label, Budget(self._file.label), 0, -1
        with open_stream(self._file, self._stream.thread_count) as (container, stream):
            # H.264 marks the frames that it had to patch, and in this mode would also fail on any cut at an open GOP.
            if strict and stream.codec_context.name != "h264":
                stream.codec_context.options |= {"err_detect": "crccheck+explode"}
            try:
                for number, frame in self._numbered(_decode_all(container, stream, budget)):
                    if frame.is_corrupt:
                        raise damaged(name, f"frame {number} has errors")
                    if number == numbers[done]:
                        yield self._picture(frame)
                        budget.renew()
                        done += 1
                        if done == len(numbers):
                            return
            except av.FFmpegError as error:
                raise damaged(name, f"decoding fails after {number + 1} frames") from error
        raise damaged(name, f"only {number + 1} of its {len(self._coded)} frames decode")

    def _numbered(self, frames: Iterator[av.VideoFrame]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Number frames without a gap, for as long as they can be trusted.

        One packet with no picture is normal (a hidden reference, or a second field), and the frame before stays on
        show. Two in a row are a loss.
        """
        due, previous = 0, None
        for frame in frames:
            by_tick = self._layout.stamped and frame.pts is not None
            number = bisect_right(self._coded.ticks, frame.pts or 0) - 1 if by_tick else due
            if number > due + 1:
                return
            if number == due + 1:
                yield due, previous or frame
            if number >= due:
                yield number, frame
                due, previous = number + 1, frame
        if previous:
            yield due, previous

    def _picture(self, frame: av.VideoFrame) -> Picture:
        stream = self._stream
        aperture = self._aperture if self._aperture and self._aperture.crops(frame.width, frame.height) else None
        # H.264's decoder attaches mastering data to key frames only, which would make those flash.
        return Picture(frame, stream.sample_aspect_ratio or Fraction(1), stream.codec_context.name != "h264", aperture)


def _decode_all(container: InputContainer, stream: VideoStream, budget: Budget) -> Iterator[av.VideoFrame]:
    decoder = decoder_of(stream)
    for packet in dropwhile(lambda packet: not packet.is_keyframe, packets(container, stream)):
        budget.check()
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _decode_run(
    stream: VideoStream, run: Iterator[Packet], ticks: list[int], budget: Budget
) -> Iterator[av.VideoFrame]:
    """Decode the frames at `ticks` and those that they may refer to."""
    decoder, pending, may_skip = decoder_of(stream), set(ticks), _may_skip(stream)
    for packet in run:
        budget.check()
        if may_skip:
            decoder.skip_frame = "DEFAULT" if packet.pts in pending else "NONREF"
        yield from decoder.decode(packet)
        if not packet.is_discard:
            pending.discard(packet.pts)
        if not pending:
            break
    # Draining brings out the frames held back for reordering without decoding any more.
    yield from decoder.decode(None)


def _from_key_frame(rest: Iterator[Packet], tick: int) -> Iterator[Packet]:
    """The packets from the last key frame shown no later than `tick`, or none if it has been passed."""
    lead_in: list[Packet] = []
    for packet in rest:
        if packet.pts is None:
            break
        if packet.is_keyframe and packet.pts <= tick:
            lead_in = [packet]
        elif lead_in:
            lead_in.append(packet)
        if packet.pts >= tick and not packet.is_discard:
            return chain(lead_in, rest) if lead_in else iter(())
    return iter(())


def _may_skip(stream: VideoStream) -> bool:
    """Whether the decoder can be told, packet by packet, to drop a frame that nothing refers to."""
    decoder = stream.codec_context
    if decoder.field_order > 1:  # The two fields of an interlaced frame may come in separate packets.
        return False
    if decoder.name == "hevc":
        # HEVC's mark only rules out references from the same temporal layer, so there must be just one.
        config = decoder.extradata or b""
        return len(config) > 21 and config[0] == 1 and config[21] >> 3 & 7 == 1
    return decoder.name in ("h264", "mpeg2video")
