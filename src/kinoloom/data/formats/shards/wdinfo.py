"""Cosmos's `wdinfo.json`, which lists the shards of one set, and catalogues, which name lists of sets."""

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from kinoloom.core.errors import InputError
from kinoloom.core.files import with_slashes
from kinoloom.core.settings import Settings, is_url
from kinoloom.core.settings.faults import refusal
from kinoloom.data.formats.cosmos.keys import keys_of
from kinoloom.data.formats.shards.shard import ShardSet
from kinoloom.data.index.clip import Clip, rejection
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.shards import KeyNames, Name
from kinoloom.io import storage
from kinoloom.io.documents import read_json

_RESOLUTION = re.compile(r"(?:^|/)resolution_(lt_|gt_)?(\d{1,9})(?!\d)")
_LEAST = {"gt720p": 720, "gt1080p": 1080}


def _below(path: str) -> str:
    if (".." in path and ".." in path.split("/")) or "\0" in path:
        raise ValueError("a path may not lead out of its folder")
    return path


class _Wdinfo(Settings):
    model_config = ConfigDict(extra="ignore")

    root: Annotated[str, Field(max_length=4096), AfterValidator(_below)]
    data_list: list[Annotated[Name, AfterValidator(_below)]]
    total_key_count: int | None = None


class Entry(Settings):
    """One data set in a catalogue."""

    wdinfo: Annotated[tuple[Name, ...], Field(min_length=1)]
    shard_keys: KeyNames | None = None


def read_entry(catalogue: str, name: str) -> Entry:
    entries = _read_object(catalogue)
    if name not in entries:
        raise InputError(f"The catalogue {catalogue} has no data set {name!r}; choose from {', '.join(entries)}.")
    return Entry.checked(entries[name], f"{catalogue}, data set {name!r}")


def list_set(location: str, settings: DataSettings, chosen: KeyNames | None) -> ShardSet | Clip:
    """The shards of a set, or one rejection for all of it if the resolution filter leaves it out."""
    wdinfo = _read_wdinfo(location)
    root = re.sub(r"^\w+://[^/]*", "", wdinfo.root).strip("/")
    if not _passes(location, root, settings.resolution_filter):
        samples = "samples" if wdinfo.total_key_count is None else f"{wdinfo.total_key_count:,} samples"
        reason = f"The {samples} of {location} are below {settings.resolution_filter}; lower resolution_filter."
        return rejection(root, location, "resolution filter", reason)
    if not wdinfo.data_list:
        return ShardSet((), {})
    keys = _keys(settings, chosen)
    folder = _find_root(location, root, f"{next(iter(keys.values()))}/{wdinfo.data_list[0]}", settings)
    stated = re.sub(r"^\w+://[^/]*/?", "", wdinfo.root)
    return ShardSet(wdinfo.data_list, {key: f"{folder}/{stored}/" for key, stored in keys.items()}, stated)


def _read_wdinfo(location: str) -> _Wdinfo:
    try:
        return _Wdinfo.model_validate(_read_object(location))  # `checked` would copy a million names twice
    except ValidationError as error:
        raise refusal(error, location, _Wdinfo) from None


def _read_object(location: str) -> dict[str, Any]:
    document = read_json(storage.read_bytes(location), location)
    if not isinstance(document, dict):
        raise InputError(f"{location} is not a JSON object, as a wdinfo or a catalogue is; correct it.")
    return document


def _passes(location: str, root: str, choice: str) -> bool:
    """Whether the resolution in a set's path passes `resolution_filter`."""
    if choice not in _LEAST:
        return True
    labels = _RESOLUTION.findall(root) or _RESOLUTION.findall(location)
    if not labels:
        raise InputError(f"{location} has no folder such as resolution_720 to filter by; remove resolution_filter.")
    bound, lines = labels[-1]
    return bound != "lt_" and int(lines) >= _LEAST[choice]


def _keys(settings: DataSettings, chosen: KeyNames | None) -> dict[str, str]:
    """For each key to read, the folder that its tars are in."""
    known = keys_of(settings)
    usual = known.usual
    if isinstance(chosen, tuple):
        keys = {key: key for key in chosen if known.wanted(key)}
        if not keys:
            raise InputError(f"shard_keys has none of the keys that this recipe reads; add {', '.join(usual)}.")
        return keys
    return {key: (chosen or {}).get(key, key) for key in usual}


def _find_root(location: str, root: str, first_tar: str, settings: DataSettings) -> str:
    """The folder that a wdinfo's `root` is now in. Sets get copied, so the bucket written in it is not trusted."""
    if settings.shard_base:
        return storage.register(posixpath.join(with_slashes(settings.shard_base), root).rstrip("/"), settings.access)
    places = list(dict.fromkeys(_candidates(location, root)))
    for place in places:
        try:
            storage.version(f"{storage.register_like(place, location)}/{first_tar}")
        except storage.MissingError:
            continue
        return place
    raise storage.MissingError(
        f"{places[0]}/{first_tar}, which {location} lists, does not exist; "
        "set `shard_base` to the place that its root is below, `shard_keys` to the keys that it has, or `rig` if it "
        "has several cameras."
    )


def _candidates(location: str, root: str) -> Iterator[str]:
    """The places where `root` may be, likeliest first, as a store may answer a wrong guess with a denial."""
    parts = location.split("/")[:-1]
    folders = ["/".join(parts[:end]) for end in range(len(parts), 2 if is_url(location) else 0, -1)]
    yield from (folder for folder in folders if root and folder.endswith(f"/{root}"))
    above = folders[::-1] if is_url(location) else folders
    below = [posixpath.join(folder or "/", root).rstrip("/") for folder in above]
    yield from (place for place in below if is_url(place) or os.path.isdir(place))  # noqa: PTH112 (it never raises)
    yield folders[0]
