"""A folder's captions: files named like its clips, and lists that caption many clips at once."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from posixpath import splitext
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.data.formats.folder.tree import Folder, is_media
from kinoloom.data.formats.manifest.cells import captions_in, resolve
from kinoloom.data.index.clip import Caption
from kinoloom.io.documents import read_json
from kinoloom.io.text import read_text

_BY_NAME = "captions.json"
_TEXT_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
_FILE_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")


@dataclass
class ListedCaptions:
    """What the lists in one folder say of the clips at and below it."""

    files: list[str] = field(default_factory=list)
    """The names of the lists."""
    captions: dict[str, list[Any]] = field(default_factory=dict)
    """By a clip's path, its captions as they are written."""
    fault: UnusableError | None = None
    """Why the lists cannot be read. It rejects only the clips that have no caption of their own."""

    def of(self, path: str) -> tuple[Caption, ...]:
        if self.fault:
            raise UnusableError(self.fault.kind, self.fault.message)
        try:
            return captions_in(self.captions.get(path, []))
        except UnusableError as error:
            raise UnusableError(error.kind, f"its entry in {self.files[0]} {error}") from None


def folder_captions(folder: Folder) -> ListedCaptions | None:
    """A folder's `captions.json`, as diffusion-pipe has it, or its `prompts.txt` and `videos.txt`, as finetrainers."""
    names = {name.lower(): name for name in folder.files if name.lower() in (_BY_NAME, *_TEXT_LISTS, *_FILE_LISTS)}
    stems = {splitext(name)[0].lower() for name in folder.files if is_media(name)} if names else set()
    free = {key: name for key, name in names.items() if splitext(key)[0] not in stems}  # video.txt may be video.mp4's
    lists = [next((free[key] for key in kind if key in free), "") for kind in (_TEXT_LISTS, _FILE_LISTS)]
    if _BY_NAME not in free and not all(lists):
        return None
    listed = ListedCaptions([free[_BY_NAME]] if _BY_NAME in free else lists)
    try:
        paths = [regular_file(folder.at(name)) for name in listed.files]
        for name, written in _by_name(*paths) if _BY_NAME in free else _by_line(*paths):
            texts = written if isinstance(written, list) else [written]
            listed.captions.setdefault(resolve(name, [folder.path]), []).extend(texts)
    except UnusableError as error:
        listed.fault = error
    return listed


def sidecars(folder: Folder, media: Sequence[str], ending: str) -> tuple[dict[str, str], set[str]]:
    """The file with some ending that captions each media file, where there is one, and the names of those left over.

    `a.mp4.txt` captions one file, and `a.txt` every file of that stem. A caption that matches no file exactly may
    match one whose name differs in case or in how its accents are stored.
    """
    end = -len(ending)
    texts = {name[:end]: name for name in folder.files if name[0] != "." and name[end:].lower() == ending.lower()}
    if not texts:
        return {}, set()
    exact = {name: texts.get(name) or texts.get(splitext(name)[0]) for name in media}
    left = set(texts.values()) - set(exact.values())
    loose = {_normalised(stem): name for stem, name in texts.items() if name in left}
    found = {name: text for name in media if (text := exact[name] or loose.get(_normalised(splitext(name)[0])))}
    return found, left - set(found.values())


def regular_file(path: str) -> str:
    """The path, unless it is a broken link or a pipe, which would take for ever to open."""
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        raise UnusableError("unreadable", f"{path} is a broken link or not a file; replace it.")
    return path


def _by_name(path: str) -> list[tuple[str, Any]]:
    document = read_json(path, path)
    if not isinstance(document, dict):
        remedy = "if it is a list of rows, make it the source"
        raise UnusableError("unreadable", f"{path} is not an object from file names to captions; {remedy}.")
    return list(document.items())


def _by_line(texts: str, files: str) -> list[tuple[str, Any]]:
    """Each line of one list with the same line of the other. Blank lines count only if the lists then match."""
    whole = [[line.strip() for line in read_text(path).rstrip().split("\n")] for path in (files, texts)]
    names, lines = filled = [list(filter(None, each)) for each in whole]
    for first, second in (filled, whole):
        if len(first) == len(second):
            return [(name, line) for name, line in zip(first, second, strict=True) if name]
    raise UnusableError(
        "unreadable", f"{texts} has {len(lines):,} lines and {files} has {len(names):,}; give each file one line."
    )


def _normalised(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()
