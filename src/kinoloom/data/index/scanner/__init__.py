"""Indexing the clips that a format lists, opening only files that are new or changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import Path

from kinoloom.core.files import digest
from kinoloom.core.workers import Item, Ranks, Result, cores, ordered_map
from kinoloom.data.index.clip import TARGET, Clip, ClipInFrames
from kinoloom.data.index.scanner.cache import ScanCache
from kinoloom.data.index.scanner.findings import Finding, filled, look, settled
from kinoloom.data.index.scanner.isolation import Lost, isolated_map
from kinoloom.data.index.table import Index
from kinoloom.io.console import count, progress, warn
from kinoloom.io.media.amendments import explain
from kinoloom.io.storage import redact


@dataclass(frozen=True)
class Scanner:
    """Measures files and writes indexes for any format, on every core of every rank."""

    folder: Path
    """Where indexes are kept."""
    ranks: Ranks = field(default_factory=Ranks)
    deep: bool = False
    """Decode every frame, to find damage in the middle of a file."""
    seconds_per_file: float = 300
    """A decoder that takes longer on one file is taken to have hung. A large file is allowed more."""

    def path(self, *identity: object) -> Path:
        """The path of the index that these values name."""
        return self.folder / f"{digest(*identity)}.arrow"

    def map(self, label: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`map`, in chunks over every core of every rank. A few items stay in this process."""
        share = self.ranks.share(items)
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
        return self.ranks.collect(results)

    def index(self, path: Path, listed: Iterable[Clip]) -> Index:
        """The index of some clips. It is written anew only if they or their files have changed."""
        clips = list(listed)
        locations = (each.location for clip in clips if not clip.fault for each in clip.streams if not each.fault)
        cache = ScanCache(path, locations)
        unknown = self.ranks.on_rank0(lambda: cache.unknown(deep=self.deep))
        new = dict(zip(unknown, self._look(unknown, cache), strict=True))
        _tell_of_amendments({location: new[location] for location, (_, earlier) in unknown.items() if earlier})
        self.ranks.on_rank0(lambda: _update(path, clips, cache, new))
        return Index(path)

    def _look(self, unknown: dict[str, tuple[str, Finding | None]], cache: ScanCache) -> list[Finding]:
        share, seconds = self.ranks.share(list(unknown)), self.seconds_per_file
        earlier = {location: finding for location in share if (finding := unknown[location][1])}
        found: dict[str, Finding] = {}
        with progress("Scanning", len(share)) as advance:

            def done(location: str, result: Finding | Lost) -> None:
                found[location] = settled(location, result, seconds)
                cache.note(location, unknown[location][0], found[location])
                advance()

            isolated_map(partial(_look_at, earlier, self.deep, seconds), share, done)
        return self.ranks.collect([found[location] for location in share])


def _look_at(earlier: dict[str, Finding], deep: bool, seconds: float, location: str) -> Finding:
    return look(location, deep=deep, seconds=seconds, earlier=earlier.get(location))


def _tell_of_amendments(again: dict[str, Finding]) -> None:
    """Name the files that were scanned before and are now read differently."""
    amended = defaultdict(list)
    for location, finding in again.items():
        if amendment := finding.get("amendment"):
            amended[amendment].append(location)
    for amendment, locations in amended.items():
        files = f"{count(len(locations), 'file')}, such as {redact(locations[0])}"
        warn(f"This release gives other frames for {files}. Before, {explain(amendment)}.")


def _map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(function, items))


def _update(path: Path, clips: list[Clip], cache: ScanCache, new: dict[str, Finding]) -> None:
    """Write the index and the scan cache, unless both are up to date."""
    listing = sha256()
    for clip in clips:
        listing.update(repr(clip).encode())
    if not cache.still_holds(listing.hexdigest(), new):
        findings = cache.findings(new)
        Index.write(path, (_complete(clip, findings) for clip in clips))
        cache.save(listing.hexdigest(), findings)
    cache.finish()


def _complete(clip: Clip, findings: dict[str, Finding]) -> Clip:
    """The clip with what is known of its streams. A fault in the target rejects it, and one elsewhere is noted."""
    if clip.fault:
        return clip
    clip = replace(
        clip, streams=tuple(each if each.fault else filled(each, findings[each.location]) for each in clip.streams)
    )
    for target in clip.having(TARGET):
        if target.fault:
            return replace(clip, fault=findings.get(target.location, {}).get("kind", "unreadable"), reason=target.fault)
        if isinstance(clip, ClipInFrames):
            clip = clip.in_seconds()
        if clip.start >= target.duration:
            seconds = f"{float(clip.start):g} s, but its file ends at {float(target.duration):.2f} s"
            return replace(clip, fault="starts too late", reason=f"{clip.id} starts at {seconds}; correct its start.")
    return clip
