"""Listing a tree of folders, so that every file in it is a clip, a caption, a rejection or a remark."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.data.formats.folder.captions import ListedCaptions, folder_captions, regular_file, sidecars
from kinoloom.data.formats.folder.tree import Folder, is_media, walk
from kinoloom.data.formats.manifest.rows import list_manifest, unique
from kinoloom.data.index.captions import SIDECARS, read_caption, read_sidecar
from kinoloom.data.index.clip import Caption, Clip, Stream, rejection
from kinoloom.data.index.remarks import ORPHAN, REMARKS
from kinoloom.data.settings.source import Column
from kinoloom.io.console import warn

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_T = TypeVar("_T")


def list_folder(root: Path, mapping: Mapping[Column, str]) -> list[Clip]:
    """The clips at and below `root`. A metadata table or a list of captions serves its own folder and all below it."""
    clips: list[Clip] = []
    tables: dict[str, str] = {}  # both by the prefix of the folder that holds each
    lists: dict[str, ListedCaptions] = {}
    named: set[str] = set()
    tars: list[str] = []
    for folder in walk(root):
        if isinstance(folder, Clip):
            clips.append(folder)
            continue
        tars += (folder.at(name) for name in folder.files if name.lower().endswith(".tar"))
        if (table := next((name for name in folder.files if name.lower() in _METADATA), None)) and (
            rows := _rows(folder, table, mapping)
        ):
            tables[folder.prefix] = folder.at(table)
            named.update([folder.at(table)], (stream.location for clip in rows for stream in clip.streams))
            clips += rows
        if table := _nearest(tables, folder):
            clips += _without_rows(folder, table, named)
            continue
        if listed := folder_captions(folder):
            lists[folder.prefix] = listed
            clips += _listed_orphans(folder, listed)
            folder = replace(folder, files=[name for name in folder.files if name not in listed.files])
        clips += clips_in(folder, listed=_nearest(lists, folder))
    if tars:
        warn(f"{root} has loose clips, so {tars[0]} and any other tars are not read; make them a source of their own.")
    return remarks_last(clips)


def clips_in(folder: Folder, endings: Sequence[str] = (), listed: ListedCaptions | None = None) -> Iterator[Clip]:
    """A clip for each media file in one folder, and then an entry for each file that is left.

    A clip's captions are those of the first file beside it that has any, or else those `listed`. Files with `endings`
    are plain text, and take the place of the usual ones.
    """
    media = list(filter(is_media, folder.files))
    read = read_caption if endings else read_sidecar
    matches = [sidecars(folder, media, ending) for ending in endings or SIDECARS]
    left = set(folder.files).difference(media)

    def captions(name: str) -> tuple[Caption, ...]:
        for text in (found[name] for found, _ in matches if name in found):
            if own := read(regular_file(folder.at(text))):
                left.discard(text)
                return own
        return listed.of(folder.at(name)) if listed else ()

    for name in media:
        try:
            yield folder.refusal(name) or Clip(folder.prefix + name, (Stream(folder.at(name)),), captions(name))
        except UnusableError as error:
            yield folder.rejected(name, "unusable caption", f"cannot use its caption: {error}")
    texts, orphans = matches[0]
    for name in sorted(left.difference(texts.values())):
        if name in orphans:
            yield folder.rejected(name, ORPHAN, "is a caption with no clip of that name; rename or remove it.")
        elif entry := folder.refusal(name):
            yield entry


def remarks_last(clips: list[Clip]) -> list[Clip]:
    """The clips with distinct ids, and with the remarks at the end, where they take no clip's id."""
    return unique(sorted(clips, key=lambda clip: clip.fault in REMARKS))


def _nearest(by_prefix: Mapping[str, _T], folder: Folder) -> _T | None:
    """The value of a folder, or else of the nearest one above it that has one."""
    above = (folder.prefix[:end] for end in range(len(folder.prefix), -1, -1))
    return next((by_prefix[prefix] for prefix in above if prefix in by_prefix), None)


def _listed_orphans(folder: Folder, listed: ListedCaptions) -> Iterator[Clip]:
    """A remark for each file that a list names, but that is not there or is not in the folder."""
    for path in listed.captions:
        if not (path.startswith(folder.at("")) and os.path.isfile(path)):  # noqa: PTH113 (it never raises)
            reason = f"{folder.at(listed.files[-1])} names {path}, which is no file below it; correct the path."
            yield rejection(f"{folder.prefix}{listed.files[-1]} ({Path(path).name})", path, ORPHAN, reason)


def _rows(folder: Folder, table: str, mapping: Mapping[Column, str]) -> list[Clip]:
    """The clips of a metadata table. If it cannot be read and the folder has .txt captions, there are none."""
    try:
        return [replace(clip, id=folder.prefix + clip.id) for clip in list_manifest(folder.at(table), mapping)]
    except InputError as error:
        if not any(clip.captions for clip in clips_in(folder)):
            raise
        warn(f"{error} The .txt captions beside it are used instead.")
        return []


def _without_rows(folder: Folder, table: str, named: set[str]) -> Iterator[Clip]:
    """An entry for each file that no row of the metadata table names."""
    if folder.path in named:  # a row names it as a folder of frames
        return
    for name in (name for name in folder.files if folder.at(name) not in named):
        if is_media(name):
            yield folder.rejected(name, "not in the metadata", f"has no row in {table}; add one.")
        elif not name.lower().endswith(SIDECARS) and (entry := folder.refusal(name)):
            yield entry
