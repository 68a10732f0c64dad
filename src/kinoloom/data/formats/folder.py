"""A folder of videos and images, captioned by text files of the same name or by a Hugging Face metadata table."""

import os
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import splitext

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.settings import is_url
from kinoloom.data.formats.base import FileFormat
from kinoloom.data.formats.manifest.rows import list_manifest, unique
from kinoloom.data.index.captions import read_caption
from kinoloom.data.index.clip import Clip, Stream, rejection
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.source import Column
from kinoloom.io.console import warn
from kinoloom.io.documents import MAX_NESTING
from kinoloom.io.media import MEDIA_SUFFIXES

ORPHAN = "caption with no clip"
"""The fault of an entry that stands for a caption file. Such entries come last, and are not counted as clips."""

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
)
# Files that a person would count as media. They are listed, so that their absence from training is no surprise.
_REFUSED = {
    suffix: refusal
    for suffixes, refusal in {
        ".aac .aiff .flac .m4a .mp3 .ogg .opus .wav .wma": ("no video stream", "is a sound file; remove it."),
        ".m3u .m3u8 .mpd": ("playlist", "is a playlist, and what it names is never opened; join its parts as MP4."),
        ".3g2 .asf .braw .divx .f4v .m2v .qt .r3d .rm .rmvb .swf": (
            "unknown format",
            "is not read; convert it to MP4.",
        ),
        ".arw .cr2 .cr3 .dng .dpx .exr .jp2 .jxl .nef .orf .psd .raf .rw2 .svg .tga": (
            "unknown format",
            "is not read; convert it to PNG.",
        ),
    }.items()
    for suffix in suffixes.split()
}
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".tmp")


class FolderFormat(FileFormat):
    """A folder with all that is below it, or a single video or image. It takes any folder, so it is asked last."""

    name = "folder"
    keys = ("columns",)
    order = 60

    def recognises(self, settings: DataSettings) -> bool:
        source = settings.source
        if is_url(source) or not os.path.exists(source):  # noqa: PTH110 (it never raises)
            return False
        return Path(source).is_dir() or Path(source).suffix.lower() in MEDIA_SUFFIXES

    def clips(self, settings: DataSettings) -> list[Clip]:
        path = Path(settings.source)
        if path.is_dir():
            return _list_folder(path, settings.columns)
        texts = [name for name in Folder.read(str(path.parent)).files if name.lower().endswith(".txt")]
        alone = Folder(str(path.parent), "", [path.name, *texts], [])
        return [clip for clip in alone.clips() if clip.id == path.name]


@dataclass(frozen=True)
class Folder:
    """The names in one folder."""

    path: str
    prefix: str
    """The path below the source, with which the ids of its clips begin."""
    files: list[str]
    subfolders: list[os.DirEntry[str]]

    @classmethod
    def read(cls, path: str, prefix: str = "") -> "Folder":
        """List a folder in name order, without hidden folders or those that operating systems leave."""
        try:
            with os.scandir(path) as found:
                entries = sorted((each for each in found if each.name[:2] != "._"), key=lambda each: each.name)
        except OSError as error:
            raise UnusableError(
                "unreadable folder", f"{path} cannot be listed ({error.strerror}); check its permissions."
            ) from None
        files, subfolders = [], []
        for entry in entries:
            if not _is_folder(entry):
                files.append(entry.name)
            elif entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FOLDERS:
                subfolders.append(entry)
        return cls(path, prefix, files, subfolders)

    def at(self, name: str) -> str:
        return f"{self.path.rstrip(os.sep)}{os.sep}{name}"

    def clips(self, ending: str = ".txt") -> Iterator[Clip]:
        """A clip for each media file here, with its caption, and then a rejection for each caption left over."""
        media = [name for name in self.files if _is_media(name)]
        end = -len(ending)
        texts = {name[:end]: name for name in self.files if name[0] != "." and name[end:].lower() == ending.lower()}
        # `a.mp4.txt` captions one file, and `a.txt` every file of that stem. A caption that matches no file exactly
        # may match one whose name differs in case or in how its accents are stored.
        exact = {name: texts.get(name) or texts.get(splitext(name)[0]) for name in media}
        left = set(texts.values()) - set(exact.values())
        loose = {_normalised(stem): name for stem, name in texts.items() if name in left}
        for name in media:
            text = exact[name] or loose.get(_normalised(splitext(name)[0]), "")
            left.discard(text)
            yield self._clip(name, text)
        for name in sorted(left):
            yield self.rejected(name, ORPHAN, "is a caption with no clip of that name; rename or remove it.")

    def rejected(self, name: str, fault: str, rest: str) -> Clip:
        """The rejection of a file here. `rest` continues a sentence that begins with its path."""
        return rejection(self.prefix + name, self.at(name), fault, f"{self.at(name)} {rest}")

    def _clip(self, name: str, text: str) -> Clip:
        suffix = splitext(name)[1].lower()
        if name[0] == ".":
            return self.rejected(
                name, "hidden", "is a hidden file; to use it, take the dot from the start of its name."
            )
        if suffix in _UNFINISHED:
            return self.rejected(name, "truncated", "is an unfinished download or copy; finish or remove it.")
        if suffix not in MEDIA_SUFFIXES:
            return self.rejected(name, *_REFUSED[suffix])
        try:
            if text and not os.path.isfile(self.at(text)):  # noqa: PTH113 (opening a pipe would wait for ever)
                raise UnusableError("unreadable", f"{self.at(text)} is a broken link or not a file; replace it.")
            return Clip(self.prefix + name, (Stream(self.at(name)),), read_caption(self.at(text)) if text else ())
        except UnusableError as error:
            return self.rejected(name, "unusable caption", f"cannot use its caption: {error}")


