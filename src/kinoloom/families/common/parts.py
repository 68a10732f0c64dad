"""A model's parts, such as `transformer` and `vae`: each is under `model.path`, or where a key of its name says."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kinoloom.errors import InputError
from kinoloom.families.base import ModelSettings
from kinoloom.families.common.files import PICKLES, read_config
from kinoloom.families.common.hub import component, find, is_hub_id, repository
from kinoloom.settings import LocationOrName

_WEIGHT_FILES = (".safetensors", ".gguf", *PICKLES)


class PartSettings(ModelSettings):
    """The keys of every family with released weights."""

    transformer: LocationOrName | None = None
    """The transformer, in place of that under `path`: a file, a folder or a Hub id. With it, `path` may be left out."""
    vae: LocationOrName | None = None
    """The VAE, in place of that under `path`: a file, a folder or a Hub id."""
    text_encoder: LocationOrName | None = None
    """The language model, in place of that under `path`: a file, a folder or a Hub id."""
    vae_tile: Annotated[int, Field(ge=0, multiple_of=64)] | None = None
    """Run the VAE on overlapping squares of this side in pixels, such as 256, to save memory. 0 is untiled."""


@dataclass(frozen=True)
class Pretrained:
    """The files of one of transformers' models."""

    weights: Path
    config: Path
    processor: Path
    """The folder of its tokenizer or image processor."""

    @property
    def files(self) -> tuple[Path, ...]:
        """For a cache key. Other weights beside the processor are not used, and would take minutes to hash."""
        beside = (file for file in sorted(self.processor.iterdir()) if file.suffix in (".json", ".txt", ".model"))
        return self.weights, self.config, *beside


@dataclass(frozen=True)
class Parts:
    settings: PartSettings
    path: str
    """The model that gives whatever the settings do not: a folder or a Hub id."""

    def given(self, name: str) -> Path | None:
        location = getattr(self.settings, name)
        return place(location) if location else None

    def weights(self, name: str) -> Path:
        return self.given(name) or component(self.path, name)

    def on_disk(self, name: str) -> Path | None:
        """A part's weights, if reading them would download nothing."""
        location = getattr(self.settings, name, None)
        found = Path(location) if location else Path(self.path, name)
        whole = found.is_file() or any(found.glob("*.safetensors"))
        return found if whole else None

    def own_config(self, name: str) -> Path | None:
        """A folder that replaces a part may bring its own config. A file never does."""
        folder = self.given(name)
        return folder / "config.json" if folder and (folder / "config.json").exists() else None

    def config_file(self, name: str) -> Path:
        return self.own_config(name) or component(self.path, f"{name}/config.json")

    def pretrained(self, name: str, processor: str) -> Pretrained:
        return Pretrained(self.weights(name), self.config_file(name), component(self.path, processor))

    def optional_config(self, name: str) -> dict[str, Any]:
        """A config that a model may go without, such as the scheduler's."""
        return read_config(file) if (file := find(self.path, name)) else {}


def place(location: str) -> Path:
    """A part that `check_part` has passed, downloaded if it is a Hub id."""
    return Path(location) if Path(location).exists() else repository(location)


def check_part(key: str, location: str | None) -> None:
    """Refuse what cannot be a part's weights, without asking the network."""
    if location is None or (is_hub_id(location) and not location.endswith(_WEIGHT_FILES)):
        return
    if not Path(location).exists():
        raise InputError(f"model.{key} {location} does not exist; give a file, a folder or a Hub id.")
    if Path(location).is_file() and not location.endswith(_WEIGHT_FILES):
        raise InputError(f"model.{key} {location} is in no format that can be read; use {', '.join(_WEIGHT_FILES)}.")
