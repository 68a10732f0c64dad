"""Remembering what a scan found in each file, for as long as the file stays the same."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from kinoloom.core.files import atomic, digest, file_identity, stamp, writing
from kinoloom.data.index.scanner.findings import Finding, as_indexed, is_unheard
from kinoloom.data.index.scanner.stamps import stamps_of
from kinoloom.data.index.table import FORMAT
from kinoloom.io.media import NO_PICTURE, PIXELS_VERSION, READERS_VERSION

_FIRST_FIELDS = (
    *("location", "role", "name", "view", "at_seconds", "offset", "length", "stamp", "digest"),
    *("width", "height", "frames", "fps", "duration", "gap", "fault"),
)
_VERSION = [FORMAT, PIXELS_VERSION, *_FIRST_FIELDS]
"""Findings under another value are dropped, and every file is hashed again. `READERS_VERSION` only has them probed."""


def twins(index: Path) -> tuple[Path, Path]:
    """The paths of an index without sound and with it, given either."""
    silent = index.with_name(index.name.replace(".sound.", "."))
    return silent, silent.with_suffix(f".sound{silent.suffix}")


class ScanCache:
    """The findings behind an index, kept beside it. If they are lost or damaged, the files are read again.

    A source's index with sound and the one without share them, so a file is measured once for both.
    Until the index is written they go to a journal, so that an interrupted scan carries on where it stopped.
    """

    def __init__(self, index: Path, locations: Iterable[str] = ()) -> None:
        self._index, self.path, self._locations = index, twins(index)[0].with_suffix(".json"), locations
        self._journal = self.path.with_suffix(f".{digest(_VERSION, READERS_VERSION)[:8]}.jsonl")

    @property
    def readers(self) -> str | None:
        """What decides the findings, besides the files. None while an interrupted scan has findings to add."""
        return None if self._journal.exists() else digest(_VERSION, READERS_VERSION)

    def unknown(self, *, deep: bool) -> dict[str, tuple[str, Finding | None]]:
        """The files to look at, with their stamps. Stamps are taken first, so a later change is seen.

        A file that is unchanged, but was measured by earlier readers, comes with what those found.
        """
        stamps, known = self._stamps, self._saved["files"]
        unknown: dict[str, tuple[str, Finding | None]] = {}
        for location, now in stamps.items():
            then, finding = known.get(location, (None, {}))
            unhashed = finding.get("kind") == NO_PICTURE and "digest" not in finding  # as the first release left them
            if deep or then != now or (finding.get("passing") and "track" not in finding) or unhashed:
                unknown[location] = now, None
            elif "fault" not in finding and location in self._saved["outdated"]:
                unknown[location] = now, as_indexed(finding, sound=False)
        return unknown

    def unheard(self, new: dict[str, Finding], wanted: Callable[[str], bool]) -> dict[str, tuple[str, Finding]]:
        """The `wanted` files that have been measured but not listened to, with their stamps and findings."""
        found = self.findings(new).items()
        return {each: (self._stamps[each], finding) for each, finding in found if is_unheard(finding) and wanted(each)}

    def note(self, location: str, stamp: str, finding: Finding) -> None:
        """Add a finding to the journal, from any rank. A torn or interleaved line is skipped when it is read."""
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        with writing(self._journal), self._journal.open("a") as journal:
            journal.write("\n" + json.dumps({location: (stamp, finding)}))

    def findings(self, new: dict[str, Finding]) -> dict[str, Finding]:
        return {location: new.get(location) or self._saved["files"][location][1] for location in self._stamps}

    def still_holds(self, listing: str, new: dict[str, Finding]) -> bool:
        """Whether the index on disk is the one that this listing would give."""
        known, (listed, written) = self._saved["files"], self._saved["indexes"].get(self._index.name, ("", ""))
        intact = self._index.exists() and written.rpartition(":")[0] == file_identity(self._index)
        return (
            listed == listing
            and intact
            and all(
                known.get(location) == json.loads(json.dumps([self._stamps[location], new[location]]))
                for location in new
            )
        )

    def save(self, listing: str, new: dict[str, Finding]) -> None:
        """Keep the findings, and what the index was just made from. Its twin may not hold once any is `new`."""
        files = {location: (self._stamps[location], finding) for location, finding in self.findings(new).items()}
        if self._index == twins(self._index)[0] and not self._saved["outdated"]:  # it lists no sound file
            files = {each: known for each, known in self._saved["files"].items() if "track" in known[1]} | files
        indexes = ({} if new else self._saved["indexes"]) | {self._index.name: [listing, stamp(self._index)]}
        with atomic(self.path, durable=False) as partial:
            versions = {"version": _VERSION, "readers": READERS_VERSION}
            partial.write_text(json.dumps(versions | {"indexes": indexes, "files": files}))

    def finish(self) -> None:
        if self._journal.exists():  # the folder of an index that is up to date may be read-only
            self._journal.unlink(missing_ok=True)

    @cached_property
    def _stamps(self) -> dict[str, str]:
        locations = list(dict.fromkeys(self._locations))
        return dict(zip(locations, stamps_of(locations), strict=True))

    @cached_property
    def _saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"files": {}, "outdated": set(), "indexes": {}}
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (stored := json.loads(self.path.read_bytes()))["version"] == _VERSION:
                saved |= stored
                if stored.get("readers") != READERS_VERSION:
                    saved |= {"outdated": set(stored["files"]), "indexes": {}}
        with suppress(OSError):
            for line in self._journal.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    saved["files"].update(noted := json.loads(line))
                    saved["outdated"].difference_update(noted)
                    saved["indexes"] = {}  # they were made before this finding
        return saved
