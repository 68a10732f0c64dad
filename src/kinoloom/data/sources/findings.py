"""Looking into a file, and remembering what was found there for as long as the file stays the same."""

import json
import signal
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from kinoloom import storage
from kinoloom.data.clip import Stream
from kinoloom.data.index import FORMAT
from kinoloom.data.sources.isolation import Lost, time_limit
from kinoloom.data.sources.text import legible
from kinoloom.data.streams import inspect, open_stream
from kinoloom.errors import KinoloomError, UnusableError
from kinoloom.files import atomic, stamp
from kinoloom.media import PIXELS_VERSION, verify
from kinoloom.settings import is_url

Finding = dict[str, Any]
"""The fields that a scan adds to a stream, as JSON. A rejection has `fault` and `kind`, and perhaps `passing`."""

_SETTLED_NS = 50_000_000
"""File times move in ticks, so a file written this recently could change again and keep its stamp."""
_REQUESTS_AT_ONCE = 16
_SLOWEST_BYTES_PER_SECOND = 1e6
_SLOWEST_DECODE = 100
"""Seconds to decode a second of video."""

_VERSION = [FORMAT, PIXELS_VERSION, *(field.name for field in fields(Stream))]
_FRACTIONS = [field.name for field in fields(Stream) if field.type is Fraction]
_AGAIN = "re-encode it, or try it again with `kinoloom scan --deep`."


def look(location: str, *, deep: bool, seconds: float) -> Finding:
    """What a file holds. Call it in an isolated worker, which it ends if the file takes too long."""
    listed, allowed = Stream(location), seconds
    with suppress(OSError):  # inspecting it says what is wrong
        stat = Path(location).stat()
        if (unsettled := _SETTLED_NS - abs(time.time_ns() - stat.st_ctime_ns)) > 0:
            time.sleep(unsettled / 1e9)
        sizes = [each.stat().st_size for each in Path(location).iterdir()] if Path(location).is_dir() else []
        allowed += sum(sizes, stat.st_size) / _SLOWEST_BYTES_PER_SECOND
    try:
        # A slow network is no fault of the file's.
        with nullcontext() if is_url(location) else time_limit(allowed):
            found = inspect(listed)
        if deep:
            source = open_stream(found)
            with time_limit(allowed + _SLOWEST_DECODE * float(found.duration)):
                verify(source)
    except UnusableError as error:
        of_storage = isinstance(error.__cause__, OSError) and bool(error.__cause__.strerror)
        return _rejection(error.kind, error.message, passing=of_storage and error.kind != "missing")
    except KinoloomError:
        raise
    except Exception as error:  # no one file may stop a scan, whatever it makes a decoder do
        reason = f"{location} made its decoder fail ({error!r}); {_AGAIN}"
        return _rejection("crashed", reason, passing=isinstance(error, MemoryError | OSError))
    added = {name: value for name, value in vars(found).items() if value != getattr(listed, name)}
    return added | {name: added[name].as_integer_ratio() for name in _FRACTIONS if name in added}


def after_loss(location: str, lost: Lost, seconds: float) -> Finding:
    if lost.timed_out:
        return _rejection("too slow", f"{location} was not read within its limit of over {seconds:g} s; {_AGAIN}")
    if -lost.exit_code == getattr(signal, "SIGKILL", None):
        reason = f"{location} was being read when its worker was killed, most often for want of memory; scan again."
        return _rejection("crashed", reason, passing=True)
    return _rejection("crashed", f"{location} crashed its decoder (exit code {lost.exit_code}); {_AGAIN}")


def filled(stream: Stream, finding: Finding) -> Stream:
    if "fault" in finding:
        return replace(stream, fault=finding["fault"])
    exact: Finding = {name: Fraction(*finding[name]) for name in _FRACTIONS if name in finding}
    return replace(stream, **finding | exact)


def _rejection(kind: str, reason: str, *, passing: bool = False) -> Finding:
    return {"kind": kind, "fault": legible(reason), "passing": passing}


class Memory:
    """The findings behind an index, kept beside it. If they are lost or damaged, the files are read again."""

    def __init__(self, index: Path, locations: Iterable[str]) -> None:
        self._index, self._path, self._locations = index, index.with_suffix(".json"), locations

    def unknown(self, *, deep: bool) -> list[str]:
        """The files to look into."""
        stamps, known = self._stamps, self._saved["files"]  # stamps come first, so that a later change is seen
        return [
            location
            for location, now in stamps.items()
            if deep or location not in known or known[location][0] != now or known[location][1].get("passing")
        ]

    def findings(self, new: dict[str, Finding]) -> dict[str, Finding]:
        return {location: new.get(location) or self._saved["files"][location][1] for location in self._stamps}

    def still_holds(self, listing: str, new: dict[str, Finding]) -> bool:
        """Whether the index on disk is the one that this listing would give."""
        known = self._saved["files"]
        return self._saved.get("index") == [listing, _stamp(str(self._index))] and all(
            known.get(location) == json.loads(json.dumps([self._stamps[location], new[location]])) for location in new
        )

    def save(self, listing: str, findings: dict[str, Finding]) -> None:
        files = {location: (self._stamps[location], finding) for location, finding in findings.items()}
        with atomic(self._path, durable=False) as partial:
            partial.write_text(
                json.dumps({"version": _VERSION, "index": [listing, stamp(self._index)], "files": files})
            )

    @cached_property
    def _stamps(self) -> dict[str, str]:
        stamps = {location: "" if is_url(location) else _stamp(location) for location in self._locations}
        urls = list(filter(is_url, stamps))
        threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            return stamps | dict(zip(urls, threads.map(_stamp, urls), strict=True))
        finally:
            threads.shutdown(cancel_futures=True)

    @cached_property
    def _saved(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (saved := json.loads(self._path.read_bytes()))["version"] == _VERSION:
                return saved
        return {"files": {}}


def _stamp(location: str) -> str:
    try:
        return storage.version(location).stamp if is_url(location) else stamp(location)
    except storage.MissingError:
        return "missing"
    except OSError as error:
        return f"error {error.errno}"
