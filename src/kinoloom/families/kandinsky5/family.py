"""Kandinsky 5's settings, files and prompts. The checkpoint's configs say which of its models it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from kinoloom.core.errors import InputError
from kinoloom.core.flow import Solver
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
    Noise,
    PromptLimit,
    Release,
    Sources,
    Tables,
)
from kinoloom.families.common.family import QWEN_PARAMETERS, ReleasedFamily, in_comfyui, qwen_limit
from kinoloom.families.common.files import Shapes
from kinoloom.families.common.literals import diffusers_constant
from kinoloom.families.common.parts import FIRST_PARTS, PartSettings
from kinoloom.families.common.prompts import tidy
from kinoloom.families.common.solvers import Scheduled
from kinoloom.families.formats import Dialect, Formats
from kinoloom.families.kandinsky5.configs import DERIVATIONS, IMAGE_VAE, VIDEO_VAE
from kinoloom.families.kandinsky5.costs import vae_cost
from kinoloom.families.tiling import CodecCost

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.kandinsky5.network import KandinskyNetwork

NABLA_SIDE = 128
"""The pixels along the side of a block of 8×8 tokens."""
TEXT_TOKENS = 512
"""The most tokens of a prompt that are encoded. Qwen is causal, so the first n serve for any lower limit n."""

_VIDEO_TEXT_TOKENS = 256
_NABLA = {"attention_P": 0.9, "attention_wT": 11, "attention_wH": 3, "attention_wW": 3}
"""NABLA's settings in the released 10-second models, for a checkpoint that does not say."""
_POSITIONS = 128
"""The number of tokens along each axis that the rotary tables hold."""
_VIDEO_PIPELINE, _IMAGE_PIPELINE = "kandinsky5/pipeline_kandinsky.py", "kandinsky5/pipeline_kandinsky_t2i.py"
_OTHER_WIDTHS = {
    2560: "kandinskylab/Kandinsky-5.0-T2I-Lite-sft-Diffusers",
    4096: "kandinskylab/Kandinsky-5.0-T2V-Pro-sft-5s-Diffusers",
}


class KandinskySettings(PartSettings):
    """Kandinsky 5 Lite or Pro, in diffusers' layout."""

    family: ChangesStep[Literal["kandinsky5"]]
    """The kind of model."""
    text_encoder_2: LocationOrName | None = None
    """CLIP, in place of that under `path`: a file, a folder or a Hub id."""
    tokenizer_2: LocationOrName | None = None
    """CLIP's tokenizer, in place of that under `path`: a folder or a Hub id."""
    attention: ChangesStep[Literal["dense", "nabla"] | None] = None
    """NABLA attends only to the blocks of tokens that matter most. By default, as the checkpoint was trained."""
    nabla_keep: ChangesStep[Annotated[float, Field(gt=0, le=1)] | None] = None
    """The share of the estimated attention that NABLA keeps. By default the checkpoint's, or 0.9."""
    nabla_sides: ChangesStep[Literal["bucket", "stretch"]] = "bucket"
    """How NABLA's sides become multiples of 128: by choosing such buckets, or by stretching clips as musubi does."""
    text_tokens: ChangesStep[Annotated[int, Field(gt=0, le=TEXT_TOKENS)] | None] = None
    """How many of a prompt's tokens the network reads. By default Kandinsky's own 256, or 512 in the image model."""
    repeat_prompt: ChangesStep[bool] = False
    """In training, repeat the prompt once for each latent frame, as musubi-tuner does."""
    rope_scale: ChangesStep[PositiveFloat | None] = None
    """What spatial positions are divided by. By default 2 at about 480p, 3.16 at other sizes, and 1 for images."""
    frame_input: ChangesStep[Literal["sample", "channels"]] = "sample"
    """Whether conditioning frames replace the noisy sample's, or go in the channels beside it, as in musubi-tuner."""


