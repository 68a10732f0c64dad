"""When a run goes on with the index that it stored, although today's scan gives another."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.changes import changed_clips, describe_clips
from kinoloom.core.errors import UnusableError
from kinoloom.core.files import digest, digest_file
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.cosmos_folder import UNCAPTIONED
from kinoloom.data.index.clip import Clip, Stream
from kinoloom.data.index.remarks import NOT_UNICODE, REMARKS
from kinoloom.data.index.streams import inspect
from kinoloom.data.index.table import Index, tabulate
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import warn

_MEASURES = ["id", "content", "width", "height", "frames", "fps", "duration"]
_KEPT = ("role", "name", "view", "at_seconds", "frames", "fps", "duration", "gap")
"""The fields of a stream that decide its draws."""


def as_trained(corpus: Corpus, recipe: Recipe, stored: Sequence[Path]) -> Corpus:
    """The corpus, with a run's `stored` index for each source that differs from it in ways that must not stop the run.

    Those are changes to damaged or excluded clips alone, and what the first release read in another way. With
    `train.on_change = "ignore"`, they are all changes. With `amend`, a source that has anything new is taken as it is.
    """
    run, ignores = Run.at(recipe.output), recipe.train.on_change == "ignore"
    damaged = {entry["clip"] for entry in run.damage.read()}
    places = {source: place for place, source in enumerate(corpus.sources)}

    def restored(source: Source, table: int) -> Source:
        forgiven = damaged | {each.clip for each in recipe.train.exclude if each.covers(table)}
        place, now, is_old = places[source], source.index, source.settings.edition == 1
        if not (forgiven or is_old or ignores) or place >= len(stored) or not stored[place].exists():
            return source
        if _usable(then := Index(stored[place])).equals(_usable(now)):
            return source
        if ignores:
            changes = "; ".join(describe_clips(changed_clips(then, now))) or "another order"
            warn(f'As train.on_change is "ignore", the changes to {source.settings.source} have no effect: {changes}.')
        elif recipe.train.on_change == "amend" and _has_new_content(then, source):
            return source
        elif not _only_forgiven_differ(then, now, forgiven):
            only_renamed = _usable(then).drop("id").equals(_usable(now).drop("id"))
            if not is_old or only_renamed or _was_edited(then, now, forgiven):
                return source
            changes = "; ".join(describe_clips(changed_clips(then, now))) or "other sizes, lengths or order"
            warn(
                f"{run.location} keeps the clips and captions that it began with. A new run would read "
                f"{source.settings.source} differently ({changes}). Files that now give other pixels are encoded "
                "again. To take new clips and captions, add train.on_change=amend."
            )
        return Source(source.settings, _relocated(then, now), source.geometry)

    return Corpus([[restored(source, table) for source in parts] for table, parts in enumerate(corpus.parts)])


def where_it_is(then: Corpus, now: Corpus, *, renamed: bool) -> Corpus:
    """An earlier stage's corpus, reading its files where `now` has them, if a source has moved or any is `renamed`."""
    today = dict(zip(then.sources, now.sources, strict=False))

    def found(source: Source) -> Source:
        if source not in today or not (renamed or source.settings.source != today[source].settings.source):
            return source
        return Source(source.settings, _relocated(source.index, today[source].index), source.geometry)

    return Corpus([list(map(found, parts)) for parts in then.parts])


def _usable(index: Index) -> pa.Table:
    return index.table.select(_MEASURES).filter(index.table["usable"])


def _has_new_content(then: Index, now: Source) -> bool:
    """Whether a source uses a clip or a caption that a stored index lacks, under any name."""
    return not np.isin(now.index.column("content")[now.used], then.column("content")[then.column("usable")]).all()


def _only_forgiven_differ(then: Index, now: Index, forgiven: set[str]) -> bool:
    """Whether a forgiven clip is changed, gone or renamed, and all others are there, under any name."""
    if not any(forgiven.intersection(names) for names in changed_clips(then, now).values()):
        return False
    old, new = (_usable(index).select(["id", "content"]).to_pylist() for index in (then, now))
    contents = {clip["content"] for clip in old if clip["id"] in forgiven}
    before, after = (
        Counter(clip["content"] for clip in side if clip["id"] not in forgiven and clip["content"] not in contents)
        for side in (old, new)
    )
    return before == after


