"""Reading the file or byte range behind a stream."""

from dataclasses import replace
from pathlib import Path

from kinoloom.data.clip import Stream
from kinoloom.errors import InputError, OutageError, UnusableError
from kinoloom.files import digest_file, stamp
from kinoloom.media import probe


def open_stream(stream: Stream) -> Path | bytes:
    """What the decoder reads. A file that has changed since the scan is refused, as its cache key would be wrong."""
    try:
        changed = stamp(stream.location) != stream.stamp and digest_file(stream.location) != stream.digest
    except OSError as error:
        raise OutageError(f"{stream.location} cannot be read ({error.strerror}); put it back and run again.") from error
    if changed:
        raise UnusableError("changed", f"{stream.location} has changed since the scan; put the earlier file back.")
    return Path(stream.location)


def inspect(stream: Stream) -> Stream:
    """The stream with its stamp, digest and timing. Raises `UnusableError`."""
    try:
        before = stamp(stream.location)
        info = probe(stream.location)
        digest = digest_file(stream.location)
    except FileNotFoundError as error:
        raise UnusableError("missing", f"{stream.location} does not exist; correct its path.") from error
    except OSError as error:
        raise UnusableError("unreadable", f"{stream.location} cannot be read ({error.strerror}); check it.") from error
    timing = {name: getattr(info, name) for name in ("width", "height", "frames", "fps", "duration")}
    return replace(stream, stamp=before, digest=digest, **timing)


def loose_stream(path: str | Path, role: str) -> Stream:
    """A file that the user names outside any source, such as the first frame of a sample."""
    try:
        return inspect(Stream(str(path), role))
    except UnusableError as error:
        raise InputError(str(error)) from error
