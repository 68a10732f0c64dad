"""Measuring a file or a shard's member, in an isolated worker that is ended if it takes too long."""

import signal
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from kinoloom.core.errors import KinoloomError, UnusableError
from kinoloom.core.settings import is_url
from kinoloom.core.sound import Track
from kinoloom.data.index.clip import AUDIO, Stream
from kinoloom.data.index.scanner.isolation import Lost, time_limit
from kinoloom.data.index.streams import inspect, measure, open_stream, stream_label
from kinoloom.io.media import NO_PICTURE, listen, verify
from kinoloom.io.media.audio import no_track
from kinoloom.io.storage import redact

Finding = dict[str, Any]
"""The fields that a scan adds to a stream, as JSON. A rejection has `fault`, `kind` and `passing` (try again).

A sound file has both: it is rejected as a picture. Beside a `track`, `passing` says to listen again.
"""

SETTLED_NS = 50_000_000
"""File times move in ticks, so a file written this recently could change again and keep its stamp."""
_SLOWEST_BYTES_PER_SECOND = 1e6
_SLOWEST_DECODE = 100
"""Seconds to decode a second of video."""

_FRACTIONS = [field.name for field in fields(Stream) if field.type is Fraction]
_AGAIN = "try it again with `kinoloom scan --deep`."


def look(location: str, *, deep: bool, seconds: float, earlier: Finding | None = None) -> Finding:
    """A file's stamp, digest, size and timing, or its rejection. An `earlier` finding of it saves hashing it."""
    listed, allowed = Stream(location), _allowed(location, seconds)
    with suppress(OSError):  # inspecting it says what is wrong
        stat = Path(location).stat()
        changed = stat.st_mtime_ns if sys.platform == "win32" else stat.st_ctime_ns  # there ctime is its creation
        if (unsettled := SETTLED_NS - abs(time.time_ns() - changed)) > 0:
            time.sleep(unsettled / 1e9)
    try:
        with _limited(location, allowed):
            if earlier and (is_url(location) or Path(location).is_file()):  # a folder's digest has its frames' order
                found = measure(filled(listed, earlier), location, redact(location))
            else:
                found = inspect(listed)
        if deep and not found.fault:
            _verify(found, open_stream(found), location, allowed)
    except Exception as error:
        return _failure(location, error)
    return as_finding(found)


def hear(location: str, *, seconds: float) -> Finding:
    """The `track` of a file that has been measured, or a rejection if its sound made the decoder fail."""
    try:
        with _limited(location, _allowed(location, seconds)):
            return {"track": vars(listen(location, name=redact(location)))}
    except Exception as error:
        return _failure(location, error)


def with_sound(finding: Finding, heard: Finding) -> Finding:
    """A finding with the track that was `heard`. If listening failed, that is the track's fault, not the picture's."""
    track = heard.get("track") or vars(Track(fault=heard["fault"]))
    return finding | {"track": track, "passing": heard.get("passing", False)}


def as_indexed(finding: Finding, *, sound: bool) -> Finding:
    """A finding as an index with or without sound has it. An image is known to have no track, without listening."""
    if not sound:
        return {name: value for name, value in finding.items() if name != "track"}
    return finding | {"track": {}} if finding.get("frames") == 1 else finding


def is_unheard(finding: Finding) -> bool:
    """Whether a finding is of a video or a sound file that no scan has listened to, or only with a passing fault."""
    if "track" in finding:
        return finding.get("passing", False)
    return finding.get("frames") != 1 and finding.get("kind", NO_PICTURE) == NO_PICTURE


def look_at_member(data: bytes, name: str, listens: bool = False, *, deep: bool, seconds: float) -> Finding:
    """The size and timing of a shard's member, or its rejection."""
    allowed = seconds + len(data) / _SLOWEST_BYTES_PER_SECOND
    try:
        with time_limit(allowed):
            found = measure(Stream(""), data, name)
            if listens:
                found = replace(found, track=Track() if found.still else listen(data, name=name))
        if deep and not found.fault:
            _verify(found, data, name, allowed)
    except Exception as error:
        return _failure(name, error)
    return as_finding(found)


def settled(name: str, result: Finding | Lost, seconds: float) -> Finding:
    """A worker's finding, or a rejection if the file made the worker crash or time out."""
    if not isinstance(result, Lost):
        return result
    if result.timed_out:
        return _rejection(
            "too slow", f"{name} was not read within its limit of over {seconds:g} s; re-encode it, or {_AGAIN}"
        )
    if -result.exit_code == getattr(signal, "SIGKILL", None):
        reason = f"{name} was being read when its worker was killed, most often for want of memory; {_AGAIN}"
        return _rejection("crashed", reason, passing=True)
    return _rejection(
        "crashed", f"{name} crashed its decoder (exit code {result.exit_code}); re-encode it, or {_AGAIN}"
    )


def as_finding(found: Stream) -> Finding:
    """The fields that a scan has added to a stream."""
    listed = Stream(found.location)
    added = {name: value for name, value in vars(found).items() if value != getattr(listed, name)}
    if found.fault:
        added["kind"] = NO_PICTURE
    if found.track:
        added["track"] = vars(found.track)
    return added | {name: added[name].as_integer_ratio() for name in _FRACTIONS if name in added}


def filled(stream: Stream, finding: Finding) -> Stream:
    """The stream with a finding's fields. One that is there for its sound needs no picture, but must have a track."""
    if "fault" in finding and (stream.role != AUDIO or finding.get("kind") != NO_PICTURE):
        return replace(stream, fault=finding["fault"])
    finding = {name: value for name, value in finding.items() if name not in ("kind", "fault", "passing")}
    exact: Finding = {name: Fraction(*finding[name]) for name in _FRACTIONS if name in finding}
    if "track" in finding:
        track = exact["track"] = Track(**finding["track"])
        if stream.role == AUDIO and not track.channels:
            return replace(stream, fault=track.fault or no_track(stream_label(stream)).message)
    return replace(stream, **finding | exact)


def _allowed(location: str, seconds: float) -> float:
    """The seconds that reading a file or a folder of frames may take: more for a large one."""
    with suppress(OSError):  # inspecting it says what is wrong
        path = Path(location)
        sizes = [each.stat().st_size for each in path.iterdir()] if path.is_dir() else []
        seconds += sum(sizes, path.stat().st_size) / _SLOWEST_BYTES_PER_SECOND
    return seconds


def _limited(location: str, seconds: float) -> AbstractContextManager[None]:
    return nullcontext() if is_url(location) else time_limit(seconds)  # a slow network is no fault of the file's


def _verify(found: Stream, source: Path | bytes, name: str, allowed: float) -> None:
    with time_limit(allowed + _SLOWEST_DECODE * float(found.duration)):
        verify(source, name=name)


def _failure(name: str, error: Exception) -> Finding:
    """The rejection of a file that made its decoder raise. An outage or a denial is raised again, to stop the scan."""
    if isinstance(error, UnusableError):
        return _rejection(error.kind, error.message, passing=error.passing)
    if isinstance(error, KinoloomError):
        raise error
    reason = f"{name} made its decoder fail ({error!r}); re-encode it, or {_AGAIN}"
    return _rejection("crashed", reason, passing=isinstance(error, MemoryError | OSError))


def _rejection(kind: str, reason: str, *, passing: bool = False) -> Finding:
    return {"kind": kind, "fault": reason, "passing": passing}
