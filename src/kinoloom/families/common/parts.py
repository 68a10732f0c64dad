"""A model's parts, such as `transformer` and `vae`: each is under `model.path`, or where a key of its name says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from kinoloom.core.errors import InputError
from kinoloom.core.files import entries_of
from kinoloom.core.settings import LocationOrName
from kinoloom.core.settings.marks import ChangesStep
from kinoloom.families.base import ModelSettings
from kinoloom.families.common.files import PICKLES, listed_shards, read_config
from kinoloom.families.common.hub import SMALL_FILES, TOP, Repository, is_hub_id

_WEIGHT_FILES = (".safetensors", ".gguf", *PICKLES)

Layout = Mapping[str, tuple[str, ...]]
"""For each part, the folders and files in which a model may keep it. By default that is a folder of its name."""

FIRST_PARTS = dict.fromkeys(("path", "transformer", "vae", "text_encoder", "tokenizer", "vae_tile"))
"""The keys of `PartSettings` for `Family.first_defaults`."""


class PartSettings(ModelSettings):
    """The keys of every family with released weights."""

    transformer: LocationOrName | None = None
    """The transformer, in place of that under `path`: a file, a folder or a Hub id. With it, `path` may be left out."""
    vae: LocationOrName | None = None
    """The VAE, in place of that under `path`: a file, a folder or a Hub id."""
    text_encoder: LocationOrName | None = None
    """The language model, in place of that under `path`: a file, a folder or a Hub id."""
    tokenizer: LocationOrName | None = None
    """The language model's tokenizer, in place of that under `path`: a folder or a Hub id."""
    vae_tile: ChangesStep[Annotated[int, Field(ge=0, multiple_of=64)] | None] = None
    """Run the VAE on overlapping squares of this side in pixels, such as 256, to save memory. 0 is untiled."""

    tiles_vae: ClassVar[bool] = True

    @property
    def tile(self) -> int | None:
        return self.vae_tile

    @property
    def base_model(self) -> str:
        return self.transformer or super().base_model


