"""Opening a video with FFmpeg in such a way that it reads this one file and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias, cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from kinoloom.core.errors import UnusableError
from kinoloom.io.media import limits
from kinoloom.io.media.source import File

Packet: TypeAlias = "av.Packet[VideoStream]"

NO_PICTURE = "no video stream"

# Self-contained formats only: no playlists, manifests or scripts.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,nut,ivf,obu,h264,hevc,m4v,yuv4mpegpipe,"
    "mp3,wav,flac,aac,aiff"
)
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class _Cursor:
    """One container's place in a file. It has no name, so FFmpeg must tell the format from the content."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def read(self, count: int) -> bytes:
        data = self._file.read_at(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


def open_container(file: File, expected: str) -> InputContainer:
    """The file, opened. `expected` is what a message says that it is not, such as "a video or image"."""
    try:
        return av.open(
            _Cursor(file),
            "r",
            container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "none"},
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        raise UnusableError(
            "unreadable", f"{file.label} is not {expected} in a format that can be read; convert or remove it."
        ) from error


@contextmanager
def decoding_errors(name: str) -> Iterator[None]:
    """Report FFmpeg's errors as faults of the file."""
    try:
        yield
    except av.error.MemoryError:
        raise  # No fault of the file's.
    except av.FFmpegError as error:
        raise UnusableError(
            "unreadable", f"{name} cannot be decoded ({error.strerror}); copy it again or re-encode it."
        ) from error


def keep_only(container: InputContainer, stream: Stream) -> None:
    """Have the container pass over the packets of its other streams."""
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all


def moving_pictures(container: InputContainer) -> list[VideoStream]:
    """The video streams, less any cover art."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


@contextmanager
def open_stream(file: File, threads: int = 1) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file's best video stream, positioned at its start."""
    with open_container(file, "a video or image") as container:
        stream = best_video(container, file.label)
        stream.codec_context.options = {"max_pixels": str(limits.MAX_PIXELS)}
        stream.codec_context.thread_count, stream.codec_context.thread_type = threads, "AUTO"
        yield container, stream


def best_video(container: InputContainer, name: str) -> VideoStream:
    """The container's best video stream, which becomes the only one that it reads."""
    moving = moving_pictures(container)
    if not moving:
        raise UnusableError(NO_PICTURE, f"{name} has no video stream, only sound or data; remove it.")
    best = container.streams.best("video")
    stream = best if best in moving else moving[0]
    if stream.codec_context is None:
        raise UnusableError("unknown codec", f"{name} uses a codec that FFmpeg cannot decode; re-encode it as H.264.")
    limits.check_pixels(name, stream.width, stream.height)
    keep_only(container, stream)
    return stream


def decoder_of(stream: VideoStream) -> VideoCodecContext:
    """A decoder to start at a key frame. WebM keeps alpha in a side channel, which FFmpeg's own decoders pass over."""
    own = stream.codec_context
    if own.name not in _WITH_ALPHA or not any(key.lower() == "alpha_mode" for key in stream.metadata):
        return own
    decoder = cast(VideoCodecContext, av.CodecContext.create(_WITH_ALPHA[own.name], "r"))
    decoder.options, decoder.thread_count = {"max_pixels": str(limits.MAX_PIXELS)}, own.thread_count
    decoder.colorspace, decoder.color_range = own.colorspace, own.color_range
    return decoder


def packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    """The stream's packets from here on, less the empty ones, which would tell a decoder that it had ended."""
    return (packet for packet in container.demux(stream) if packet.size)


def damaged(name: str, evidence: str) -> UnusableError:
    return UnusableError("damaged", f"{name} is damaged ({evidence}); copy it again, or cut that part out.")
