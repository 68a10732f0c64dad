"""HunyuanVideo-1.5's settings, files and prompts."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from kinoloom.data.scene import Scene
from kinoloom.errors import InputError
from kinoloom.families.base import CODEC, TEXT, Encoder, EncoderSpec, Family, Job, ModelSettings
from kinoloom.families.hub import check_model_path, component, read_tensors
from kinoloom.families.hunyuan15.checkpoints import read_trained, trained_transformer
from kinoloom.families.hunyuan15.configs import Config, meanflow_error, transformer_config, vae_config
from kinoloom.families.hunyuan15.names import TRANSFORMER
from kinoloom.families.names import Named
from kinoloom.families.templates import diffusers_constant
from kinoloom.geometry import Geometry
from kinoloom.settings import Location

if TYPE_CHECKING:
    import torch

    from kinoloom.families.hunyuan15.network import HunyuanNetwork

VISION = "vision"
"""SigLIP."""
TEXT_LAYER = -3
"""Which of Qwen's hidden states stand for the prompt."""
TEXT_TOKENS = 1000
GLYPH_TOKENS = 256


class HunyuanParts(ModelSettings):
    """The keys of every family with this transformer and VAE."""

    transformer: Location | None = None
    """A safetensors file, a folder or a `checkpoint-N` of OmniWeaving's, in place of the transformer under `path`."""
    vae: Location | None = None
    """A safetensors file or a folder, to use in place of the VAE under `path`."""
    tile: Annotated[int, Field(gt=0, multiple_of=64)] | None = None
    """Run the VAE on overlapping squares of this side in pixels, such as 256, to save memory."""


class HunyuanSettings(HunyuanParts):
    """HunyuanVideo-1.5, in diffusers' layout."""

    family: Literal["hunyuan15"]
    """The kind of model."""


def system_message() -> str:
    """The system turn that the released weights were trained with."""
    return diffusers_constant("hunyuan_video1_5/pipeline_hunyuan_video1_5.py", "self.system_message")


class Hunyuan(Family):
    settings_type: ClassVar[type[ModelSettings]] = HunyuanSettings
    usual_weights = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v"
    tasks: tuple[str, ...] = ("t2v", "i2v")
    geometry = Geometry()
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "train": {
            "learning_rate": 1e-5,
            "optimizer": "muon",
            "weight_decay": 0.01,
            "warmup_steps": 500,
            "timesteps": "lognorm",
            "shift": 3.0,
            "checkpointing": "full",
        },
        "lora_train": {"learning_rate": 1e-4, "warmup_steps": 100},
        "sampling": {"steps": 50, "guidance": 6.0, "shift": 7.0},
        "validation": {"shift": 5.0},
    }
    vision_folders: ClassVar[tuple[str, str]] = ("image_encoder", "feature_extractor")

    def __init__(self, settings: HunyuanParts) -> None:
        super().__init__(settings)
        self.path = check_model_path(settings.path, settings.family)
        for part in ("transformer", "vae"):
            if (location := getattr(settings, part)) and not Path(location).exists():
                raise InputError(f"model.{part} {location} does not exist; give a safetensors file or a folder.")

    @cached_property
    def transformer_config(self) -> Config:
        if self._trained:  # it holds no config, and has native names whatever the layout of `path`
            config = transformer_config(component(self.path, "transformer/config.json"))
            return Config(config.values, config.native or {})
        return transformer_config(self._config_file("transformer"))

    @cached_property
    def vae_config(self) -> Config:
        return vae_config(self._config_file("vae"))

    @property
    def heads(self) -> int:
        return self.transformer_config.values["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.vae_config.values["latent_channels"]

    def encoder(self, name: str) -> EncoderSpec:
        return {CODEC: self.codec, TEXT: self.text_encoder, VISION: self.vision_encoder}[name]()

    def codec(self) -> EncoderSpec:
        weights, config, tile = self._weights_path("vae"), self.vae_config, self.settings.tile

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.hunyuan15.codec import HunyuanCodec

            return HunyuanCodec(weights, config, tile, device, dtype)

        return EncoderSpec(load, (weights,), {"tile": tile, "config": config.native})

    def text_encoder(self) -> EncoderSpec:
        names = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
        folders, system = tuple(component(self.path, name) for name in names), system_message()

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.hunyuan15.encoders import TextEncoder

            return TextEncoder(folders, system, device, dtype)

        return EncoderSpec(load, folders, {"system": system})

    def vision_encoder(self) -> EncoderSpec:
        model, processor = (component(self.path, name) for name in self.vision_folders)

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.hunyuan15.encoders import VisionEncoder

            return VisionEncoder(model, processor, device, dtype)

        return EncoderSpec(load, (model, processor))

    def prompt_jobs(self, scene: Scene, view: int) -> list[Job]:
        return [Job(TEXT, text=scene.captions[view]), *self.vision_jobs(scene, view)]

    def vision_jobs(self, scene: Scene, view: int) -> list[Job]:
        """SigLIP sees the first frame of each given. Every kind counts the same, however many it has."""
        if not scene.givens:
            return []
        kinds = len({given.kind for given in scene.givens})
        shares = [1 / kinds / len(scene.given(given.kind)) for given in scene.givens]
        return [Job(VISION, tuple(given.cuts[view].pick(0) for given in scene.givens), options={"shares": shares})]

    def network(self) -> "HunyuanNetwork":
        from kinoloom.families.hunyuan15.network import HunyuanNetwork

        return HunyuanNetwork(self.transformer_config.values)

    def weights(self) -> Iterator[Named]:
        from accelerate import init_empty_weights

        from kinoloom.families.tensors import matched

        with init_empty_weights(include_buffers=False):
            transformer = self.network().transformer
        stored_as = str if self.transformer_config.native is None else TRANSFORMER.native
        for name, tensor in matched(transformer, self.stored_tensors(), self._weights_path("transformer"), stored_as):
            yield f"transformer.{name}", tensor

    def stored_tensors(self) -> Iterator[Named]:
        """The transformer's tensors, under diffusers' names."""
        path = self._weights_path("transformer")
        for name, tensor in read_trained(self._trained) if self._trained else read_tensors(path):
            if name.startswith("time_r_in."):  # a lone file has no config to say so
                raise meanflow_error(path)
            stored = [(name, tensor)]
            yield from stored if self.transformer_config.native is None else TRANSFORMER.from_native(stored)

    @property
    def _trained(self) -> Path | None:
        return trained_transformer(Path(self.settings.transformer)) if self.settings.transformer else None

    def _weights_path(self, part: str) -> Path:
        location = getattr(self.settings, part)
        return Path(location) if location else component(self.path, part)

    def _config_file(self, part: str) -> Path | None:
        if not getattr(self.settings, part):
            return component(self.path, f"{part}/config.json")
        weights = self._weights_path(part)
        file = (weights if weights.is_dir() else weights.parent) / "config.json"
        return file if file.exists() else None
