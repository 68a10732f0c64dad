"""Indexing a source of shards. Each shard has an index of its own, so only new and changed shards are read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from kinoloom.core.files import digest
from kinoloom.data.formats.cosmos.members import identity
from kinoloom.data.formats.shards.listing import list_shards
from kinoloom.data.formats.shards.shard import Look, Shard, ShardReader
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.scanner.findings import Finding, look_at_member, settled
from kinoloom.data.index.scanner.isolation import Lost, isolated_map
from kinoloom.data.index.table import Index, tabulate
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.console import progress
from kinoloom.io.media import READERS_VERSION
from kinoloom.io.storage import access
from kinoloom.io.storage.redaction import split_secrets

CHOICE_KEYS = ("catalogue_entry", "resolution_filter", "shard_keys")
"""The `[[data]]` keys that choose among a source's shards. Their values, in this order, name the index file."""

_VERSION = 1
_REQUESTS_PER_SHARD = 8


@dataclass(frozen=True)
class _ShardIndex:
    """One shard, the versions of its tars, and the path of its own index."""

    shard: Shard
    versions: list[storage.Version]
    path: Path

    @property
    def made_from(self) -> str:
        return digest([version.stamp for version in self.versions], READERS_VERSION)


@dataclass(frozen=True)
class _Survey:
    """The shards of a source and which of them need reading. Rank 0 finds this out for all ranks."""

    path: Path
    made_from: str
    parts: list[_ShardIndex]
    left_out: list[Clip]
    stores: access.Table
    to_read: list[_ShardIndex] | None
    """The shards that are new or changed. None if the whole index is up to date."""


def index_shards(settings: DataSettings, scanner: Scanner) -> Index:
    survey = scanner.ranks.on_rank0(partial(_survey, settings, scanner))
    access.table.update(survey.stores)
    if survey.to_read is not None:
        _write_parts(survey.to_read, settings, scanner)
        scanner.ranks.on_rank0(lambda: len(Index.join(survey.path, _tables(survey), survey.made_from)))
    return Index(survey.path)


def _survey(settings: DataSettings, scanner: Scanner) -> _Survey:
    shards, left_out = list_shards(settings)
    meaning = digest(_VERSION, identity(settings))

    def part(shard: Shard) -> _ShardIndex:
        path = scanner.folder / "shards" / f"{digest(list(shard.tars.items()), meaning)}.arrow"
        return _ShardIndex(shard, [_version(key, tar) for key, tar in shard.tars.items()], path)

    parts = storage.at_once(part, shards)
    # Two tables that name different shards of one source must not write over each other's index.
    choice = [getattr(settings, key) for key in CHOICE_KEYS]
    names = [split_secrets(each)[0] for each in (settings.source, settings.shard_base or "", *settings.shards)]
    path = scanner.path(names, choice, meaning)
    made_from = digest([(each.path.name, each.made_from) for each in parts], [each.reason for each in left_out])
    to_read = None
    if scanner.deep or Index.kept(path, made_from) is None:
        to_read = [each for each in parts if scanner.deep or Index.kept(each.path, each.made_from) is None]
    return _Survey(path, made_from, parts, left_out, access.table, to_read)


def _version(key: str, tar: str) -> storage.Version:
    try:
        return storage.version(tar)
    except storage.MissingError:
        if not key:
            raise
        raise storage.MissingError(
            f"{tar} does not exist, and the recipe needs its {key}; add it, name another in `shard_keys`, "
            "or leave out the camera, control or embeddings that it is for."
        ) from None


def _write_parts(parts: list[_ShardIndex], settings: DataSettings, scanner: Scanner) -> None:
    """Index shards, each in one worker process. If that crashes, the shard is read with a worker for each member."""
    look = partial(look_at_member, deep=scanner.deep, seconds=scanner.seconds_per_file)

    def look_in_own_process(data: bytes, name: str) -> Finding:
        [result] = isolated_map(partial(look, data), [name])
        return settled(name, result, scanner.seconds_per_file)

    share, write = scanner.ranks.share(parts), partial(_write_part, settings, scanner.deep)
    with progress("Indexing shards", len(share)) as advance:
        results = isolated_map(partial(write, look), share, lambda *_: advance())
    for part, result in zip(share, results, strict=True):
        if isinstance(result, Lost):
            write(look_in_own_process, part, threads=1)  # forking is safe only while no other thread is at work
    scanner.ranks.gather(None)  # every rank's parts are written


def _write_part(
    settings: DataSettings, deep: bool, look: Look, part: _ShardIndex, threads: int = _REQUESTS_PER_SHARD
) -> None:
    reader = ShardReader(part.shard, part.versions, settings, look, deep, replaced=part.path.exists())
    Index.write(part.path, reader.clips(threads), part.made_from)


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
