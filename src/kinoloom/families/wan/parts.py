"""A model in diffusers' layout, any of whose parts may come from a file of its own, as ComfyUI keeps them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kinoloom.errors import InputError
from kinoloom.families.base import ModelSettings
from kinoloom.families.hub import check_model_path, component, read_config, read_tensors
from kinoloom.families.names import Named
from kinoloom.settings import Location

_MARKS = {
    "wan": ("WanTransformer3DModel", "patch_embedding"),
    "kandinsky5": ("Kandinsky5Transformer3DModel", "visual_embeddings"),
    "hunyuan15": ("HunyuanVideo15Transformer3DModel", "context_embedder_2", "byt5_in"),
    "cosmos": ("CosmosTransformer3DModel", "patch_embed", "net"),
}
"""What tells each family's transformer: its class, and modules at its top."""
_PREFIX = "model.diffusion_model."
_SCALES = (".scale_weight", ".weight_scale")
_UNUSED = ("scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant", "spiece_model", ".norm_added_q.weight")
"""What ComfyUI keeps beside the weights, and a norm that early conversions of Wan stored but never ran."""


class PartSettings(ModelSettings):
    """The keys that replace parts of the model at `path`, which still gives the configs and tokenizers."""

    transformer: Location | None = None
    """A safetensors file or a folder, to use in place of the transformer under `path`."""
    vae: Location | None = None
    """A safetensors file or a folder, to use in place of the VAE under `path`."""
    text_encoder: Location | None = None
    """A safetensors file or a folder, to use in place of the text encoder under `path`."""
    tile: Annotated[int, Field(gt=0, multiple_of=64)] | None = None
    """Run the VAE on overlapping squares of this side in pixels, such as 256, to save memory."""


class Parts:
    def __init__(self, settings: PartSettings, names: tuple[str, ...]) -> None:
        self.family = settings.family
        self.path = check_model_path(settings.path, settings.family)
        if Path(self.path).is_file():
            raise InputError(
                f"model.path {self.path} is a file; give it as model.transformer, and as model.path the folder or "
                "Hub id of the same model in diffusers' layout, for its configs and tokenizers."
            )
        self.given = {name: Path(location) for name in names if (location := getattr(settings, name))}
        for name, location in self.given.items():
            if not location.exists() or (location.is_file() and location.suffix != ".safetensors"):
                fault = "is not a .safetensors file" if location.exists() else "does not exist"
                raise InputError(f"model.{name} {location} {fault}; give a safetensors file or a folder.")

    def weights(self, name: str) -> Path:
        return self.given.get(name) or component(self.path, name)

    def config_file(self, name: str) -> Path:
        own = self.given.get(name)
        if own and (own / "config.json").exists():
            return own / "config.json"
        return component(self.path, f"{name}/config.json")

    def config(self, name: str, *classes: str) -> dict[str, Any]:
        """The config of a part that must be one of diffusers' `classes`."""
        file = self.config_file(name)
        config = read_config(file)
        if (found := config.get("_class_name", "no class of diffusers")) not in classes:
            self._refuse_other_family(file, {found})
            raise InputError(f"{file} describes {found}, but {self.family} needs {classes[0]}; use another {name}.")
        return config

    def transformer_config(self, name: str = "transformer") -> dict[str, Any]:
        """A file of another family is refused here, before anything is encoded."""
        if (file := self.given.get(name)) and file.is_file():
            self._refuse_other_family(file, {key.removeprefix(_PREFIX).partition(".")[0] for key in _keys(file)})
        return self.config(name, _MARKS[self.family][0])

    def note(self, name: str) -> dict[str, Any]:
        """A config that a folder may go without, such as the scheduler's."""
        absent = Path(self.path).exists() and not Path(self.path, name).exists()
        return {} if absent else read_config(component(self.path, name))

    def _refuse_other_family(self, item: Path, signs: set[str]) -> None:
        for family, marks in _MARKS.items():
            if family != self.family and signs.intersection(marks):
                raise InputError(f'{item} is of a {family} model, not {self.family}; set model.family = "{family}".')


def stored_tensors(path: Path) -> Iterator[Named]:
    """A checkpoint's tensors without ComfyUI's prefix and extras, and with fp8 weights multiplied by their scales."""
    scales = {
        name.rpartition(".")[0] + ".weight": scale.float()
        for name, scale in read_tensors(path)
        if name.endswith(_SCALES) and scale.numel() == 1
    }
    for name, tensor in read_tensors(path):
        if name.endswith(_UNUSED) or (name.endswith(_SCALES) and tensor.numel() == 1):
            continue
        yield name.removeprefix(_PREFIX), tensor.float() * scales[name] if name in scales else tensor


def _keys(file: Path) -> list[str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is not a whole safetensors file ({error}); download it again.") from error
