"""From a source of shards to its index. Each shard's part is kept, so only new and changed shards are read."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from kinoloom import storage
from kinoloom.data.clip import Clip
from kinoloom.data.index import Index, tabulate
from kinoloom.data.layouts.members import identity
from kinoloom.data.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.shards.listing import REQUESTS_AT_ONCE, list_shards, recognises
from kinoloom.data.shards.shard import Shard, ShardReader
from kinoloom.files import digest
from kinoloom.storage import access
from kinoloom.storage.redaction import split_secrets

__all__ = ["index_shards", "recognises"]

_VERSION = 1


@dataclass(frozen=True)
class _Part:
    shard: Shard
    versions: list[storage.Version]
    path: Path

    @property
    def made_from(self) -> str:
        return digest([version.stamp for version in self.versions])


@dataclass(frozen=True)
class _Survey:
    """What the first rank finds out for all."""

    path: Path
    made_from: str
    parts: list[_Part]
    left_out: list[Clip]
    stores: access.Table
    to_read: list[_Part] | None
    """None if the index is up to date."""


def index_shards(settings: DataSettings, scanner: Scanner) -> Index:
    survey = scanner.team.first(partial(_survey, settings, scanner))
    access.table.update(survey.stores)
    if survey.to_read is not None:
        scanner.map("Indexing shards", partial(_write_part, settings, scanner.deep), survey.to_read, slow=True)
        scanner.team.first(lambda: len(Index.join(survey.path, _tables(survey), survey.made_from)))
    return Index(survey.path)


def _survey(settings: DataSettings, scanner: Scanner) -> _Survey:
    shards, left_out = list_shards(settings)
    meaning = digest(_VERSION, identity(settings))

    def part(shard: Shard) -> _Part:
        path = scanner.folder / "shards" / f"{digest(list(shard.tars.items()), meaning)}.arrow"
        return _Part(shard, list(map(storage.version, shard.tars.values())), path)

    threads = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        parts = list(threads.map(part, shards))
    finally:
        threads.shutdown(cancel_futures=True)
    # Two tables that name different shards of one source must not write over each other's index.
    choice = [settings.dataset, settings.resolution_filter, settings.shard_keys]
    names = [split_secrets(each)[0] for each in (settings.source, settings.bucket or "", *settings.shards)]
    path = scanner.path(names, choice, meaning)
    made_from = digest([(each.path.name, each.made_from) for each in parts], [each.reason for each in left_out])
    to_read = None
    if scanner.deep or Index.kept(path, made_from) is None:
        to_read = [each for each in parts if scanner.deep or Index.kept(each.path, each.made_from) is None]
    return _Survey(path, made_from, parts, left_out, access.table, to_read)


def _write_part(settings: DataSettings, deep: bool, part: _Part) -> None:
    Index.write(part.path, ShardReader(part.shard, part.versions, settings, deep).clips(), part.made_from)


def _tables(survey: _Survey) -> Iterator[pa.Table]:
    """Each shard's rows. An id that an earlier row has gets its shard's name before it, so that it names one clip."""
    # For a shard's clips, `lot` is a hash of the id.
    lots = [Index(part.path).column("lot").copy() for part in survey.parts]
    repeated = np.ones(sum(map(len, lots)), bool)
    repeated[np.unique(np.concatenate([[], *lots]), return_index=True)[1]] = False
    places = [part.shard.location for part in survey.parts]
    shared = os.path.commonprefix(places).rfind("/") + 1  # noqa: RUF071 (`commonpath` would mangle a URL)
    for part, flags in zip(
        survey.parts, np.split(repeated, np.cumsum([len(each) for each in lots])[:-1]), strict=False
    ):
        index, name = Index(part.path), part.shard.location[shared:]
        if flags.any():
            rows = zip(index, flags, strict=True)
            yield tabulate([replace(clip, id=f"{name}/{clip.id}") if again else clip for clip, again in rows])
        else:
            yield index.table
    yield tabulate(survey.left_out)
