"""Indexing the clips that a format lists, opening only files that are new or changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Literal

from kinoloom.core.files import digest
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Item, Ranks, Result, cores, ordered_map
from kinoloom.data.index.clip import TARGET, Clip, ClipInFrames
from kinoloom.data.index.scanner.cache import ScanCache, twins
from kinoloom.data.index.scanner.findings import Finding, as_indexed, filled, hear, look, settled, with_sound
from kinoloom.data.index.scanner.isolation import Lost, isolated_map
from kinoloom.data.index.scanner.nodes import Backup, spread
from kinoloom.data.index.scanner.watch import Watch, watched
from kinoloom.data.index.table import Index
from kinoloom.io.console import count, progress, warn
from kinoloom.io.media.amendments import explain
from kinoloom.io.storage import access, redact

Listening = Literal["never", "local", "always"]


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
    listens: Listening = "never"
    """Whose sound is decoded and measured: that of no file, of all that it takes no download to hear, or of all."""
    url: str | None = None
    """Where a cache on an object store keeps what took long to find out."""

    @property
    def backup(self) -> Backup:
        return Backup(self.folder, self.url)

    def opened(self, path: Path) -> Index:
        """The index that rank 0 has at `path`, on every rank."""
        spread(path, self.ranks)
        return Index(path)

    def path(self, *identity: object) -> Path:
        """The path of the index that these values name. An index with sound is apart from the one without."""
        silent, sounding = twins(self.folder / f"{digest(*identity)}.arrow")
        return silent if self.listens == "never" else sounding

    def listens_to(self, location: str) -> bool:
        return self.listens == "always" or (self.listens == "local" and not is_url(location))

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

    def index(self, path: Path, listed: Iterable[Clip], fingerprint: str | None = None) -> Index:
        """The index of some clips. It is written anew only if they or their files have changed.

        Only rank 0 goes through `listed`. A `fingerprint` stands for all that the listing depends on, but for the
        paths that it has `watched`. While neither they nor the clips' files have changed, nothing is listed.
        """
        readers = ScanCache(path).readers if self.ranks.rank == 0 else None
        watch = Watch(path, fingerprint, readers) if fingerprint and readers else None
        if self.deep or not self.ranks.on_rank0(lambda: watch and watch.holds()):
            self._scan(path, listed, watch)
        return self.opened(path)

    def _scan(self, path: Path, listed: Iterable[Clip], watch: Watch | None) -> None:
        with self.ranks.patience(), watch.listing() if watch else nullcontext():
            clips = list(listed) if self.ranks.rank == 0 else []
            streams = (each for clip in clips if not clip.fault for each in clip.streams if not each.fault)
            cache = ScanCache(path, [watched(each.location) for each in streams])
        if self.ranks.rank == 0 and not cache.path.exists():
            self.backup.restore(cache.path)
        unknown, stores = self.ranks.on_rank0(lambda: (cache.unknown(deep=self.deep), access.table))
        access.table.update(stores)
        earlier = {location: finding for location, (_, finding) in unknown.items() if finding}
        new = self._read("Scanning", partial(_look_at, self.deep, self.seconds_per_file, earlier), unknown, cache)
        _tell_of_amendments({location: new[location] for location in earlier})
        if self.listens != "never":
            unheard = self.ranks.on_rank0(lambda: cache.unheard(new, self.listens_to))
            new |= self._read("Listening", partial(hear, seconds=self.seconds_per_file), unheard, cache, with_sound)
        if self.deep and self.ranks.rank == 0:
            for each in twins(path):
                Watch(each).forget()
        self.ranks.on_rank0(lambda: _update(path, clips, cache, new, sound=self.listens != "never"))
        if self.ranks.rank == 0 and any(map(is_url, new)):  # a file's stamp holds on one disk only
            self.backup.keep(cache.path)
        if watch:
            watch.keep(final=not any(finding.get("passing") for finding in new.values()))

    def _read(
        self,
        label: str,
        read: Callable[[str], Finding],
        files: Mapping[str, tuple[str, Finding | None]],
        cache: ScanCache,
        joined: Callable[[Finding, Finding], Finding] = lambda _, found: found,
    ) -> dict[str, Finding]:
        """Each file's finding: its earlier one, `joined` with what `read` gives in an isolated worker of any rank."""
        share = self.ranks.share(list(files))
        found: dict[str, Finding] = {}
        with progress(label, len(share)) as advance:

            def done(location: str, result: Finding | Lost) -> None:
                stamp, earlier = files[location]
                found[location] = joined(earlier or {}, settled(location, result, self.seconds_per_file))
                cache.note(location, stamp, found[location])
                advance()

            isolated_map(read, share, done)
        return dict(zip(files, self.ranks.collect([found[location] for location in share]), strict=True))


def _look_at(deep: bool, seconds: float, earlier: dict[str, Finding], location: str) -> Finding:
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


def _update(path: Path, clips: list[Clip], cache: ScanCache, new: dict[str, Finding], *, sound: bool) -> None:
    """Write the index and the scan cache, unless both are up to date."""
    listing = sha256()
    for clip in clips:
        listing.update(repr(clip).encode())
    if not cache.still_holds(listing.hexdigest(), new):
        findings = {each: as_indexed(found, sound=sound) for each, found in cache.findings(new).items()}
        Index.write(path, (_complete(clip, findings) for clip in clips))
        cache.save(listing.hexdigest(), new)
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
