"""Walking a tree of folders, and telling which of its files are media."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext

from kinoloom.core.errors import UnusableError
from kinoloom.data.index.clip import Clip, rejection
from kinoloom.data.index.remarks import PASSED_OVER
from kinoloom.io.documents import MAX_NESTING
from kinoloom.io.media import AUDIO_SUFFIXES, MEDIA_SUFFIXES, NO_PICTURE
from kinoloom.io.text import read_bytes

_SYSTEM_FOLDERS = frozenset(
    {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
)
# Files that a person would count as media. They are listed, so that their absence from training is no surprise.
_REFUSED = {
    suffix: refusal
    for suffixes, refusal in {
        " ".join(AUDIO_SUFFIXES): (
            NO_PICTURE,
            "is a sound file; to use it, name it as its video is named and set audio = true.",
        ),
        ".m3u .m3u8 .mpd": ("playlist", "is a playlist, and what it names is never opened; join its parts as MP4."),
        ".braw .mjpeg .mjpg .r3d .rm .rmvb .swf .wtv": ("unknown format", "is not read; convert it to MP4."),
        ".arw .cr2 .cr3 .dds .dng .dpx .exr .hdr .ico .j2k .jp2 .jxl .nef .orf .pcx .psd .qoi .raf .rw2 .svg .tga": (
            "unknown format",
            "is not read; convert it to PNG.",
        ),
    }.items()
    for suffix in suffixes.split()
}
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".tmp")
_MEDIA_START = re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....(AVI |WEBP)|\x89PNG|\xff\xd8\xff|GIF8[79]a", re.DOTALL)
"""How the commonest videos and images begin. A download may have lost its extension."""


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
        """List a folder in name order."""
        try:
            with os.scandir(path) as found:
                entries = sorted(found, key=lambda each: each.name)
        except OSError as error:
            raise UnusableError(
                "unreadable folder", f"{path} cannot be listed ({error.strerror}); check its permissions."
            ) from None
        files = [entry.name for entry in entries if not _is_folder(entry)]
        return cls(path, prefix, files, list(filter(_is_folder, entries)))

    def at(self, name: str) -> str:
        return f"{self.path.rstrip(os.sep)}{os.sep}{name}"

    def rejected(self, name: str, fault: str, rest: str) -> Clip:
        """The rejection of a file here. `rest` continues a sentence that begins with its path."""
        return rejection(self.prefix + name, self.at(name), fault, f"{self.at(name)} {rest}")

    def passed_over(self, name: str, rest: str) -> Clip:
        """The remark on a file or folder here that is not read."""
        return self.rejected(name, PASSED_OVER, rest)

    def refusal(self, name: str) -> Clip | None:
        """The entry of a file here, if its name alone keeps it from being a clip."""
        suffix = splitext(name)[1].lower()
        if not is_media(name):
            if _MEDIA_START.match(_start(self.at(name))):
                return self.rejected(name, "misnamed", "is a video or image; to use it, give it its usual extension.")
            return self.passed_over(name, "is not named like a video or image.")
        if name[0] == ".":
            return self.rejected(
                name, "hidden", "is a hidden file; to use it, take the dot from the start of its name."
            )
        if suffix in _UNFINISHED:
            return self.rejected(name, "truncated", "is an unfinished download or copy; finish or remove it.")
        return None if suffix in MEDIA_SUFFIXES else self.rejected(name, *_REFUSED[suffix])


def is_media(name: str) -> bool:
    """Whether a person would take a file for media by its name. macOS keeps a file's attributes under `._` and it."""
    stem, suffix = splitext(name.lower())
    known = suffix in MEDIA_SUFFIXES or suffix in _REFUSED or (suffix in _UNFINISHED and is_media(stem))
    return known and not name.startswith("._")


def is_binary(path: str) -> bool:
    """Whether a file starts with control bytes that no text has, unless a byte-order mark says it is UTF-16."""
    return bool(re.match(rb"(?!\xff\xfe|\xfe\xff).*[\x01-\x08]", _start(path), re.DOTALL))


def walk(root: Path) -> Iterator[Folder | Clip]:
    """Each folder at or below `root` once, or an entry that says why it is not read.

    Links are followed last, so that a folder that is also linked to keeps its own name.
    """
    waiting, seen = deque([(str(root), "")]), set()
    while waiting:
        path, prefix = waiting.popleft()
        real = Path(os.path.realpath(path))
        if real in seen:
            continue
        if prefix and _leads_back(real, path, root):
            yield rejection(prefix, path, PASSED_OVER, f"{path} is a link to a folder above it.")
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
        yield folder
        below = []
        for each in folder.subfolders:
            if kind := _unread_kind(each, folder):
                yield folder.passed_over(f"{each.name}/", f"is {kind}; to use its clips, make it a source of its own.")
            else:
                below.append((each.is_symlink(), (each.path, f"{prefix}{each.name}/")))
        waiting.extendleft(place for link, place in reversed(below) if not link)
        waiting.extend(place for link, place in below if link)


def _unread_kind(entry: os.DirEntry[str], parent: Folder) -> str | None:
    """What a folder is, if it holds no training data: a run's samples, for one, must never be trained on."""
    if entry.name[0] == "." or entry.name.lower() in _SYSTEM_FOLDERS:
        return "a hidden or system folder"
    if all(os.path.exists(f"{entry.path}{os.sep}{name}") for name in ("run.json", "recipe.toml")):  # noqa: PTH110
        return "a run's folder"
    owner = {"checkpoints": "recipe.toml", "samples": "run.json"}.get(entry.name)
    return "a run's output" if owner and {owner, "recipe.toml"} <= set(parent.files) else None


def _leads_back(real: Path, path: str, root: Path) -> bool:
    """Whether a link points to a folder above itself or above the source, which would bring in unrelated files."""
    link = Path(path)
    return link.is_symlink() and any(each.resolve().is_relative_to(real) for each in (link.parent, root))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _start(path: str) -> bytes:
    """The first bytes of a file, or none if it cannot be read."""
    with suppress(UnusableError):
        return read_bytes(path, 32) if os.path.isfile(path) else b""  # noqa: PTH113 (it never raises)
    return b""
