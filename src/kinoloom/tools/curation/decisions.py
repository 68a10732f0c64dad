"""What the user decided about clips, on the review page or by editing the manifest, and applying it to later runs."""

import json
import shutil
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.files import check_format, digest_file, entries_of, write_text
from kinoloom.data.formats.manifest.cells import captions_in
from kinoloom.data.formats.manifest.tables import read_table
from kinoloom.data.index.clip import Caption
from kinoloom.io.console import count, say, warn
from kinoloom.io.documents import read_json
from kinoloom.tools.curation.rows import MANIFEST, Row, write_manifest
from kinoloom.tools.curation.store import Store

FORMAT = 1
BY_HAND = "by hand"
"""The reason of a row that the user rejected."""

_EDITS = "decisions-from-manifest.json"
_UNDECODED = ("damaged", "crashed", "unreadable")


class Decision(BaseModel):
    """A verdict or a caption for some seconds of a video. It names no row, as other settings would give other rows."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    video: str
    """The clip's id in the source."""
    digest: str = ""
    """A hash of the file, by which it is still known when it has been renamed."""
    start: float = 0
    end: float | None = None
    rejected: bool | None = None
    caption: str | list[Any] | None = None
    """As in a manifest. An empty one gives the row back to the captioner."""
    at: float = 0
    """When it was made, in seconds since 1970. The later of two decisions holds."""

    @field_validator("caption")
    @classmethod
    def _readable(cls, caption: Any) -> Any:
        try:
            captions_in(caption)
        except UnusableError as error:
            raise ValueError(f"it {error}".rstrip(".")) from None
        return caption

    def holds_for(self, row: Row) -> bool:
        """Whether it covers most of a row of its video. A rejection also holds for a row that has most of its span."""
        if row.end is None:
            return True
        start, end = float(row.start), float(row.end)
        own_end = float(row.stream.duration) if self.end is None else self.end
        common = min(end, own_end) - max(start, self.start)
        return 2 * common > max(min(end - start, own_end - self.start) if self.rejected else end - start, 0)


