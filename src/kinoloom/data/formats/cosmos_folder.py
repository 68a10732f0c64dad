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
from kinoloom.data.index.captions import read_caption
from kinoloom.data.index.clip import CONTROL, Caption, Clip, Stream
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.controls import COSMOS_NAMES
from kinoloom.data.settings.rigs import RIGS, Camera
from kinoloom.io.media import VIDEO_SUFFIXES

_USUAL_CONTROLS = ("depth", "seg", "hdmap")
_UNCAPTIONED = "a video"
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
        beside = any((root / name).is_dir() for name in ("captions", "metas"))
        return beside or bool(settings.rig or _control_folders(root, settings))

    def clips(self, settings: DataSettings) -> Iterable[Clip]:
        root = Path(settings.source)
        controls = _control_folders(root, settings)
        return _multiview(root, controls, settings) if settings.rig else _single(root, controls, settings)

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
            found = next(filter(None, (_captions(folder / name, settings) for folder in folders)), ())
        except UnusableError as error:
            yield Clip(name, streams, fault=error.kind, reason=error.message)
        else:
            yield Clip(name, streams, found or (() if settings.default_caption else (Caption(_UNCAPTIONED),)))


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
                for caption in _captions(root / "captions" / folder / name, settings)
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


def _captions(video: Path, settings: DataSettings) -> tuple[Caption, ...]:
    """The captions in the `.json`, or else the `.txt`, of a video's name."""
    if (path := video.with_suffix(".json")).is_file():
        document = captions.parse(path, str(path))
        if captions.has_windows(document) and not settings.rig:
            return captions.of_video(document, settings.caption_type, str(path))
        if found := captions.plain(document):
            return found
    return read_caption(path) if (path := video.with_suffix(".txt")).is_file() else ()