@dataclass(frozen=True)
class Pretrained:
    """The files of one of transformers' models."""

    weights: Path
    config: Path | dict[str, Any]
    """Its config's file, or the values that were derived from the weights."""
    processor: Path
    """The folder of its tokenizer or image processor, or `weights` where that file is all there is."""

    @property
    def alone(self) -> bool:
        """Whether it has no folder with a tokenizer or image processor."""
        return not self.processor.is_dir()

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that go into a cache key.

        Other weights beside the processor are unused, and would take minutes to hash.
        """
        config = [self.config] if isinstance(self.config, Path) else []
        beside = [] if self.alone else entries_of(self.processor)
        return self.weights, *config, *(file for file in beside if file.suffix in SMALL_FILES)


@dataclass(frozen=True)
class Parts:
    """Finds each part. Only `explicit_weights`, `weights` and `pretrained` download weights."""

    settings: PartSettings
    path: str
    """The model that gives whatever the settings do not: a folder or a Hub id."""
    layout: Layout = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)
    whole_models: tuple[str, ...] = ()
    """Classes whose config lies at the top of a whole model, beside the files of its other parts."""
    listed_only: bool = False
    """Whether shards that a folder's index omits stay on the Hub. Not where a cache key covers the whole folder."""

    @property
    def model(self) -> Repository:
        return self.repository(self.path)

    def repository(self, location: str) -> Repository:
        return Repository(location, self.commits)

    def location(self, name: str) -> str | None:
        """The location that the part's own key gives."""
        return getattr(self.settings, name, None)

    def places(self, name: str) -> tuple[str, ...]:
        return self.layout.get(name, (name,))

    def explicit_weights(self, name: str) -> Path | None:
        """The weights that a part's key names."""
        return self.at(location, name) if (location := self.location(name)) else None

    def at(self, location: str, name: str) -> Path:
        """The part `name` of a whole model, or else all of a file, folder or repository that is only that part."""
        if Path(location).is_file():
            return Path(location)
        source = self.repository(location)
        return self._weights_in(source, name) or source.top()

    def weights(self, name: str) -> Path:
        found = self.explicit_weights(name) or self._weights_in(self.model, name)
        if not found and _is_whole(folder := Path(self.path, name)):  # it lacks only its config
            return folder
        return found or self.model.lacks(*(place for place in self.places(name) if place != TOP))

    def on_disk(self, name: str) -> Path | None:
        """The path that `weights` gives, if that would download nothing."""
        location = self.location(name)
        if location and Path(location).exists():
            found: Path | None = self.at(location, name)
        elif config := self.own_config(name) if location else self.model_config(name):
            found = config.parent
        else:
            found = next(filter(None, map(self.repository(location or self.path).on_disk, self._files(name))), None)
        return found if found and _is_whole(found) else None

    def config_at(self, location: str, name: str) -> Path | None:
        """The config of what `at` gives. A lone file has none."""
        if Path(location).is_file():
            return None
        source = self.repository(location)
        if config := self._config_in(source, name):
            return config
        top = source.find("config.json")
        of_whole_model = top and self._files(name) and read_config(top).get("_class_name") in self.whole_models
        return None if of_whole_model else top

    def own_config(self, name: str) -> Path | None:
        """The config in the folder that replaces a part, if it has one."""
        return self.config_at(location, name) if (location := self.location(name)) else None

    def model_config(self, name: str) -> Path | None:
        """The config of the part under `path`."""
        return self._config_in(self.model, name)

    def config_file(self, name: str) -> Path:
        return self.own_config(name) or self.model_config(name) or self.model.lacks(f"{name}/config.json")

    def processor(self, name: str) -> Path | None:
        """The folder of a tokenizer or image processor."""
        if not (location := self.location(name)):
            return self.model.find(*self.places(name))
        source = self.repository(location)
        return source.find(*self.places(name)) or source.top(weights=False)

    def pretrained(self, name: str, processor: str) -> Pretrained:
        folder = self.processor(processor) or self.model.lacks(processor)
        return Pretrained(self.weights(name), self.config_file(name), folder)

    def _files(self, name: str) -> list[str]:
        return [place for place in self.places(name) if place.endswith(_WEIGHT_FILES)]

    def _folders(self, name: str) -> list[str]:
        return [place for place in self.places(name) if not place.endswith(_WEIGHT_FILES)]

    def _config_in(self, source: Repository, name: str) -> Path | None:
        return source.find(*map(_config_of, self._folders(name)))

    def _weights_in(self, source: Repository, name: str) -> Path | None:
        """A part's weights in a repository. A folder is recognised by its config, so that no other is downloaded."""
        if self._config_in(source, name):
            folder = next(folder for folder in self._folders(name) if source.find(_config_of(folder)))
            need = source.need_listed if self.listed_only else source.need
            return source.top() if folder == TOP else need(folder)
        return source.find(*files) if (files := self._files(name)) else None


def _config_of(folder: str) -> str:
    return "config.json" if folder == TOP else f"{folder}/config.json"


def _is_whole(weights: Path) -> bool:
    """Whether these are weights, with no shard missing."""
    if listed := listed_shards(weights):
        return all((weights / shard).exists() for shard in listed)
    return weights.is_file() or any(weights.glob("*.safetensors"))


def check_part(key: str, location: str | None) -> None:
    """Refuse what cannot be a part's weights, without asking the network."""
    if location is None or (is_hub_id(location) and not location.endswith(_WEIGHT_FILES)):
        return
    if not Path(location).exists():
        raise InputError(f"model.{key} {location} does not exist; give a file, a folder or a Hub id.")
    if Path(location).is_file() and key.startswith("tokenizer"):
        raise InputError(f"model.{key} {location} is a file; give the folder that holds it.")
    if Path(location).is_file() and not location.endswith(_WEIGHT_FILES):
        raise InputError(f"model.{key} {location} is in no format that can be read; use {', '.join(_WEIGHT_FILES)}.")
