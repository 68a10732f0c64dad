"""Indexing a source of shards. Each shard has an index of its own, so only new and changed shards are read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinoloom.core.files import digest
from kinoloom.core.workers import Ranks
from kinoloom.data.formats.cosmos.members import identity
from kinoloom.data.formats.shards.listing import list_shards
from kinoloom.data.formats.shards.shard import Look, Shard, ShardReader, Shards
from kinoloom.data.formats.sound_files import silenced
from kinoloom.data.index.clip import TARGET, Clip
from kinoloom.data.index.scanner import Listening, Scanner
from kinoloom.data.index.scanner.cache import twins
from kinoloom.data.index.scanner.findings import Finding, look_at_member, settled
from kinoloom.data.index.scanner.isolation import Lost, isolated_map
from kinoloom.data.index.scanner.stamps import digest_known, digest_stamps
from kinoloom.data.index.table import Index, lot_of, tabulate
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.console import progress
from kinoloom.io.media import READERS_VERSION
from kinoloom.io.storage import access
from kinoloom.io.storage.redaction import split_secrets

CHOICE_KEYS = ("catalogue_entry", "resolution_filter", "shard_keys")
"""The `[[data]]` keys that choose among a source's shards. Their values, in this order, name the index file."""

_VERSION = 1
_PARTS = "shards"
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

    @property
    def twin(self) -> Path:
        """The path of its index without sound if this is the one with it, and the other way round."""
        return next(each for each in twins(self.path) if each != self.path)


@dataclass(frozen=True)
class _Survey:
    """The shards of a source whose index is out of date. Only rank 0 has one."""

    made_from: str
    parts: list[_ShardIndex]
    left_out: list[Clip]
    roots: dict[str, str]


def index_shards(settings: DataSettings, scanner: Scanner) -> Index:
    index = _index(settings, scanner, anew=scanner.deep)
    if scanner.deep and scanner.listens != "never":  # training without sound must learn of the damage too
        _index(settings, replace(scanner, deep=False, listens="never"), anew=True)
    return index


def _index(settings: DataSettings, scanner: Scanner, *, anew: bool) -> Index:
    # Two tables that name different shards of one source must not write over each other's index.
    choice = [getattr(settings, key) for key in CHOICE_KEYS]
    names = [split_secrets(each)[0] for each in (settings.source, settings.shard_base or "", *settings.shards)]
    meaning = digest(_VERSION, identity(settings))
    path, ranks = scanner.path(names, choice, meaning), scanner.ranks
    with ranks.patience():
        survey = _survey(path, meaning, settings, scanner, anew=anew) if ranks.rank == 0 else None

    def changed() -> list[_ShardIndex] | None:
        if survey is None:
            return None
        return survey.parts if anew else _lacking(survey.parts, scanner)

    def join() -> None:
        assert survey is not None
        if ranks.size > 1:  # what other nodes indexed is here only if they share a disk, or the cache is on a store
            _write_parts(_lacking(to_read or [], scanner), settings, replace(scanner, ranks=Ranks()))
        Index.join(path, _tables(survey), survey.made_from, survey.roots)
        scanner.backup.keep(path)

    to_read, stores = ranks.on_rank0(lambda: (changed(), access.table))
    access.table.update(stores)
    if to_read is not None:
        _write_parts(to_read, settings, scanner)
        ranks.on_rank0(join)
    return scanner.opened(path)


def _lacking(parts: list[_ShardIndex], scanner: Scanner) -> list[_ShardIndex]:
    """The shards whose own index is neither on this disk nor on the cache's store."""

    def outdated(some: list[_ShardIndex]) -> list[_ShardIndex]:
        return [each for each in some if not _serves(each.path, each.made_from, scanner)]

    found = outdated(parts)
    storage.at_once(scanner.backup.restore, [each.path for each in found])
    return outdated(found)


