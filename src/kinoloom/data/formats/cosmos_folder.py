"""Cosmos's local folders: `videos/`, with captions and each control in a folder of its own beside it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError, UnusableError
from kinoloom.core.files import entries_of
from kinoloom.data.formats.base import FileFormat
from kinoloom.data.formats.cosmos import captions, members
from kinoloom.data.formats.folder.listing import remarks_last, unused_files
from kinoloom.data.formats.folder.tree import Folder, walk
from kinoloom.data.index.captions import json_captions, read_caption
from kinoloom.data.index.clip import CONTROL, Caption, Clip, Stream, rejection
from kinoloom.data.index.remarks import PASSED_OVER, REMARKS, STOCK_CAPTION
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.controls import COSMOS_NAMES
from kinoloom.data.settings.rigs import RIGS, Camera
from kinoloom.io.media import VIDEO_SUFFIXES

_USUAL_CONTROLS = ("depth", "seg", "hdmap")
UNCAPTIONED = "a video"
_ALIKE = 0.8
"""The share of the clips that every folder must hold, to be taken for a camera."""


class CosmosFolderFormat(FileFormat):
    """A folder that has `videos/`, and beside it `captions/`, `metas/` or a control's folder."""

    name = "cosmos_folder"
    keys = ("caption_type", "rig", "cameras", "controls", "default_caption")
    order = 40

    def recognises(self, settings: DataSettings) -> bool:
        root = Path(settings.source)
        if not os.path.isdir(root / "videos"):  # noqa: PTH112 (pathlib raises for a folder that may not be read)
            return False
        if settings.rig:
            return True
        beside = [*filter(Path.is_dir, (root / "captions", root / "metas")), *_control_folders(root, settings).values()]
        if not beside or any(map(_holds_files, beside)):
            return bool(beside)
        # Empty folders say little, so the layout is taken for Cosmos's only where it leaves nothing out.
        return all(each.fault in REMARKS for each in _others(root, set(map(str, (root / "videos").iterdir())), beside))

    def clips(self, settings: DataSettings) -> Iterable[Clip]:
        root = Path(settings.source)
        controls = _control_folders(root, settings)
        clips = list(_multiview(root, controls, settings) if settings.rig else _single(root, controls, settings))
        named = {stream.location for clip in clips for stream in clip.streams}
        spare = set(settings.whole_rig) - set(settings.selected)
        unused = (
            folder / _folder_of(each, folder) for folder in (root / "videos", *controls.values()) for each in spare
        )
        return remarks_last([*clips, *_others(root, named, list(unused))])

    def identity(self, settings: DataSettings) -> list[Any]:
        others = set(self.keys) - {"caption_type", "cameras"}  # `members.identity` covers those two
        return [(members.identity(settings), settings.model_dump(include=others))]

    def implied_keys(self, source: str) -> dict[str, Any]:
        """`rig` and `cameras`, if the source has a folder for each camera.

        Folders that no built-in rig names could be anything, so they must be in Cosmos's layout and hold like clips.
        """
        try:
            entries = [path for path in entries_of(Path(source, "videos")) if not path.name.startswith(".")]
        except (OSError, ValueError):
            return {}
        readable = (path for path in entries if path.is_dir() and os.access(path, os.R_OK))
        held = {path.name.removeprefix("ftheta_"): {*names} for path in readable if (names := _videos(path))}
        if len(held) < 2 or _videos(Path(source, "videos")):
            return {}
        for rig in sorted(RIGS, key=lambda rig: len(RIGS[rig])):
            if len(cameras := [camera.name for camera in RIGS[rig] if camera.name in held]) == len(held):
                return {"rig": rig} | ({"cameras": cameras} if len(cameras) < len(RIGS[rig]) else {})
        alike = len(set.intersection(*held.values())) >= _ALIKE * len(set.union(*held.values()))
        if alike and self.recognises(DataSettings.parse({"source": source})):
            return {"rig": [{"name": name, "id": place} for place, name in enumerate(sorted(held))]}
        return {}


def _control_folders(root: Path, settings: DataSettings) -> dict[str, Path]:
    """The folder of each control that the source has, under our name or Cosmos's."""
    return {
        name: folder
        for name in settings.controls or _USUAL_CONTROLS
        for spelling in (COSMOS_NAMES.get(name, name), name)
        for folder in (root / f"control_input_{spelling}", root / spelling)
        if folder.is_dir()
    }


def _holds_files(folder: Path) -> bool:
    return any(name[0] != "." for _, _, names in os.walk(folder) for name in names)


def _others(root: Path, named: set[str], unused: list[Path]) -> Iterator[Clip]:
    """An entry for each file that the layout has no place for, and one for each of the `unused` folders."""
    stems = {Path(each).stem for each in named}
    for folder in walk(root):
        if isinstance(folder, Clip):
            yield folder
        elif Path(folder.path) in unused:
            yield rejection(folder.prefix, folder.path, PASSED_OVER, f"{folder.path} is not used by this recipe.")
        else:
            for each in unused_files(folder, named, stems):
                yield _stray(folder, each) if isinstance(each, str) else each


