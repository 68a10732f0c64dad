"""Listing a tree of folders, so that every file in it is a clip, a caption, a rejection or a remark."""

import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from posixpath import splitext
from typing import TypeVar

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.data.formats.folder.captions import ListedCaptions, folder_captions, regular_file, sidecars
from kinoloom.data.formats.folder.tree import Folder, is_binary, is_media, walk
from kinoloom.data.formats.manifest.rows import list_manifest, unique
from kinoloom.data.index.captions import SIDECARS, read_caption, read_sidecar
from kinoloom.data.index.clip import Caption, Clip, Stream, rejection
from kinoloom.data.index.remarks import ORPHAN, REMARKS
from kinoloom.data.settings.source import Column
from kinoloom.io.console import warn
from kinoloom.io.media import frame_files

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_NO_CLIP = "is a caption with no clip of that name; rename or remove it."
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
    if mapping and not tables:
        warn(f"`columns` has no effect, as {root} holds no {_METADATA[0]} or other such table; remove the key.")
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
            left.discard(text)  # if it cannot be read, its clip's rejection names it
            if own := read(regular_file(folder.at(text))):
                return own
            left.add(text)
        return listed.of(folder.at(name)) if listed else ()

    for name in media:
        try:
            yield folder.refusal(name) or Clip(folder.prefix + name, (Stream(folder.at(name)),), captions(name))
        except UnusableError as error:
            yield folder.rejected(name, "unusable caption", f"cannot use its caption: {error}")
    beside = {text for found, _ in matches for text in found.values()}
    orphans = {name for _, unmatched in matches for name in unmatched if not name.lower().endswith(".json")}
    for name in sorted(left):
        if name in orphans:
            yield folder.rejected(name, ORPHAN, _NO_CLIP)
        elif name in beside:
            yield folder.passed_over(name, "is blank, holds no caption that is understood, or gives way to another.")
        elif entry := folder.refusal(name):
            yield entry


def unused_files(folder: Folder, used: Container[str], stems: Container[str]) -> Iterator[str | Clip]:
    """The name of each media file in a folder whose path is not `used`, and an entry for each other such file.

    Captions are left out if they have one of the `stems` of the clips.
    """
    for name in (name for name in folder.files if folder.at(name) not in used):
        stem, suffix = splitext(name)
        if suffix.lower() not in SIDECARS:
            yield folder.refusal(name) or name
        elif stem not in stems:
            yield folder.passed_over(name, "captions no clip.")
        elif is_binary(folder.at(name)):
            yield folder.passed_over(name, "is named like a caption, but is not text.")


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
        named.update(map(str, frame_files(Path(folder.path))))
    for each in unused_files(folder, named, {splitext(name)[0] for name in folder.files if is_media(name)}):
        if isinstance(each, str):
            yield folder.rejected(each, "not in the metadata", f"has no row in {table}; add one.")
        else:
            yield each