def _serves(path: Path, made_from: str, scanner: Scanner) -> bool:
    """Whether an index is up to date, and has every track if the scanner needs them all."""
    if (index := Index.kept(path, made_from)) is None:
        return False
    if scanner.listens != "always":
        return True
    rows, targets = index.streams(TARGET)
    return not (targets["track.channels"].is_null().to_numpy() & index.column("usable")[rows]).any()


def _survey(path: Path, meaning: str, settings: DataSettings, scanner: Scanner, *, anew: bool) -> _Survey | None:
    """None if the index at `path` is up to date, which is found out without an object for each shard."""
    shards, left_out = list_shards(settings)
    made_from = partial(_made_from, shards, left_out)
    if not path.exists():
        scanner.backup.restore(path)
    if path.exists() and not anew:
        stamps = digest_stamps(shards.tars(), shards.tar_count)
        if _serves(path, made_from(stamps), scanner):
            return None

    def part(shard: Shard) -> _ShardIndex:
        own = scanner.folder / _PARTS / scanner.path(list(shard.tars.items()), meaning).name
        return _ShardIndex(shard, [_version(key, tar) for key, tar in shard.tars.items()], own)

    parts = storage.at_once(part, shards)
    pairs = (pair for each in parts for pair in zip(each.shard.tars.values(), each.versions, strict=True))
    stamps = digest_known(shards.tars(), {tar: version.stamp for tar, version in pairs})
    return _Survey(made_from(stamps), parts, left_out, shards.roots)


def _made_from(shards: Shards, left_out: list[Clip], stamps: str) -> str:
    sets = [(list(each.prefixes), len(each.names), each.root) for each in shards.sets]
    return digest(READERS_VERSION, sets, [each.reason for each in left_out], stamps)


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

    def look_in_own_process(data: bytes, name: str, listens: bool) -> Finding:
        [result] = isolated_map(partial(look, data, listens=listens), [name])
        return settled(name, result, scanner.seconds_per_file)

    # Rank 0 named them, and this node's folder may be another.
    share = [replace(each, path=scanner.folder / _PARTS / each.path.name) for each in scanner.ranks.share(parts)]
    storage.at_once(scanner.backup.restore, [each.twin for each in share if not each.twin.exists()])
    write = partial(_write_part, settings, scanner.deep, scanner.listens)
    with progress("Indexing shards", len(share)) as advance:
        results = isolated_map(partial(write, look), share, lambda *_: advance())
    for part, result in zip(share, results, strict=True):
        if isinstance(result, Lost):
            write(look_in_own_process, part, threads=1)  # forking is safe only while no other thread is at work
    storage.at_once(scanner.backup.keep, [part.path for part in share])
    scanner.ranks.gather(None)  # every rank's parts are written


def _write_part(
    settings: DataSettings,
    deep: bool,
    listens: Listening,
    look: Look,
    part: _ShardIndex,
    threads: int = _REQUESTS_PER_SHARD,
) -> None:
    twin = None if deep else Index.kept(part.twin, part.made_from)
    if twin is not None and listens == "never":
        clips: Iterator[Clip] = map(silenced, twin)
    else:
        replaced = part.path.exists() or (part.twin.exists() and twin is None)
        clips = ShardReader(
            part.shard, part.versions, settings, look, deep, replaced=replaced, listens=listens, silent=twin or ()
        ).clips(threads)
    Index.write(part.path, clips, part.made_from)


def _id_hashes(index: Index) -> NDArray[np.float64]:
    """A hash of each id. For a shard's clip, `lot` is that unless the clip has a group."""
    if any(index.table["group"].unique().to_pylist()):
        return np.array(list(map(lot_of, index.table["id"].to_pylist())))
    return index.column("lot").copy()


def _tables(survey: _Survey) -> Iterator[pa.Table]:
    """Each shard's rows. An id that an earlier row has gets its shard's name before it, so that it names one clip."""
    lots = [_id_hashes(Index(part.path)) for part in survey.parts]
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
