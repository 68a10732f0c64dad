"""Which shards a source names, and in what order."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath

from kinoloom.core.errors import InputError
from kinoloom.core.files import with_slashes
from kinoloom.core.settings import is_url
from kinoloom.data.formats.cosmos.members import MEDIA
from kinoloom.data.formats.folder.tree import Folder, walk
from kinoloom.data.formats.shards.shard import Shards, ShardSet
from kinoloom.data.formats.shards.wdinfo import list_set, read_entry
from kinoloom.data.index.clip import Clip
from kinoloom.data.index.remarks import REMARKS
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.console import warn
from kinoloom.io.storage.redaction import split_secrets

_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|lz4))?|tgz)\}*$", re.IGNORECASE)
_WDINFO = re.compile(r"wdinfo[^/]*\.json\}*$", re.IGNORECASE)
_OF_SETS = {"resolution_filter", "shard_keys", "shard_base"}


def is_shards(settings: DataSettings) -> bool:
    """Whether a source is shards. A folder is, if it holds tars or a wdinfo and no loose video or image."""
    source = split_secrets(settings.source)[0]
    if settings.shards or settings.catalogue_entry or _names_files(source):
        return True
    if is_url(source):
        return source.endswith("/") or source.count("/") == 2 or not PurePosixPath(source).suffix
    found = False
    for path in _files_below(source, whole=False):
        if path.rpartition(".")[2].lower() in MEDIA:
            return False
        found = found or _names_files(path)
    return found


def list_shards(settings: DataSettings) -> tuple[Shards, list[Clip]]:
    """The shards, and an entry for each set that is left out and each other file in a local folder of tars."""
    chosen = settings.shard_keys
    if settings.catalogue_entry:
        catalogue = storage.register(settings.source, settings.access)
        entry = read_entry(catalogue, settings.catalogue_entry)
        folder = storage.register_like(posixpath.dirname(with_slashes(catalogue)), catalogue)
        files, chosen = _expand(_from(folder, entry.wdinfo), settings), chosen or entry.shard_keys
    elif settings.shards:
        files = _expand(_from(storage.register(settings.source, settings.access), settings.shards), settings)
    else:
        files = _expand([settings.source], settings)

    found: list[ShardSet | Clip] = []
    for are_sets, alike in groupby(files, lambda file: file.lower().endswith(".json")):
        if are_sets:
            found += storage.at_once(lambda file: list_set(file, settings, chosen), alike)
        else:
            found.append(ShardSet(list(alike), {"": ""}))
    shards = Shards([each for each in found if isinstance(each, ShardSet)])
    left_out = [each for each in found if isinstance(each, Clip)]
    if not any(file.lower().endswith(".json") for file in files):
        for key in settings.model_dump(include=_OF_SETS, exclude_defaults=True):
            warn(f"`{key}` has no effect, as {storage.redact(settings.source)} has no wdinfo set; remove the key.")
    return shards, left_out + ([] if settings.shards else list(_loose_files(settings.source)))


def _loose_files(root: str) -> Iterator[Clip]:
    """An entry for each file in a local folder that is neither a tar nor a wdinfo, and each folder that is not read."""
    if os.path.isdir(root):  # noqa: PTH112 (it never raises)
        for folder in walk(Path(root)):
            if isinstance(folder, Clip):
                yield folder
            else:
                for name in (name for name in folder.files if not _names_files(name)):
                    yield folder.refusal(name) or folder.passed_over(name, "lies beside tars; move it to use it.")


def _from(folder: str, patterns: Iterable[str]) -> Iterator[str]:
    """Patterns as full locations. Those below the folder take any secrets that it has."""
    secrets = storage.access.lookup(folder)[1]
    for pattern in patterns:
        if is_url(pattern):
            yield pattern
        elif is_url(folder):
            yield secrets.added_to(f"{folder.rstrip('/')}/{pattern.lstrip('/')}")
        else:
            yield os.path.normpath(Path(folder, pattern))


def _expand(patterns: Iterable[str], settings: DataSettings) -> list[str]:
    files = []
    for pattern in patterns:
        found = [
            file
            for location in storage.expand(pattern, settings.access)
            for file in ([location] if _is_file(location) else _in_folder(location, settings))
        ]
        if not found:
            raise InputError(f"{storage.redact(pattern)} matches no tar or wdinfo.json; correct it.")
        files += found
    return files


def _in_folder(folder: str, settings: DataSettings) -> list[str]:
    """The wdinfo files in a folder, which list its tars, or else the tars themselves."""
    below = storage.expand(f"{folder.rstrip('/')}/**", settings.access) if is_url(folder) else _files_below(folder)
    files = sorted(filter(_names_files, below))
    return list(filter(_WDINFO.search, files)) or files


def _files_below(root: str, *, whole: bool = True) -> Iterator[str]:
    """The files at any depth in a local folder. With `whole`, a folder that cannot be read is an error."""
    if not os.path.isdir(root):  # noqa: PTH112 (it never raises)
        return
    for folder in walk(Path(root)):
        if isinstance(folder, Folder):
            yield from (with_slashes(folder.at(name)) for name in folder.files if not name.startswith("."))
        elif whole and folder.fault not in REMARKS:
            raise InputError(folder.reason)


def _names_files(location: str) -> bool:
    return bool(_TAR.search(location) or _WDINFO.search(with_slashes(location)))


def _is_file(location: str) -> bool:
    named = _names_files(location) or location.lower().endswith(".json")
    return named and (is_url(location) or not os.path.isdir(location))  # noqa: PTH112 (it never raises)
