"""musubi-tuner's dataset config as a source: one part for each of its data sets."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

import numpy as np

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.data.formats.base import Format, Part, index_files
from kinoloom.data.formats.folder.listing import clips_in, remarks_last
from kinoloom.data.formats.folder.tree import Folder
from kinoloom.data.formats.manifest.cells import resolve
from kinoloom.data.formats.manifest.rows import control_streams, list_manifest
from kinoloom.data.formats.musubi_config import DataSet, is_config, read_config
from kinoloom.data.index.clip import Clip, Stream
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings
from kinoloom.io.console import count, warn
from kinoloom.io.media import FOLDER_FPS, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from kinoloom.io.text import decoding

_CONTROL_ORDER = (".mp4", ".webm", ".avi", ".mkv", ".mov", ".flv", ".wmv", ".m4v", ".mpg", ".mpeg")


class MusubiFormat(Format):
    """A dataset config in TOML or JSON. Its keys fill in those that the recipe leaves unset."""

    name = "musubi"
    keys = ("columns",)
    order = 20
    sets_shapes = True
    is_config = True

    def recognises(self, settings: DataSettings) -> bool:
        return is_config(Path(settings.source))

    def index(self, settings: DataSettings, scanner: Scanner, geometry: Geometry) -> list[Part]:
        config = Path(settings.source)
        with decoding(settings.encoding) if settings.encoding else nullcontext():
            data_sets = [each for each in read_config(config) if each.num_repeats]
        if not data_sets:
            raise InputError(f"Every data set in {config} has num_repeats = 0; raise one.")
        # musubi-tuner resolves paths from where it is started, which is usually the config's folder or one above it.
        folders = [str(folder) for folder in (Path.cwd(), *config.parents)]
        places = [_find(config, each, each.key, folders) for each in data_sets]
        if "hold_last_frame" not in settings.control.model_fields_set:
            settings = settings.replace(control=settings.control.replace(hold_last_frame=True))

        def clips(data_set: DataSet, place: str) -> list[Clip]:
            if not data_set.key.endswith("directory"):
                return list_manifest(place, settings.columns, [*folders, str(Path(place).parent)])
            mixed = len({each.video for each, other in zip(data_sets, places, strict=True) if other == place}) > 1
            written = PurePath(getattr(data_set, data_set.key).replace("\\", "/")).as_posix()
            folder = Folder.read(place, f"{written}/" if len(set(places)) > 1 else "")
            found = remarks_last(list(_of_its_kind(folder, data_set, mixed=mixed)))
            if not data_set.control_directory:
                return found
            controls = Folder.read(_find(config, data_set, "control_directory", folders))
            return _with_controls(found, controls, video=data_set.video)

        parts = []
        for data_set, place in zip(data_sets, places, strict=True):
            listing = data_set.model_dump(include={data_set.key, "caption_extension", "control_directory"})
            identity = config, place, listing, *(getattr(settings, key) for key in self.keys)
            index = index_files(partial(clips, data_set, place), settings, scanner, identity)
            keys = data_set.recipe_keys(geometry)
            part = settings.replace(**{key: keys[key] for key in keys.keys() - settings.model_fields_set}, source=place)
            for note in _notes(data_set, part, index, geometry):
                warn(f"{place}: {note}")
            parts.append((part, index))
        return parts


def _find(config: Path, data_set: DataSet, key: str, folders: Sequence[str]) -> str:
    """The path that a data set gives under `key`, resolved from the first of `folders` that has it."""
    written = getattr(data_set, key)
    place = resolve(written, folders)
    if not os.path.exists(place):  # noqa: PTH110 (it never raises)
        raise InputError(
            f"{config} has {key} = {written!r}, which is not found from the working directory, "
            "the config's folder or those above it; correct the path."
        )
    return place


def _of_its_kind(folder: Folder, data_set: DataSet, *, mixed: bool) -> Iterator[Clip]:
    """A folder's videos or its images, whichever the data set takes.

    Files of the other kind are rejected, unless the folder is `mixed`: another data set then lists them.
    """
    other, suffixes = ("image", IMAGE_SUFFIXES) if data_set.video else ("video", VIDEO_SUFFIXES)
    for each in folder.subfolders:
        yield folder.passed_over(f"{each.name}/", "is below a data set's folder; give it a data set of its own.")
    for clip in clips_in(folder, [data_set.caption_extension or ".txt"]):
        path = PurePath(clip.target.location)
        if path.suffix.lower() not in suffixes:
            yield clip
        elif not mixed:
            rest = f"is not read from a {data_set.key}; add a data set with this folder as its {other}_directory."
            yield folder.rejected(path.name, f"{other} in the wrong data set", rest)


def _with_controls(clips: list[Clip], controls: Folder, *, video: bool) -> list[Clip]:
    """The clips, each with the files in `controls` that are named like it."""
    paths = {clip.id: PurePath(clip.target.location) for clip in clips if not clip.fault}
    find = _video_controls(controls) if video else _image_controls(controls, {path.stem for path in paths.values()})

    def streams(path: PurePath) -> list[Stream]:
        fault = f"{controls.path} has nothing named like {path.name}; add it."
        return control_streams(map(controls.at, find(path))) or [Stream(controls.at(path.name), "control", fault=fault)]

    return [clip if clip.fault else replace(clip, streams=(*clip.streams, *streams(paths[clip.id]))) for clip in clips]


def _video_controls(controls: Folder) -> Callable[[PurePath], list[str]]:
    """A function that finds a video's control: its name, a folder of frames of its stem, or another extension."""
    names = {*controls.files, *(each.name for each in controls.subfolders)}
    suffixes = ["", *(form for suffix in _CONTROL_ORDER for form in (suffix, suffix.upper()))]
    return lambda path: [name for name in (path.name, *(path.stem + each for each in suffixes)) if name in names][:1]


