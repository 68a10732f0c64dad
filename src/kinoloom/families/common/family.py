"""The base of the families with released weights. It finds those weights, and tells whose they are."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any, ClassVar

from kinoloom.core.errors import InputError
from kinoloom.data.specs import VideoSpec
from kinoloom.families import FAMILIES
from kinoloom.families.base import CODEC, TEXT, EncoderSpec, Family, PromptLimit, Sources
from kinoloom.families.common.files import Shapes, check_one_model, read_config, read_shapes, read_weights
from kinoloom.families.common.hub import HubError, is_hub_id
from kinoloom.families.common.names import SAME, Named, Names
from kinoloom.families.common.parts import Layout, Parts, PartSettings, Pretrained, check_part

VISION = "vision"
"""The encoder of conditioning frames, where a model has one."""
QWEN_PARAMETERS = 7_070_619_136
"""The parameter count of Qwen2.5-VL-7B's language model, which several families share."""

Derive = Callable[[Shapes], dict[str, Any]]
"""A function from a part's tensor shapes to its config. It raises `KeyError` if the shapes do not tell."""


class ReleasedFamily(Family):
    usual_weights: ClassVar[str]
    part_names: ClassVar[tuple[str, ...]] = ("transformer", "vae", "text_encoder")
    """The parts with weights that a key can replace."""
    tokenizer_names: ClassVar[tuple[str, ...]] = ("tokenizer",)
    """The tokenizers that a key can replace."""
    classes: ClassVar[tuple[str, ...]]
    """The class names that a config gives its transformer: in diffusers, and then in the model's own program."""
    telltale_modules: ClassVar[tuple[str, ...]]
    """Modules at the top of its transformer, under either naming, that no other family's has."""
    names: ClassVar[Names] = SAME
    """The mapping between native and diffusers' names of its transformer's tensors."""
    derivations: ClassVar[Mapping[str, Derive]] = {}
    """How to derive the config of each part that may come without one."""
    network_parts: tuple[str, ...] = ("transformer",)
    """The parts that `weights` reads."""

    def __init__(self, settings: PartSettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        for name in (*self.part_names, *self.tokenizer_names):
            check_part(name, getattr(settings, name))
        self.early_run = sources is not None and not sources
        """Whether this is for a run that began before runs recorded their sources. It keeps the rules of that time."""
        commits = dict((sources or {}).get("commits", {}))
        self.parts = Parts(settings, self._path(), self.layout(), commits, self.classes[1:])
        shapes = self._given_shapes()
        if settings.path is None:
            self.parts = replace(self.parts, path=self.release_like(shapes))
        self.derives = not settings.path and (
            self._can_derive(shapes) if sources is None else sources.get("derived", False)
        )
        """Whether configs come from the shapes of the user's files, and not from the model at `parts.path`."""

    @property
    def sources(self) -> Sources:
        return {} if self.early_run else {"commits": dict(self.parts.commits), "derived": self.derives}

    def layout(self) -> Layout:
        """Where the model's own release keeps each part, beside where diffusers does."""
        return {}

    @property
    def main_part(self) -> str:
        """The part whose key says which model this is, where `model.path` is not set."""
        return "transformer"

    def release_like(self, shapes: Shapes) -> str:
        """The Hub id of the model that has such a transformer. It gives the rest where `model.path` is not set."""
        return self.usual_weights

    def outline(self, config: Mapping[str, Any]) -> Shapes:
        """The shapes that `release_like` looks at, for a transformer that has not been downloaded."""
        return {}

    @property
    def weights_on_disk(self) -> bool:
        return all(map(self.parts.on_disk, self.network_parts))

    def weight_files(self) -> list[Path]:
        return [self.parts.weights(part) for part in self.network_parts]

    @abstractmethod
    def encoder_parts(self) -> dict[str, dict[str, int]]:
        """The parts of each encoder, each with the number of parameters that are run in its released version."""

    def encoder_sizes(self) -> dict[str, int]:
        def size(part: str, released: int) -> int:
            path = None if self.derives and not self.parts.location(part) else self.parts.on_disk(part)
            stored = sum(map(math.prod, read_shapes(path).values())) if path else released
            return stored if part == "vae" else min(stored, released)  # a file may hold a larger model's other half

        return {name: sum(starmap(size, parts.items())) for name, parts in self.encoder_parts().items()}

    @property
    def always_sees(self) -> bool:
        """Whether the image encoder is known to be needed, whatever the tasks."""
        return bool(self.parts.location("image_encoder"))

    def check_weights(self) -> None:
        import torch

        from kinoloom.families.common.streaming import streaming

        with streaming(True):
            for name in (CODEC, TEXT, VISION) if self.always_sees else (CODEC, TEXT):
                self.encoder(name).load(torch.device("meta"), torch.float32)
        deque(self.weights(), maxlen=0)  # the tensors are mapped, so only their names and shapes are read

    def encoder(self, name: str) -> EncoderSpec:
        return {CODEC: self.codec, TEXT: self.text_encoder, VISION: self.image_encoder}[name]()

    @abstractmethod
    def codec(self) -> EncoderSpec: ...

    @abstractmethod
    def text_encoder(self) -> EncoderSpec: ...

    def image_encoder(self) -> EncoderSpec:
        raise InputError(f"The {self.name} family has no image encoder; give it no image context.")

    def find_config(self, name: str) -> Path | dict[str, Any]:
        """A part's own config, or else the model's, or else the values that its tensors give."""
        parts = self.parts
        if file := parts.own_config(name):
            return file
        if not (self.derives and parts.location(name)) and (file := parts.model_config(name)):
            return file
        if name not in self.derivations:
            return parts.config_file(name)
        weights = parts.weights(name)
        try:
            return self.derivations[name](read_shapes(weights))
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{weights} has no config, and its tensors are not those of a released {name} of "
                f"{self.name} ({error}); check the file, or give a folder that also has its config.json."
            ) from error

    def part_config(self, name: str, *classes: str) -> dict[str, Any]:
        """The config of a part that must be one of diffusers' `classes`."""
        found = self.find_config(name)
        return self.checked_config(found, name, *classes) if isinstance(found, Path) else found

    def checked_config(self, file: Path, name: str, *classes: str) -> dict[str, Any]:
        config = read_config(file)
        if (found := config.get("_class_name", "no class of diffusers")) not in classes:
            self.refuse_other_family(file, {found})
            raise InputError(f"{file} describes {found}, but {self.name} needs {classes[0]}; use another {name}.")
        return config

    def pipeline_config(self, name: str) -> dict[str, Any]:
        """A config that a model may go without, such as the scheduler's."""
        return read_config(file) if not self.derives and (file := self.parts.model.find(name)) else {}

    def pretrained(self, name: str, processor: str, nearby: Callable[[Path], Path | None]) -> Pretrained:
        """The files of an encoder.

        `nearby` finds, from its weights, a `Pretrained.processor` that needs no download.
        """
        weights, config, parts = self.parts.weights(name), self.find_config(name), self.parts
        if self.derives and parts.location(name) and not parts.location(processor) and (folder := nearby(weights)):
            return Pretrained(weights, config, folder)
        try:
            folder = parts.processor(processor) or nearby(weights) or parts.model.lacks(*parts.places(processor))
        except HubError as error:
            if processor not in self.tokenizer_names or parts.location(processor):
                raise
            raise HubError(
                f"{weights} comes with no tokenizer; to need no network, set model.{processor} to a folder that has "
                f"it. {error}"
            ) from error
        return Pretrained(weights, config, folder)

    def qwen(self) -> Pretrained:
        """Qwen2.5-VL's language model, as the part `text_encoder`."""
        return self.pretrained("text_encoder", "tokenizer", comfyui_qwen_tokenizer)

    def weights(self) -> Iterator[Named]:
        from kinoloom.families.common.modules import blank, matched

        for part, module in blank(self.network).named_children():
            path, stored_as = self.parts.weights(part), self.names.used_by(self.stored_names(part))
            for name, tensor in matched(module.state_dict(), self.stored(part), path, stored_as):
                yield f"{part}.{name}", tensor

    def stored(self, part: str) -> Iterator[Named]:
        """The tensors of one of the network's parts, under diffusers' names."""
        check_one_model(path := self.parts.weights(part))
        return self.names.from_native(read_weights(path))

    def stored_names(self, part: str) -> Iterable[str]:
        return read_shapes(self.parts.weights(part))

    def check_reach(self, spec: VideoSpec, positions: int, *, still: bool = False) -> None:
        """Refuse a video that has more tokens along an axis than the rotary tables have `positions`."""
        side = positions * self.geometry.spatial * self.geometry.patch
        frames = 1 if still else self.geometry.round_frames(positions * self.geometry.temporal)
        if max(spec.size) > side or spec.frames > frames:
            raise InputError(
                f"{spec.frames} frames of {spec.size[0]}×{spec.size[1]} are beyond the model at {self.parts.path}; "
                f"ask for at most {frames} frame(s), and sides of at most {side}."
            )

    def refuse_other_family(self, item: Path, signs: set[str]) -> None:
        """Refuse a file whose `signs`, its class or module names, are another family's, and name that family."""
        if not signs or signs & {*self.classes, *self.telltale_modules}:
            return
        for other in FAMILIES.built_in():
            if issubclass(other, ReleasedFamily) and signs & {*other.classes, *other.telltale_modules}:
                raise InputError(
                    f'{item} is of a {other.name} model, not {self.name}; set model.family = "{other.name}".'
                )

    def _path(self) -> str:
        path = self.settings.path
        if path is None and getattr(self.settings, self.main_part):
            return self.usual_weights
        if path is None:
            raise InputError(
                f"model.path is not set, and {self.name} has no weights of its own; give a folder or a "
                f"Hub id, such as {self.usual_weights}, or give a single file as model.transformer."
            )
        if Path(path).is_file():
            raise InputError(f"model.path {path} is a file; give it as model.transformer.")
        if not Path(path).exists() and not is_hub_id(path):
            raise InputError(f"model.path {path} does not exist; give a folder, a Hub id or an earlier run.")
        return path

    def _given_shapes(self) -> Shapes:
        """The shapes of the transformer that its key names, as far as they can be told without downloading it."""
        name, parts = self.main_part, self.parts
        if not (location := parts.location(name)):
            return {}
        if is_hub_id(location) and not self.early_run:
            if config := parts.own_config(name):
                return self.outline(read_config(config))
            if self.settings.path is None:
                raise InputError(
                    f"model.{name} {location} has no config.json to say which model it is; set model.path."
                )
            return {}
        own = parts.weights(name)
        shapes = read_shapes(own) if own.is_file() or any(own.glob("*.safetensors")) else {}
        modules = {tensor.partition(".")[0] for tensor in shapes}
        self.refuse_other_family(own, modules)
        described = self.settings.path and parts.own_config(name)  # then its config's class is checked
        if modules and modules.isdisjoint(self.telltale_modules) and not described:
            raise InputError(
                f"model.{name} {own} is not a {self.name} transformer: it has tensors such as {min(shapes)}, and no "
                f"{self.telltale_modules[0]}. Give a VAE as model.vae, a text encoder as model.text_encoder, and a "
                "LoRA as lora.path."
            )
        return shapes

    def _can_derive(self, shapes: Shapes) -> bool:
        """Whether the user's files are all that is needed.

        Where the Hub's configs for them are on disk they are used instead, as a cache may be keyed by them.
        """
        parts, encoders = self.parts, ("vae", "text_encoder")
        locations = [parts.location(name) for name in (self.main_part, *encoders)]
        if not self.derivations or not all(location and Path(location).exists() for location in locations):
            return False
        borrowed = [parts.model.on_disk(f"{name}/config.json") for name in encoders if not parts.own_config(name)]
        if all(borrowed):
            return False
        try:
            return bool(parts.own_config(self.main_part) or self.derivations["transformer"](shapes))
        except (KeyError, ValueError):
            return False


def qwen_limit(files: Pretrained, tokens: int, prepare: Callable[[str], str] = str) -> PromptLimit:
    """The limit of a model that reads some `tokens` of Qwen's, from a prompt as `prepare` gives it."""

    @cache
    def tokenizer() -> Any:
        from kinoloom.families.common.qwen import load_tokenizer

        return load_tokenizer(files.processor)

    return PromptLimit(tokens, lambda prompt: len(tokenizer()(prepare(prompt), verbose=False)["input_ids"]))


def in_comfyui(folder: str) -> Callable[[Path], Path | None]:
    """Finds the tokenizer that ComfyUI ships in `folder` of its package, from weights that lie in its installation."""

    def nearby(weights: Path) -> Path | None:
        return next((found for above in weights.parents if (found := above / "comfy" / folder).is_dir()), None)

    return nearby


comfyui_qwen_tokenizer = in_comfyui("text_encoders/qwen25_tokenizer")


def needs_no_files(weights: Path) -> Path:
    """A `nearby` for `pretrained`, where the processor follows from the config and needs no files."""
    return weights