def _list_folder(root: Path, mapping: Mapping[Column, str]) -> list[Clip]:
    """The clips at and below `root`. A metadata table lists those of its own folder and of all below it."""
    clips: list[Clip] = []
    tables: dict[str, str] = {}  # by the prefix of the folders that each describes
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
            named.update(stream.location for clip in rows for stream in clip.streams)
            clips += rows
        above = (folder.prefix[:end] for end in range(len(folder.prefix), -1, -1))
        if table := next((tables[prefix] for prefix in above if prefix in tables), None):
            clips += _without_rows(folder, table, named)
        else:
            clips += folder.clips()
    if tars:
        warn(f"{root} has loose clips, so {tars[0]} and any other tars are not read; make them a source of their own.")
    return orphans_last(clips)


def orphans_last(clips: list[Clip]) -> list[Clip]:
    """The clips with distinct ids, and with the entries for captions that have no clip at the end."""
    return unique(sorted(clips, key=lambda clip: clip.fault == ORPHAN))


def _rows(folder: Folder, table: str, mapping: Mapping[Column, str]) -> list[Clip]:
    """The clips of a metadata table. If it cannot be read and the folder has .txt captions, there are none."""
    try:
        return [replace(clip, id=folder.prefix + clip.id) for clip in list_manifest(folder.at(table), mapping)]
    except InputError as error:
        if not any(clip.captions for clip in folder.clips()):
            raise
        warn(f"{error} The .txt captions beside it are used instead.")
        return []


def _without_rows(folder: Folder, table: str, named: set[str]) -> Iterator[Clip]:
    """A rejection for each media file that no row of the metadata table names."""
    if folder.path in named:  # a row names it as a folder of frames
        return
    for name in folder.files:
        if _is_media(name) and folder.at(name) not in named:
            yield folder.rejected(name, "not in the metadata", f"has no row in {table}; add one.")


def walk(root: Path) -> Iterator[Folder | Clip]:
    """Each folder at or below `root` once, or its rejection if it cannot be listed.

    Links are followed last, so that a folder that is also linked to keeps its own name.
    """
    waiting, seen = deque([(str(root), "")]), set()
    while waiting:
        path, prefix = waiting.popleft()
        real = Path(os.path.realpath(path))
        if real in seen or (prefix and _leads_back(real, path, root)):
            continue
        seen.add(real)
        try:
            if prefix.count("/") > MAX_NESTING:
                raise UnusableError("too deep", f"{path} is over the limit of {MAX_NESTING} folders down; move it up.")
            folder = Folder.read(path, prefix)
        except UnusableError as error:
            if not prefix:
                raise
            yield rejection(prefix, path, error.kind, error.message)
            continue
        if "recipe.toml" in folder.files and any(each.name == "checkpoints" for each in folder.subfolders):
            continue  # a run's samples are not training data
        yield folder
        below = [(each.is_symlink(), (each.path, f"{prefix}{each.name}/")) for each in folder.subfolders]
        waiting.extendleft(place for link, place in reversed(below) if not link)
        waiting.extend(place for link, place in below if link)


def _leads_back(real: Path, path: str, root: Path) -> bool:
    """Whether a link points to a folder above itself or above the source, which would bring in unrelated files."""
    link = Path(path)
    return link.is_symlink() and any(each.resolve().is_relative_to(real) for each in (link.parent, root))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _is_media(name: str) -> bool:
    stem, suffix = splitext(name.lower())
    return suffix in MEDIA_SUFFIXES or suffix in _REFUSED or (suffix in _UNFINISHED and _is_media(stem))


def _normalised(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()
