"""HunyuanVideo-1.5's settings, files and prompts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import LocationOrName
from kinoloom.core.settings.marks import ChangesStep
from kinoloom.data.specs import VideoSpec
from kinoloom.families.base import (
    CODEC,
    TEXT,
    Encoder,
    EncodeRequest,
    EncoderSpec,
    ModelSettings,
    Noise,
    PromptLimit,
    Release,
    Tables,
)
from kinoloom.families.common.family import (
    QWEN_PARAMETERS,
    VISION,
    Derive,
    ReleasedFamily,
    comfyui_qwen_tokenizer,
    needs_no_files,
    qwen_limit,
)
from kinoloom.families.common.files import read_config
from kinoloom.families.common.literals import diffusers_constant
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import FIRST_PARTS, Layout, PartSettings, Pretrained
from kinoloom.families.formats import Formats
from kinoloom.families.hunyuan15 import files, variants
from kinoloom.families.hunyuan15.checkpoints import read_trained, trained_transformer
from kinoloom.families.hunyuan15.configs import (
    DERIVATIONS,
    Config,
    latent_scaling,
    meanflow_error,
    transformer_config,
    vae_config,
)
from kinoloom.families.hunyuan15.costs import vae_cost
from kinoloom.families.hunyuan15.files import WITH_EVERY_PART
from kinoloom.families.hunyuan15.formats import hunyuan_formats
from kinoloom.families.hunyuan15.names import TRANSFORMER
from kinoloom.families.tiling import CodecCost
from kinoloom.io.console import say

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.hunyuan15.network import HunyuanNetwork

TEXT_LAYER = -3
"""Which of Qwen's hidden states stand for the prompt."""
TEXT_TOKENS = 1000
GLYPH_TOKENS = 256


class HunyuanParts(PartSettings):
    """The keys of every family with this transformer and VAE."""

    variant: ChangesStep[variants.Variant | None] = None
    """Which transformer of Tencent's own download to use. By default the only one in a folder, or else `480p_t2v`."""
    text_encoder_2: LocationOrName | None = None
    """byT5, in place of that under `path`: a file, a folder or a Hub id."""
    image_encoder: LocationOrName | None = None
    """SigLIP, in place of that under `path`: a file, a folder or a Hub id."""


class HunyuanSettings(HunyuanParts):
    """HunyuanVideo-1.5, in diffusers' layout, in Tencent's own, or as single files."""

    family: ChangesStep[Literal["hunyuan15"]]
    """The kind of model."""
    scale_first_frame: ChangesStep[bool] = True
    """Scale the first frame's latents like all others. Without it `i2v` trains on them unscaled, as in musubi-tuner."""


def system_message() -> str:
    """The system turn that the released weights were trained with."""
    return diffusers_constant("hunyuan_video1_5/pipeline_hunyuan_video1_5.py", "self.system_message")