def templates() -> dict[str, str]:
    """For `video` and `image`, the text around a prompt, which goes in place of `{}`.

    The weights were trained with a misspelling in it, which diffusers has since corrected.
    """
    pipelines = {"video": _VIDEO_PIPELINE, "image": _IMAGE_PIPELINE}
    return {
        kind: diffusers_constant(pipeline, "self.prompt_template").replace("a prompt engineer", "a promt engineer")
        for kind, pipeline in pipelines.items()
    }


class Kandinsky(ReleasedFamily):
    name = "kandinsky5"
    settings_type = KandinskySettings
    usual_weights = "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers"
    releases: ClassVar[Mapping[str, Release]] = {
        "kandinsky5-lite": Release(usual_weights),
        "kandinsky5-pro": Release(_OTHER_WIDTHS[4096]),
    }
    part_names = (*ReleasedFamily.part_names, "text_encoder_2")
    tokenizer_names = ("tokenizer", "tokenizer_2")
    derivations = DERIVATIONS
    classes = ("Kandinsky5Transformer3DModel",)
    telltale_modules = ("visual_embeddings",)
    tasks: tuple[str, ...] = ("t2v", "i2v", "key_frames_to_v")
    geometry = Geometry(spatial=8, patch=2, resolution=(768, 512), frames=121)
    defaults: ClassVar[Tables] = {
        "train": {
            "learning_rate": 1e-5,
            "optimizer": "adamw",
            "warmup_steps": 100,
            "timesteps": "lognorm",
            "shift": 5.0,
        },
        "sampling": {"steps": 50, "guidance": 5.0, "shift": 5.0},
    }
    lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}
    first_defaults: ClassVar[Tables] = {
        "model": FIRST_PARTS
        | dict.fromkeys(("text_encoder_2", "tokenizer_2", "attention", "nabla_keep", "rope_scale"))
        | {"nabla_sides": "bucket", "text_tokens": 512, "repeat_prompt": False, "frame_input": "sample"},
        "train": {"optimizer": "adamw", "warmup_steps": 100, "shift": 5.0},
    }
    first_lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}

    def __init__(self, settings: KandinskySettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        self.config = self.part_config("transformer", self.classes[0])
        self.vae_config = self.part_config("vae", VIDEO_VAE, IMAGE_VAE)
        self.still = self.vae_config["_class_name"] == IMAGE_VAE
        """Whether this is the model that makes only images."""
        if self.config["in_visual_dim"] != self.channels or (self.still and self.config["visual_cond"]):
            raise InputError(
                f"The transformer at {self.parts.path} does not take the latents of its VAE alone; "
                "use the model's own VAE, and a checkpoint that is not for image editing."
            )
        if not self.config["visual_cond"]:
            self.tasks = ("t2v",)
            if settings.frame_input == "channels":
                raise InputError("This Kandinsky model has no channels for frames; leave out model.frame_input.")
        if self.still:
            self.geometry = replace(self.geometry, resolution=(1024, 1024), frames=1)

        if (settings.attention or self.config.get("attention_type")) == "nabla":
            self._use_nabla()
        elif settings.nabla_keep or settings.nabla_sides == "stretch":
            raise InputError('model.nabla_keep and nabla_sides need NABLA; drop them, or set attention = "nabla".')
        else:
            self.config["attention_type"] = "regular"

    def release_like(self, shapes: Shapes) -> str:
        return _OTHER_WIDTHS.get(shapes.get("visual_embeddings.in_layer.weight", (0,))[0], self.usual_weights)

    def outline(self, config: Mapping[str, Any]) -> Shapes:
        return {"visual_embeddings.in_layer.weight": (config.get("model_dim", 0),)}

    def _use_nabla(self) -> None:
        self.config |= {key: self.config.get(key) or value for key, value in _NABLA.items()}
        keep = self.settings.nabla_keep or self.config["attention_P"]
        self.config |= {"attention_type": "nabla", "attention_P": keep}
        if self.settings.nabla_sides == "stretch":
            self.geometry = replace(self.geometry, stretch=NABLA_SIDE)
        else:
            self.geometry = replace(self.geometry, multiple=NABLA_SIDE)

    @property
    def heads(self) -> int:
        return self.config["model_dim"] // sum(self.config["axes_dims"])

    @property
    def channels(self) -> int:
        return self.vae_config["latent_channels"]

    def sampling_defaults(self) -> dict[str, Any]:
        scheduler = self.pipeline_config("scheduler/scheduler_config.json")
        shift = {"shift": scheduler["shift"]} if "shift" in scheduler else {}
        if self.still:
            return ({} if self.early_run else {"shift": 3.0}) | shift | {"guidance": 3.5}
        return shift | {"negative_prompt": diffusers_constant(_VIDEO_PIPELINE, "negative_prompt")}

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        from diffusers import FlowMatchEulerDiscreteScheduler

        return Scheduled(FlowMatchEulerDiscreteScheduler.from_config({"shift": shift}), steps, start, shift)

    def encoder_parts(self) -> dict[str, dict[str, int]]:
        text = {"text_encoder": QWEN_PARAMETERS, "text_encoder_2": 123_060_480}
        return {CODEC: {"vae": 83_819_683 if self.still else 246_478_803}, TEXT: text}

    def codec(self) -> EncoderSpec:
        weights, config = self.parts.weights("vae"), self.vae_config
        tile, stretch = self.settings.vae_tile or None, self.geometry.stretch

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.kandinsky5.codec import KandinskyCodec

            return KandinskyCodec(weights, config, tile, stretch, device, dtype)

        return EncoderSpec(load, (weights,), {"config": config, "tile": tile, "stretch": stretch})

    def codec_cost(self) -> CodecCost:
        return vae_cost(self.vae_config, still=self.still)

    def text_encoder(self) -> EncoderSpec:
        language = self.qwen()
        clip = self.pretrained("text_encoder_2", "tokenizer_2", in_comfyui("sd1_tokenizer"))

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.kandinsky5.encoders import TextEncoder

            return TextEncoder(language, clip, device, dtype)

        return EncoderSpec(load, language.files + clip.files, templates())

    @property
    def text_tokens(self) -> int:
        """How many of a prompt's tokens the network reads."""
        return self.settings.text_tokens or (TEXT_TOKENS if self.still else _VIDEO_TEXT_TOKENS)

    def prompt_limit(self) -> PromptLimit:
        return qwen_limit(self.qwen(), self.text_tokens, tidy)

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        self.check_reach(spec, _POSITIONS, still=self.still)
        return [
            EncodeRequest(TEXT, text=spec.captions[view], options={"template": "video" if spec.frames > 1 else "image"})
        ]

    def network(self) -> "KandinskyNetwork":
        from kinoloom.families.kandinsky5.network import KandinskyNetwork

        settings = self.settings
        return KandinskyNetwork(
            self.config,
            text_tokens=self.text_tokens,
            rope_scale=settings.rope_scale or (1.0 if self.still else None),
            repeats_prompt=settings.repeat_prompt,
            injects_frames=settings.frame_input == "sample",
        )

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.batch import Conditioning

        config = network.transformer.config
        return Conditioning("t2v", ({"text": noise(4, config.in_text_dim), "pooled": noise(config.in_text_dim2)},))

    def export_formats(self) -> Formats:
        """The export formats, which all use the same tensor names."""
        musubi = {"ss_network_module": "networks.lora_kandinsky", "ss_base_model_version": "kandinsky5"}
        kohya = Dialect(adapts=("text_transformer_blocks.", "visual_transformer_blocks."), metadata=musubi)
        return Formats(
            {"diffusers": Dialect(), "kohya": kohya, "comfyui": Dialect(), "native": Dialect()},
            probe_side=NABLA_SIDE // self.geometry.spatial if self.config["attention_type"] == "nabla" else 4,
        )
