"""Opening a video with FFmpeg in such a way that it reads this one file and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from kinoloom.errors import UnusableError
from kinoloom.media import limits
from kinoloom.media.source import File

Packet: TypeAlias = "av.Packet[VideoStream]"

# Self-contained formats only: no playlists, manifests or scripts. Audio is here so that it is refused by its name.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,nut,ivf,obu,h264,hevc,m4v,yuv4mpegpipe,"
    "mp3,wav,flac,aac,aiff"
)


@contextmanager
def open_stream(file: File) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file's best video stream, positioned at its start."""
    file.seek(0)
    try:
        container = av.open(
            file,
            "r",
            container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "none"},
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        raise UnusableError(
            "unreadable", f"{file.label} is not a video or image in a format that can be read; convert or remove it."
        ) from error
    with container:
        stream = _best_stream(container, file.label)
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        yield container, stream


def _best_stream(container: InputContainer, name: str) -> VideoStream:
    moving = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not moving:
        raise UnusableError("no video stream", f"{name} has no video stream, only sound or data; remove it.")
    best = container.streams.best("video")
    stream = best if best in moving else moving[0]
    if stream.codec_context is None:
        raise UnusableError("unknown codec", f"{name} uses a codec that FFmpeg cannot decode; re-encode it as H.264.")
    limits.check_pixels(name, stream.width, stream.height)
    stream.codec_context.options = {"max_pixels": str(limits.MAX_PIXELS)}
    stream.codec_context.thread_count = 1
    return stream


def packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    """The stream's packets from here on, less the empty ones, which would tell a decoder that it had ended."""
    return (packet for packet in container.demux(stream) if packet.size)


def damaged(name: str, evidence: str) -> UnusableError:
    return UnusableError("damaged", f"{name} is damaged ({evidence}); copy it again, or cut that part out.")
