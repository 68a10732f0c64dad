"""Remembering what a scan found in each file, for as long as the file stays the same."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from kinoloom.core.files import atomic, digest, stamp, writing
from kinoloom.core.settings import is_url
from kinoloom.data.index.scanner.findings import Finding
from kinoloom.data.index.table import FORMAT
from kinoloom.io import storage
from kinoloom.io.media import PIXELS_VERSION, READERS_VERSION

_FIRST_FIELDS = (
    *("location", "role", "name", "view", "at_seconds", "offset", "length", "stamp", "digest"),
    *("width", "height", "frames", "fps", "duration", "gap", "fault"),
)
_VERSION = [FORMAT, PIXELS_VERSION, *_FIRST_FIELDS]
"""Findings under another value are dropped, and every file is hashed again. `READERS_VERSION` only has them probed."""


class ScanCache:
    """The findings behind an index, kept beside it. If they are lost or damaged, the files are read again.

    Until the index is written they go to a journal, so that an interrupted scan carries on where it stopped.
    """

    def __init__(self, index: Path, locations: Iterable[str]) -> None:
        self._index, self._path, self._locations = index, index.with_suffix(".json"), locations
        self._journal = index.with_suffix(f".{digest(_VERSION, READERS_VERSION)[:8]}.jsonl")

    def unknown(self, *, deep: bool) -> dict[str, tuple[str, Finding | None]]:
        """The files to look at, with their stamps. Stamps are taken first, so a later change is seen.

        A file that is unchanged, but was measured by earlier readers, comes with what those found.
        """
        stamps, known = self._stamps, self._saved["files"]
        unknown: dict[str, tuple[str, Finding | None]] = {}
        for location, now in stamps.items():
            then, finding = known.get(location, (None, {}))
            if deep or then != now or finding.get("passing"):
                unknown[location] = now, None
            elif "fault" not in finding and location in self._saved["outdated"]:
                unknown[location] = now, finding
        return unknown

    def note(self, location: str, stamp: str, finding: Finding) -> None:
        """Add a finding to the journal, from any rank. A torn or interleaved line is skipped when it is read."""
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        with writing(self._journal), self._journal.open("a") as journal:
            journal.write("\n" + json.dumps({location: (stamp, finding)}))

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
            versions = {"version": _VERSION, "readers": READERS_VERSION}
            partial.write_text(json.dumps(versions | {"index": [listing, stamp(self._index)], "files": files}))

    def finish(self) -> None:
        if self._journal.exists():  # the folder of an index that is up to date may be read-only
            self._journal.unlink(missing_ok=True)

    @cached_property
    def _stamps(self) -> dict[str, str]:
        stamps = {location: "" if is_url(location) else _stamp(location) for location in self._locations}
        urls = list(filter(is_url, stamps))
        return stamps | dict(zip(urls, storage.at_once(_stamp, urls), strict=True))

    @cached_property
    def _saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"files": {}, "outdated": set()}
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (stored := json.loads(self._path.read_bytes()))["version"] == _VERSION:
                saved |= stored
                if stored.get("readers") != READERS_VERSION:
                    saved |= {"outdated": set(stored["files"]), "index": None}
        with suppress(OSError):
            for line in self._journal.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    saved["files"].update(noted := json.loads(line))
                    saved["outdated"].difference_update(noted)
                    saved.pop("index", None)  # it was made before this finding
        return saved


def _stamp(location: str) -> str:
    try:
        return storage.version(location).stamp if is_url(location) else stamp(location)
    except storage.MissingError:
        return "missing"
    except OSError as error:
        return f"error {error.errno}"