def _stray(folder: Folder, name: str) -> Clip:
    top = folder.prefix.partition("/")[0]
    if top.startswith("control_input_") or top in _USUAL_CONTROLS:
        return folder.passed_over(name, "is a control that no clip or recipe asks for.")
    rest = "has no place in a Cosmos folder, whose clips are the videos in videos/; move it, or give it its own source."
    return folder.rejected(name, "outside the layout", rest)


def _videos(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir() if path.suffix.lower() in VIDEO_SUFFIXES)
    return sorted(name for name in names if not name.startswith("."))


def _single(root: Path, controls: dict[str, Path], settings: DataSettings) -> Iterator[Clip]:
    """The clips of a source with one camera, whose videos are directly in `videos/`."""
    names = _videos(root / "videos")
    if not names and any(path.is_dir() for path in (root / "videos").iterdir()):
        raise InputError(
            f"{root / 'videos'} holds folders and no videos; if each is a camera, set `rig` to {', '.join(RIGS)} "
            "or a list of your own."
        )
    folders = [root / "captions", root / "metas", root / "videos"]
    for name in names:
        streams = (Stream(str(root / "videos" / name)), *_controls(controls, name, ""))
        try:
            found = _captions([folder / name for folder in folders], settings)
        except UnusableError as error:
            yield Clip(name, streams, fault=error.kind, reason=error.message)
        else:
            if not found and not settings.default_caption:
                found = (Caption(UNCAPTIONED),)
                yield rejection(name, streams[0].location, STOCK_CAPTION, UNCAPTIONED)
            yield Clip(name, streams, found)


def _multiview(root: Path, controls: dict[str, Path], settings: DataSettings) -> Iterator[Clip]:
    """The clips of a rig. Each camera has a folder in `videos/`, and files of one name make a clip."""
    folders = {camera.name: _folder_of(camera, root / "videos") for camera in settings.selected}
    for view, folder in folders.items():
        if not (root / "videos" / folder).is_dir():
            raise InputError(f"{root / 'videos'} has no folder for {view}; add it, or leave it out of `cameras`.")
    held = {view: set(_videos(root / "videos" / folder)) for view, folder in folders.items()}
    # The caption of the rig's first camera serves the views that have none of their own.
    captioned = {**folders, "": _folder_of(min(settings.whole_rig, key=lambda each: each.id), root / "captions")}
    for name in sorted(set().union(*held.values())):
        streams = [Stream(str(root / "videos" / folder / name), view=view) for view, folder in folders.items()]
        streams += [each for view, folder in folders.items() for each in _controls(controls, f"{folder}/{name}", view)]
        try:
            if lacking := [view for view in folders if name not in held[view]]:
                raise UnusableError("missing view", f"{name} has no video from {', '.join(lacking)}; add it.")
            found = [
                replace(caption, view=view)
                for view, folder in captioned.items()
                for caption in _captions([root / "captions" / folder / name], settings)
            ]
        except UnusableError as error:
            yield Clip(name, tuple(streams), fault=error.kind, reason=error.message)
        else:
            yield Clip(name, tuple(streams), tuple(found))


def _folder_of(camera: Camera, parent: Path) -> str:
    return f"ftheta_{camera.name}" if (parent / f"ftheta_{camera.name}").is_dir() else camera.name


def _controls(folders: dict[str, Path], name: str, view: str) -> Iterator[Stream]:
    for control, folder in folders.items():
        if (folder / name).exists():
            yield Stream(str(folder / name), CONTROL, control, view)


def _captions(places: list[Path], settings: DataSettings) -> tuple[Caption, ...]:
    """A video's captions, from the first of some places that has any in a `.json`, `.txt` or `.caption` of its name."""
    documents = {}
    for video in places:
        if (path := video.with_suffix(".json")).is_file():
            documents[path] = document = captions.parse(path, str(path))
            if captions.has_windows(document) and not settings.rig:
                return captions.of_video(document, settings.caption_type, str(path))
            if found := captions.of_whole_clip(document):
                return found
        for path in filter(Path.is_file, (video.with_suffix(".txt"), video.with_suffix(".caption"))):
            if found := read_caption(path):
                return found
    for path, document in documents.items():
        if found := json_captions(document, any_style=path.parent.name not in ("metas", "videos")):
            return found
    if unread := [path for path, document in documents.items() if not _is_blank(document)]:
        forms = '{"caption": text} or {captioner: {style: text}}'
        raise UnusableError("unreadable captions", f"{unread[0]} holds no caption that is understood; write {forms}.")
    return ()


def _is_blank(document: Any) -> bool:
    return not any(document.values() if isinstance(document, dict) else [document])