class Hunyuan(ReleasedFamily):
    name = "hunyuan15"
    settings_type: ClassVar[type[ModelSettings]] = HunyuanSettings
    usual_weights = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v"
    releases: ClassVar[Mapping[str, Release]] = {
        "hunyuan1.5": Release(usual_weights),
        "hunyuan1.5-i2v": Release("hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v", ("i2v",)),
    }
    part_names = (*ReleasedFamily.part_names, "text_encoder_2", "image_encoder")
    classes = ("HunyuanVideo15Transformer3DModel", "HunyuanVideo_1_5_DiffusionTransformer")
    telltale_modules = ("context_embedder_2", "byt5_in")
    names = TRANSFORMER
    derivations: ClassVar[Mapping[str, Derive]] = DERIVATIONS
    tasks: tuple[str, ...] = ("t2v", "i2v")
    geometry = Geometry()
    language_parameters = QWEN_PARAMETERS
    defaults: ClassVar[Tables] = {
        "train": {
            "learning_rate": 1e-5,
            "optimizer": "muon",
            "weight_decay": 0.01,
            "warmup_steps": 500,
            "timesteps": "lognorm",
            "shift": 3.0,
        },
        "sampling": {"steps": 50, "guidance": 6.0, "shift": 7.0},
    }
    lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4, "warmup_steps": 100}
    first_defaults: ClassVar[Tables] = {
        "model": FIRST_PARTS
        | dict.fromkeys(("text_encoder_2", "image_encoder", "variant"))
        | {"scale_first_frame": True},
        "train": {"warmup_steps": 500},
        "validation": {"shift": 5.0},
    }
    first_lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4, "warmup_steps": 100}

    def layout(self) -> Layout:
        return {
            "transformer": (f"transformer/{self._wanted_variant}", "transformer"),
            "text_encoder": ("text_encoder", files.LANGUAGE),
            "tokenizer": ("tokenizer", files.LANGUAGE),
        }

    @cached_property
    def _wanted_variant(self) -> str:
        present = variants.downloaded(self.settings.transformer or self.settings.path)
        if self.settings.variant is None and len(present) > 1 and variants.USUAL not in present:
            raise InputError(f"The model has several transformers; set model.variant to one of {', '.join(present)}.")
        return self.settings.variant or (present[0] if len(present) == 1 else variants.USUAL)

    @cached_property
    def transformer_config(self) -> Config:
        if not isinstance(file := self.find_config("transformer"), Path):
            return Config(file)
        self.refuse_other_family(file, {str(read_config(file).get("_class_name"))})
        return transformer_config(file)

    @cached_property
    def vae_config(self) -> Config:
        return vae_config(found) if isinstance(found := self.find_config("vae"), Path) else Config(found)

    @cached_property
    def native_layout(self) -> bool:
        """Whether `path` is Tencent's own download, in which the encoders have other places."""
        if self.derives or self.parts.model.find("tokenizer/tokenizer_config.json"):
            return False
        file = self.parts.model_config("vae") or self.parts.model_config("transformer")
        return bool(file and {"ffactor_spatial", "heads_num"} & read_config(file).keys())

    @property
    def heads(self) -> int:
        return self.transformer_config.values["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.vae_config.values["latent_channels"]

    def sampling_defaults(self) -> dict[str, Any]:
        if not self.early_run and (variant := self._variant()):
            return variants.owner_defaults(variant)
        scheduler = self.pipeline_config("scheduler/scheduler_config.json")
        guider = self.pipeline_config("guider/guider_config.json")
        found = {"shift": scheduler.get("shift"), "guidance": guider.get("guidance_scale")}
        return {key: value for key, value in found.items() if value is not None}

    def _variant(self) -> str | None:
        """The release that the transformer is, unless only a pipeline's configs can tell."""
        named = self.settings.variant or variants.named_variant(self.settings.transformer or "")
        return named or (self._wanted_variant if self.derives or self.native_layout else None)

    def encoder_parts(self) -> dict[str, dict[str, int]]:
        text = {"text_encoder": self.language_parameters, "text_encoder_2": 219_314_944}
        return {CODEC: {"vae": 1_260_634_115}, TEXT: text, VISION: {"image_encoder": 428_225_600}}

    def codec(self) -> EncoderSpec:
        weights, config, tile = self.parts.weights("vae"), self.vae_config, self.settings.vae_tile or None

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.hunyuan15.codec import HunyuanCodec

            return HunyuanCodec(weights, config, tile, device, dtype)

        return EncoderSpec(load, (weights,), {"tile": tile, "config": config.native or config.values})

    def codec_cost(self) -> CodecCost:
        return vae_cost(self.vae_config.values)

    def text_encoder(self) -> EncoderSpec:
        language, (glyph, lists), system = self._language_model(), self._glyph_model(), system_message()

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.hunyuan15.encoders import TextEncoder

            return TextEncoder(language, glyph, lists, system, device, dtype)

        return EncoderSpec(load, language.files + glyph.files + lists, {"system": system})

    def image_encoder(self) -> EncoderSpec:
        siglip = self.image_model()

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.hunyuan15.encoders import ImageEncoder

            return ImageEncoder(siglip, device, dtype)

        return EncoderSpec(load, siglip.files)

    def _language_model(self) -> Pretrained:
        weights = self.parts.explicit_weights("text_encoder")
        has_tokenizer = weights and (self.settings.tokenizer or comfyui_qwen_tokenizer(weights))
        return files.language_model(self.parts) if self.native_layout and not has_tokenizer else self.qwen()

    def _glyph_model(self) -> tuple[Pretrained, tuple[Path, ...]]:
        if self.native_layout and not self.settings.text_encoder_2:
            return files.glyph_model(self.parts)
        return self.pretrained("text_encoder_2", "tokenizer_2", needs_no_files), ()

    def image_model(self) -> Pretrained:
        if self.settings.image_encoder and (self.derives or self.native_layout):
            return self.pretrained("image_encoder", "feature_extractor", needs_no_files)
        if self.derives:
            return replace(self.parts, path=WITH_EVERY_PART).pretrained("image_encoder", "feature_extractor")
        if self.parts.model.find("feature_extractor"):
            return self.parts.pretrained("image_encoder", "feature_extractor")
        return files.image_model(self.parts)

    def prompt_limit(self) -> PromptLimit:
        return qwen_limit(self._language_model(), TEXT_TOKENS)

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        return [EncodeRequest(TEXT, text=spec.captions[view]), *self.vision_requests(spec, view)]

    def vision_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        """The requests to SigLIP, which sees the first frame of each condition.

        Every kind of condition weighs the same.
        """
        if not spec.conditions:
            return []
        kinds = len({condition.kind for condition in spec.conditions})
        shares = [1 / kinds / len(spec.of_kind(condition.kind)) for condition in spec.conditions]
        return [
            EncodeRequest(
                VISION,
                tuple(condition.slices[view].pick(0) for condition in spec.conditions),
                options={"shares": shares},
            )
        ]

    def network(self) -> "HunyuanNetwork":
        from kinoloom.families.hunyuan15.network import HunyuanNetwork

        network = HunyuanNetwork(self.transformer_config.values)
        if not self.settings.scale_first_frame:
            network.undone_scaling = latent_scaling(self.vae_config)
        return network

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.hunyuan15.network import random_conditioning

        return random_conditioning(network, noise)

    def export_formats(self) -> Formats:
        return hunyuan_formats(self.transformer_config.native or {})

    def stored(self, part: str) -> Iterator[Named]:
        tensors = self.names.from_native(read_trained(self._trained).items()) if self._trained else super().stored(part)
        for name, tensor in tensors:
            if name.startswith("time_r_in."):  # a lone file has no config to say so
                raise meanflow_error(self.parts.weights(part))
            yield name, tensor

    def stored_names(self, part: str) -> Iterable[str]:
        return read_trained(self._trained) if self._trained else super().stored_names(part)

    @cached_property
    def _trained(self) -> Path | None:
        """The distributed checkpoint that `model.transformer` names, if it is one."""
        folder = trained_transformer(Path(self.settings.transformer)) if self.settings.transformer else None
        if folder:
            say(f"From {folder.parent}, model.transformer takes the weights; train.optimizer_from takes the optimizer.")
        return folder
