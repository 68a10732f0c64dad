"""Measuring a file or a shard's member, in an isolated worker that is ended if it takes too long."""

import signal
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from kinoloom.core.errors import KinoloomError, UnusableError
from kinoloom.core.settings import is_url
from kinoloom.data.index.clip import Stream
from kinoloom.data.index.scanner.isolation import Lost, time_limit
from kinoloom.data.index.streams import inspect, measure, open_stream
from kinoloom.io.media import verify
from kinoloom.io.storage import redact

Finding = dict[str, Any]
"""The fields that a scan adds to a stream, as JSON. A rejection has `fault`, `kind` and `passing` (try again)."""

_SETTLED_NS = 50_000_000
"""File times move in ticks, so a file written this recently could change again and keep its stamp."""
_SLOWEST_BYTES_PER_SECOND = 1e6
_SLOWEST_DECODE = 100
"""Seconds to decode a second of video."""

_FRACTIONS = [field.name for field in fields(Stream) if field.type is Fraction]
_AGAIN = "try it again with `kinoloom scan --deep`."


def look(location: str, *, deep: bool, seconds: float, earlier: Finding | None = None) -> Finding:
    """A file's stamp, digest, size and timing, or its rejection. An `earlier` finding of it saves hashing it."""
    listed, allowed = Stream(location), seconds
    with suppress(OSError):  # inspecting it says what is wrong
        stat = Path(location).stat()
        changed = stat.st_mtime_ns if sys.platform == "win32" else stat.st_ctime_ns  # there ctime is its creation
        if (unsettled := _SETTLED_NS - abs(time.time_ns() - changed)) > 0:
            time.sleep(unsettled / 1e9)
        sizes = [each.stat().st_size for each in Path(location).iterdir()] if Path(location).is_dir() else []
        allowed += sum(sizes, stat.st_size) / _SLOWEST_BYTES_PER_SECOND
    try:
        # A slow network is no fault of the file's.
        with nullcontext() if is_url(location) else time_limit(allowed):
            if earlier and (is_url(location) or Path(location).is_file()):  # a folder's digest has its frames' order
                found = measure(filled(listed, earlier), location, redact(location))
            else:
                found = inspect(listed)
        if deep:
            _verify(found, open_stream(found), location, allowed)
    except Exception as error:
        return _failure(location, error)
    return as_finding(found)


def look_at_member(data: bytes, name: str, *, deep: bool, seconds: float) -> Finding:
    """The size and timing of a shard's member, or its rejection."""
    allowed = seconds + len(data) / _SLOWEST_BYTES_PER_SECOND
    try:
        with time_limit(allowed):
            found = measure(Stream(""), data, name)
        if deep:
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
    return added | {name: added[name].as_integer_ratio() for name in _FRACTIONS if name in added}


def filled(stream: Stream, finding: Finding) -> Stream:
    """The stream with a finding's fields."""
    if "fault" in finding:
        return replace(stream, fault=finding["fault"])
    exact: Finding = {name: Fraction(*finding[name]) for name in _FRACTIONS if name in finding}
    return replace(stream, **finding | exact)


def _verify(found: Stream, source: Path | bytes, name: str, allowed: float) -> None:
    with time_limit(allowed + _SLOWEST_DECODE * float(found.duration)):
        verify(source, name=name)


def _failure(name: str, error: Exception) -> Finding:
    """The rejection of a file that made its decoder raise. An outage or a denial is raised again, to stop the scan."""
    if isinstance(error, UnusableError):
        of_storage = isinstance(error.__cause__, OSError) and bool(error.__cause__.strerror)
        return _rejection(error.kind, error.message, passing=of_storage and error.kind != "missing")
    if isinstance(error, KinoloomError):
        raise error
    reason = f"{name} made its decoder fail ({error!r}); re-encode it, or {_AGAIN}"
    return _rejection("crashed", reason, passing=isinstance(error, MemoryError | OSError))


def _rejection(kind: str, reason: str, *, passing: bool = False) -> Finding:
    return {"kind": kind, "fault": reason, "passing": passing}