class Decisions:
    """The decisions in an output folder as it is now: in each `decisions*.json`, and in edits of the manifest."""

    def __init__(self, out: Path, store: Store) -> None:
        self._out, self._store = out, store
        self._written: dict[str, Any] = store.get("written", "manifest") or {}
        """For each id of the last manifest, its caption and verdict as they were written."""
        self._edits = self._find_edits()
        files = filter(_holds_decisions, entries_of(out) if out.is_dir() else [])
        made = [*(decision for file in files for decision in _read(file)), *self._edits]
        self.made = sorted({each.model_dump_json(): each for each in made}.values(), key=lambda each: each.at)
        """Oldest first, and each once, though several files may hold it."""

    def apply(self, rows: Sequence[Row]) -> list[Row]:
        """The rows as decided. One with no caption gets the last that a model gave it, until a new one is made."""
        return [self._decided(self._as_last_captioned(row), own) for row, own in self._matched(rows)]

    def replace_manifest(self, rows: Sequence[Row]) -> Path:
        """Write the manifest, once the edits of the old one are safe in a file of decisions."""
        if self._edits:
            path = self._out / _EDITS
            every = [*(_read(path) if path.exists() else ()), *self._edits]
            document = {"format": FORMAT, "decisions": [each.model_dump(exclude_none=True) for each in every]}
            write_text(path, json.dumps(document, indent=1))
            say(f"Kept your changes to {count(len(self._edits), 'row')} of {MANIFEST} in {path}.")
        if not self._written and (old := self._out / MANIFEST).exists():
            backup = shutil.copyfile(old, old.with_name(f"{MANIFEST}.{digest_file(old)[:8]}.bak"))
            warn(f"{old} may hold edits, as the record of what was written there is gone. It is kept as {backup}.")
        self._store.put("written", "manifest", {})  # or after a kill, the new manifest would pass for an edited one
        manifest = write_manifest(rows, self._out)
        self._store.put("written", "manifest", {row.id: self._as_written(row) for row in rows})

        used = {id(each) for row, own in self._matched(rows) for each in own if each.holds_for(row)}
        if idle := [each for each in self.made if id(each) not in used]:
            warn(f"No row fits {count(len(idle), 'decision')}, such as one on {idle[0].video}. None is deleted.")
        return manifest

    def _as_written(self, row: Row) -> dict[str, Any]:
        cells = row.to_json(self._out)
        kept = {name: cells.get(name) for name in ("caption", "captioner", "rejected")}
        return kept | {"key": row.key, "subject": subject_of(row)}

    def _matched(self, rows: Sequence[Row]) -> Iterator[tuple[Row, list[Decision]]]:
        """Each row with the decisions on its file: by name, or by content once the name is gone."""
        digests = {row.source_id: row.stream.digest for row in rows}
        names = {digest: name for name, digest in reversed(digests.items()) if digest}
        spellings = {_plain(name): name for name in digests}
        on = defaultdict(list)
        for each in self.made:
            name = each.video if each.video in digests else spellings.get(_plain(each.video))
            same = name is not None and each.digest in ("", digests[name])
            on[name if same else names.get(each.digest)].append(each)
        return ((row, on.get(row.source_id, [])) for row in rows)

    def _decided(self, row: Row, decisions: Sequence[Decision]) -> Row:
        rejected, caption = None, None
        for each in decisions:
            if each.holds_for(row):
                rejected = rejected if each.rejected is None else each.rejected
                caption = caption if each.caption is None else each.caption
        if captions := captions_in(caption):
            row = replace(row, captions=captions, columns={k: v for k, v in row.columns.items() if k != "captioner"})
        if rejected and not row.rejected:
            return row.reject(BY_HAND)
        return row.reject("") if rejected is False and can_be_restored(row) else row

    def _as_last_captioned(self, row: Row) -> Row:
        last = self._written.get(row.id)
        if row.captions or not last or not last["captioner"] or last["key"] != row.key:
            return row
        return replace(row, captions=captions_in(last["caption"])).with_columns(captioner=last["captioner"])

    def _find_edits(self) -> list[Decision]:
        """A decision for each row whose caption or `rejected` is not as it was written, or that has been deleted."""
        manifest = self._out / MANIFEST
        if not self._written or not manifest.exists():
            return []
        found = {}
        for line in read_table(manifest, {"id"}.__contains__):
            if line.fault:
                raise InputError(f"{manifest} {line.place} {line.fault} Or delete the file, and lose its edits.")
            found[str(line.values.get("id"))] = line
        if found.keys().isdisjoint(self._written):  # emptied or replaced, which is not a verdict on every clip
            return []
        edits, at = [], min(manifest.stat().st_mtime, time.time())
        for name, last in self._written.items():
            cells, change = found[name].values if name in found else last | {"rejected": BY_HAND}, dict[str, Any]()
            if bool(cells.get("rejected")) != bool(last["rejected"]):
                change["rejected"] = bool(cells.get("rejected"))
            if cells.get("caption") != last["caption"] and _captions(cells, manifest) != captions_in(last["caption"]):
                change["caption"] = cells["caption"] if isinstance(cells.get("caption"), str | list) else ""
            if change:
                edits.append(Decision(**last["subject"], **change, at=at))
        return edits


def subject_of(row: Row) -> dict[str, Any]:
    """The fields by which a decision names a row."""
    end = None if row.end is None else round(float(row.end), 6)
    return {"video": row.source_id, "digest": row.stream.digest, "start": round(float(row.start), 6), "end": end}


def can_be_restored(row: Row) -> bool:
    """Whether training could read a row: the scan measured its file, and the decoder did not fail on its frames."""
    return bool(row.stream.frames) and row.rejected not in _UNDECODED


def _plain(name: str) -> str:
    """A file's id, whichever way macOS composes its accents or Windows leans its slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def _captions(cells: dict[str, Any], manifest: Path) -> tuple[Caption, ...]:
    try:
        return captions_in(cells.get("caption"))
    except UnusableError as error:
        raise InputError(f"The row {cells['id']} of {manifest} {error}") from None


def _holds_decisions(file: Path) -> bool:
    """Whether a file is `decisions.json`, or a copy such as a browser's `decisions (1).json`."""
    return file.name.lower().startswith("decisions") and file.suffix.lower() == ".json"


def _read(file: Path) -> list[Decision]:
    document = read_json(file, str(file))
    if not isinstance(document, dict) or not isinstance(document.get("decisions"), list):
        raise InputError(f'{file} has no list under "decisions"; save it again from the review page, or move it away.')
    if isinstance(document.get("format"), int):
        check_format(file, document["format"], FORMAT)
    decisions = []
    for number, each in enumerate(document["decisions"], 1):
        try:
            decisions.append(Decision.model_validate(each))
        except ValidationError as error:
            first = error.errors()[0]
            place = f"`{first['loc'][0]}` in decision {number}" if first["loc"] else f"Decision {number}"
            raise InputError(f"{place} of {file} is wrong ({first['msg']}); correct or remove it.") from None
    return decisions