def _image_controls(controls: Folder, stems: set[str]) -> Callable[[PurePath], list[str]]:
    """A function that finds an image's controls: `a.png`, and then `a_0.png`, `a_1.png`… by number.

    A name that is another image's stem belongs to that image.
    """
    found: dict[str, list[tuple[int, str]]] = {}
    for path in map(PurePath, controls.files):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            numbered = None if path.stem in stems else re.fullmatch(r"(.+)_(\d+)", path.stem)
            stem, number = (numbered[1], int(numbered[2])) if numbered else (path.stem, -1)
            found.setdefault(stem, []).append((number, path.name))
    return lambda path: [name for _, name in sorted(found.get(path.stem, ()))]


def _notes(data_set: DataSet, part: DataSettings, index: Index, geometry: Geometry) -> Iterator[str]:
    """A warning for each way in which training will differ from musubi-tuner's."""
    if data_set.batch_size:
        yield f"batch_size = {data_set.batch_size} has no effect; train.batch sets one batch for all data."
    if not part.tasks.get("control") and len(index.streams("control")[0]):
        yield "its controls are unused; to train on them, set tasks = { control = 1 }."
    if not data_set.video:
        return
    if not (part.buckets and part.upscale):
        yield "its bucket flags are honoured, though musubi-tuner ignores them when it caches videos."
    rates = (index.column("fps.n") / index.column("fps.d"))[index.column("frames") > 1]
    if data_set.source_fps:
        if differing := int(np.count_nonzero(abs(rates / data_set.source_fps - 1) > 0.002)):
            yield (
                f"source_fps = {data_set.source_fps:g} is ignored, and is not the rate of {count(differing, 'clip')}. "
                f"Each is resampled by its own timestamps, and a folder of frames counts as {FOLDER_FPS} fps."
            )
    elif part.fps is None and (changed := int(np.count_nonzero(abs(rates - geometry.fps) > 1e-6))):
        yield (
            f"{count(changed, 'clip')} will be resampled to {geometry.fps} fps by timestamps, where musubi-tuner takes "
            'every frame; set fps = "source" to keep them all.'
        )
