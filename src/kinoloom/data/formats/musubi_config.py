"""The keys of musubi-tuner's dataset config, and the recipe keys that they stand for."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import Count, Settings
from kinoloom.io.console import warn
from kinoloom.io.documents import read_json, read_toml
from kinoloom.io.text import decoding, read_text

_PLACES = ("video_directory", "image_directory", "video_jsonl_file", "image_jsonl_file")  # a directory wins
_OTHER_MODELS = re.compile(r"(fp|flux|qwen)_.*|multiple_target|no_resize_control|control_resolution")


def _printable(text: str) -> str:
    if re.search("[\0-\x1f]", text):  # as in "D:\train\new", which holds a tab and a line break
        raise ValueError("a path has no control characters, so write / or \\\\ for each backslash")
    return text


_Text = Annotated[str, AfterValidator(_printable)]


class DataSet(Settings):
    """One of a config's `datasets`, with `general` filled in."""

    video_directory: _Text = ""
    image_directory: _Text = ""
    video_jsonl_file: _Text = ""
    image_jsonl_file: _Text = ""
    control_directory: _Text = ""
    cache_directory: str = ""
    caption_extension: _Text = ".txt"

    resolution: Count | tuple[Count, Count] = (960, 544)
    enable_bucket: bool | None = None
    bucket_no_upscale: bool = False
    batch_size: PositiveInt | None = None
    num_repeats: Count | Literal[0] = 1

    target_frames: Annotated[tuple[Count, ...], Field(min_length=1)] = (1,)
    frame_extraction: Literal["head", "chunk", "slide", "uniform", "full"] = "head"
    frame_stride: Count = 1
    frame_sample: Count = 1
    max_frames: Count = 129
    source_fps: PositiveFloat | None = None

    @property
    def key(self) -> str:
        """The key that says where the files are."""
        return next((key for key in _PLACES if getattr(self, key)), "")

    @property
    def video(self) -> bool:
        return self.key.startswith("video")

    def recipe_keys(self, geometry: Geometry) -> dict[str, Any]:
        """The `[[data]]` keys that give this data set's sizes, windows and repeats."""
        # musubi-tuner buckets every video, so a config that is silent on it was trained in buckets.
        buckets = self.video if self.enable_bucket is None else self.enable_bucket
        size = (self.resolution,) * 2 if isinstance(self.resolution, int) else self.resolution
        lengths = (self.max_frames,) if self.frame_extraction == "full" else self.target_frames
        return {
            "resolution": size if buckets else tuple(max(s // geometry.multiple, 1) * geometry.multiple for s in size),
            "buckets": buckets,
            "upscale": not (self.enable_bucket and self.bucket_no_upscale),
            "frames": tuple(sorted(set(map(geometry.round_frames, lengths)))) if self.video else (1,),
            "windows": self.frame_extraction if self.video else "head",
            "window_stride": self.frame_stride,
            "window_count": self.frame_sample,
            "repeats": self.num_repeats,
        }


def is_config(path: Path) -> bool:
    """Whether a file is a dataset config. It is not parsed, so that one with a mistake is still reported as one."""
    suffix = path.suffix.lower()
    try:
        with decoding("latin-1"):  # any code page will do to find its keys
            text = read_text(path) if suffix in (".toml", ".json") and path.is_file() else ""
    except (InputError, OSError):
        return False
    if suffix == ".toml":
        return bool(
            re.search(r"""^[ \t]*(\[\[?\s*["']?(datasets|general)["']?\s*\]|datasets\s*=)""", text, re.MULTILINE)
        )
    return bool(re.search(r'"datasets"\s*:', text) and re.search(f'"(general|{"|".join(_PLACES)})"\\s*:', text))


def read_config(path: Path) -> list[DataSet]:
    config = read_toml(path) if path.suffix.lower() == ".toml" else read_json(path, str(path))
    config = config if type(config) is dict else {}
    general, tables = config.get("general", {}), config.get("datasets", [])
    if type(tables) is not list or not tables or any(type(each) is not dict for each in (general, *tables)):
        raise InputError(f"{path} needs a list of `datasets` and at most one `general` table; write [[datasets]].")
    if unknown := config.keys() - {"general", "datasets"}:
        raise InputError(f"{path} has the unknown key {min(unknown)[:100]!r}; move it under `general` or a data set.")
    if others := sorted({key for table in (general, *tables) for key in table if _OTHER_MODELS.fullmatch(key)}):
        warn(f"{path}: no effect from {', '.join(others)}, which musubi-tuner has for models that Kinoloom lacks.")
    return [_data_set(general | table, f"{path}, data set {n}") for n, table in enumerate(tables, 1)]


def _data_set(table: dict[str, Any], place: str) -> DataSet:
    values = {key: value for key, value in table.items() if value is not None and not _OTHER_MODELS.fullmatch(key)}
    found = DataSet.checked(values, place)
    if not found.key:
        raise InputError(f"{place}, names no files; give it one of {', '.join(_PLACES)}.")
    return found
