"""Reading the file, object or byte range behind a stream."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kinoloom.core.errors import InputError, OutageError, UnusableError
from kinoloom.core.files import digest, digest_file, stamp
from kinoloom.core.settings import is_url
from kinoloom.data.index.clip import AUDIO, Stream
from kinoloom.io import storage
from kinoloom.io.media import NO_PICTURE, Source, frame_files, listen, probe
from kinoloom.io.media.audio import no_track


def open_stream(stream: Stream) -> Path | bytes:
    """A stream's path or bytes. A file that has changed since the scan is refused, as its cache key is stale."""
    location = stream.location
    if is_url(location):
        return storage.cached(
            location,
            (stream.stamp, stream.offset, stream.length),
            lambda: storage.read_bytes(location, stream.offset, stream.length, stamp=stream.stamp),
        )
    with _on_disk(location):
        if stream.length is None:
            if stamp(location) == stream.stamp or not stream.digest or digest_local(location) == stream.digest:
                return Path(location)
        elif Path(location).stat().st_size >= stream.offset + stream.length:
            data = storage.read_bytes(location, stream.offset, stream.length)
            if stamp(location) == stream.stamp or digest_bytes(data) == stream.digest:
                return data
    raise storage.ChangedError("changed", f"{location} has changed since the scan; put the earlier file back.")


def stream_label(stream: Stream) -> str:
    """The name of a stream in messages."""
    name = storage.redact(stream.location)
    return name if stream.length is None else f"The member at byte {stream.offset:,} of {name}"


def stream_bytes(stream: Stream) -> bytes:
    """The whole of a stream, such as a stored embedding."""
    found = open_stream(stream)
    return found if isinstance(found, bytes) else storage.read_bytes(found)


@contextmanager
def _on_disk(location: str) -> Iterator[None]:
    """Report a missing file as unusable, or as an outage if its folder is gone too, as when a disk is unmounted."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and Path(location).parent.is_dir():
            raise UnusableError("missing", f"{location} has been removed since the scan; put it back.") from error
        raise OutageError(f"{location} cannot be read ({error.strerror}); put it back and run again.") from error


def digest_bytes(data: bytes) -> str:
    """The digest that `digest_file` gives for these bytes, so that a clip keeps its cached latents when packed."""
    return hashlib.sha256(data).hexdigest()[:32]


def digest_local(location: str) -> str:
    """The digest of a file or a folder of frames. It has the frames' order too, where that is not their names' own."""
    frames = [path.name for path in frame_files(Path(location))] if Path(location).is_dir() else []
    return digest_file(location) if frames == sorted(frames) else digest(digest_file(location), frames)


def digest_remote(stream: Stream) -> str:
    """A digest made without reading the content. An ETag may be only a time and a size, so it has the location too."""
    return digest(stream.location, stream.stamp, stream.offset, stream.length)


def measure(stream: Stream, source: Source, name: str) -> Stream:
    """The stream with the timing of its content, which messages call `name`. Raises `UnusableError`.

    A sound file has no frames. It is returned with a `fault` that says so, and is not refused.
    """
    try:
        return replace(stream, **vars(probe(source, name=name)))
    except UnusableError as error:
        if error.kind == NO_PICTURE:
            return replace(stream, fault=error.message)
        raise


def inspect(stream: Stream) -> Stream:
    """A whole file or object with its stamp, digest and timing. Raises `UnusableError`."""
    location, name = stream.location, storage.redact(stream.location)
    try:
        if is_url(location):
            stream = replace(stream, stamp=storage.version(location).stamp)
            return measure(replace(stream, digest=digest_remote(stream)), location, name)
        stream = measure(replace(stream, stamp=stamp(location)), location, name)
        return replace(stream, digest=digest_local(location))
    except (FileNotFoundError, storage.MissingError) as error:
        raise UnusableError("missing", f"{name} does not exist; correct its path.") from error
    except OSError as error:
        raise UnusableError("unreadable", f"{name} cannot be read ({error.strerror}); check it.") from error


def loose_stream(path: str | Path, role: str) -> Stream:
    """A file that the user names outside any source, such as the first frame of a sample."""
    try:
        stream = inspect(Stream(str(path), role))
        if role == AUDIO:
            track = listen(path)
            fault = "" if track.channels else track.fault or no_track(stream_label(stream)).message
            stream = replace(stream, fault=fault, track=track)
    except UnusableError as error:
        raise InputError(str(error)) from error
    if stream.fault:
        raise InputError(stream.fault)
    return stream