def _was_edited(then: Index, now: Index, forgiven: set[str]) -> bool:
    """Whether a source that the first release indexed shows a change that no mended reader explains."""
    by_id = {clip.id: clip for clip in now}
    files = _Files(now)
    recoded = any(clip.fault == NOT_UNICODE for clip in by_id.values())
    used = [clip for clip in then if not clip.fault]
    for clip in (clip for clip in used if clip.id not in forgiven):
        if not all(each.fault or files.like(each) for each in clip.streams):
            return True
        texts = [each.text for each in clip.captions]
        settled = texts not in ([], [UNCAPTIONED]) and (not recoded or all(map(str.isascii, texts)))
        same = by_id.get(clip.id)
        comparable = same and not same.fault and (same.start, same.end) == (clip.start, clip.end)
        if settled and same and comparable and same.captions != clip.captions:
            return True
    # A file that was there would have been listed, unless its folder or its extension was passed over.
    seen = {clip.id.partition("@")[0] for clip in then}
    kinds, digests = set(map(_kind, used)), {each.digest for clip in used for each in clip.streams}
    added = (clip for clip in by_id.values() if not clip.fault and clip.id.partition("@")[0] not in seen)
    return any(_kind(clip) in kinds and clip.target.digest not in digests for clip in added)


def _kind(clip: Clip) -> tuple[str, ...]:
    """A clip's folder, by its name and as in the clip's id, and its extension."""
    path = PurePath(clip.target.location)
    return path.parent.name, clip.id.rpartition("/")[0], path.suffix.lower()


class _Files:
    """The streams of today's scan, to be found by the content that an earlier scan saw."""

    def __init__(self, index: Index) -> None:
        self._by_digest: dict[str, dict[str, Stream]] = {}
        self._unscanned: dict[str, list[str]] = {}  # by name, the files of clips that were rejected unopened
        for stream in (each for clip in index if clip.fault not in REMARKS for each in clip.streams):
            if not stream.digest:
                self._unscanned.setdefault(PurePath(stream.location).name, []).append(stream.location)
                continue
            self._by_digest.setdefault(stream.digest, {})[stream.location] = stream
            if os.path.isdir(stream.location):  # noqa: PTH112 (the first release left its frames' order out)
                self._by_digest.setdefault(digest_file(stream.location), {})[stream.location] = stream

    def like(self, stream: Stream) -> Stream | None:
        alike = self._by_digest.setdefault(stream.digest, {})
        if not alike and stream.length is None:
            namesakes = self._unscanned.get(PurePath(stream.location).name, [])
            for location in [stream.location] if stream.location in namesakes else namesakes:
                with suppress(UnusableError):
                    if (found := inspect(replace(stream, location=location))).digest == stream.digest:
                        alike[location] = found
                        break
        return alike.get(stream.location) or next(iter(alike.values()), None)


def _relocated(then: Index, now: Index) -> Index:
    """A stored index that reads its files where they are today, as the data may have moved or been renamed."""
    files = _Files(now)

    def moved(stream: Stream) -> Stream:
        found = files.like(stream)
        return replace(found, **{name: getattr(stream, name) for name in _KEPT}) if found else stream

    def tables() -> Iterator[pa.Table]:
        clips = iter(then)
        for batch in then.table.to_batches(8192):
            table = tabulate(
                [replace(each, streams=tuple(map(moved, each.streams))) for each in islice(clips, len(batch))]
            )
            for name in ("content", "lot", "width", "height"):  # they decide the fingerprint, the split and the buckets
                table = table.set_column(table.schema.get_field_index(name), name, batch[name])
            yield table

    # Each run has its own, and ranks that write it at once write the same.
    return Index.join(now.path.with_name(f"{digest(then.path, now.path)}.arrow"), tables())
