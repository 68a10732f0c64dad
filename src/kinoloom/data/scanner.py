"""From the clips that a source lists to an index, looking only into files that are new or changed."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kinoloom.console import progress
from kinoloom.data.clip import TARGET, Clip, Stream
from kinoloom.data.index import Index
from kinoloom.data.streams import inspect
from kinoloom.errors import UnusableError
from kinoloom.files import digest, stamp
from kinoloom.workers import Item, Result, Team, cores, ordered_map

_SETTLED_NS = 50_000_000
"""File times move in ticks, so a file written this recently could change again and keep its stamp."""


@dataclass(frozen=True)
class Scanner:
    """What the reader of any source format works with."""

    folder: Path
    """Where indexes are kept."""
    team: Team = field(default_factory=Team)
    deep: bool = False
    """Decode every frame, to find damage in the middle of a file."""

    def path(self, *identity: object) -> Path:
        return self.folder / f"{digest(*identity)}.arrow"

    def map(self, label: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`map`, over every core of every rank."""
        share = self.team.share(items)
        size = min(len(share) // (8 * cores()) + 1, 64)
        chunks = [share[start : start + size] for start in range(0, len(share), size)]
        results = []
        with (
            ordered_map(partial(_map, function), chunks, cores() if len(share) > 8 else 0) as done,
            progress(label, len(share)) as advance,
        ):
            for chunk in done:
                results += chunk
                advance(by=len(chunk))
        return self.team.collect(results)

    def index(self, path: Path, listed: Iterable[Clip]) -> Index:
        """Inspect the listed clips' streams and write the index, over the one that served as the memory."""
        clips = list(listed)
        known = self.team.first(lambda: self._still_true(path))
        new = list({each.location: each for clip in clips if not clip.fault for each in clip.streams}.values())
        new = [stream for stream in new if stream.location not in known]
        known |= zip((stream.location for stream in new), self.map("Scanning", _look, new), strict=True)
        self.team.first(lambda: bool(Index.write(path, (_complete(clip, known) for clip in clips))))
        return Index(path)

    def _still_true(self, path: Path) -> dict[str, Stream | UnusableError]:
        try:
            streams = [] if self.deep else [stream for clip in Index(path) for stream in clip.streams]
        except (OSError, ValueError):  # no index yet, or a damaged one
            return {}
        return {stream.location: stream for stream in streams if stream.stamp and stream.stamp == _stamp(stream)}


def _map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(function, items))


def _stamp(stream: Stream) -> str | None:
    try:
        return stamp(stream.location)
    except OSError:
        return None


def _look(stream: Stream) -> Stream | UnusableError:
    try:
        age = time.time_ns() - Path(stream.location).stat().st_ctime_ns
        time.sleep(max(_SETTLED_NS - abs(age), 0) / 1e9)
    except OSError:
        pass  # inspecting it says what is wrong
    try:
        return inspect(stream)
    except UnusableError as error:
        return error


def _complete(clip: Clip, known: dict[str, Stream | UnusableError]) -> Clip:
    """The clip with what is known of its streams. A fault in the target rejects it, and one elsewhere is noted."""
    if clip.fault:
        return clip
    streams = []
    for stream in clip.streams:
        found = known[stream.location]
        if isinstance(found, Stream):
            streams.append(
                replace(found, role=stream.role, name=stream.name, view=stream.view, at_seconds=stream.at_seconds)
            )
        elif stream.role == TARGET:
            return replace(clip, fault=found.kind, reason=found.message)
        else:
            streams.append(replace(stream, fault=found.message))
    return replace(clip, streams=tuple(streams))
