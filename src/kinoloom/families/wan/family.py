"""Wan's settings, files and inputs. The checkpoint's configs say which of its models it is."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kinoloom.core.errors import InputError
from kinoloom.core.flow import Solver
from kinoloom.core.geometry import Geometry
from kinoloom.data.specs import ConditionInput, VideoSpec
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
from kinoloom.families.common.family import VISION, ReleasedFamily, needs_no_files
from kinoloom.families.common.files import Shapes, read_config, read_shapes
from kinoloom.families.common.hub import TOP
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import FIRST_PARTS, Layout, Parts, Pretrained
from kinoloom.families.common.prompts import tidy
from kinoloom.families.common.solvers import unipc
from kinoloom.families.formats import Formats
from kinoloom.families.tiling import CodecCost
from kinoloom.families.wan import tokenizer
from kinoloom.families.wan.configs import (
    DERIVATIONS,
    NATIVE_CLASS,
    TRANSFORMER_CLASS,
    WAN_VAE,
    from_native,
    released_vae,
    transformer_config,
)
from kinoloom.families.wan.costs import vae_cost
from kinoloom.families.wan.experts import (
    HIGH,
    LOW,
    NOISE,
    OWN_FOLDERS,
    check_distinct,
    find_experts,
    looks_like_one,
)
from kinoloom.families.wan.formats import wan_formats
from kinoloom.families.wan.names import TRANSFORMER
from kinoloom.families.wan.sampling import owner_defaults
from kinoloom.families.wan.settings import WanSettings

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.wan.network import WanNetwork

WAN_VAE_PARAMETERS = 126_892_531
TEXT_TOKENS = tokenizer.TEXT_TOKENS

_LAYOUT = {
    HIGH: (HIGH, OWN_FOLDERS[HIGH], TOP),
    LOW: (LOW, OWN_FOLDERS[LOW]),
    "vae": ("vae", "Wan2.1_VAE.pth", "Wan2.2_VAE.pth"),
    "text_encoder": ("text_encoder", "models_t5_umt5-xxl-enc-bf16.pth"),
    "tokenizer": ("tokenizer", "google/umt5-xxl"),
    "image_encoder": ("image_encoder", "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"),
}
_5B_CHANNELS = 48


def wan_codec(parts: Parts, config: dict[str, Any]) -> EncoderSpec:
    """The spec of Wan's VAE, for every family that has it."""
    weights, tile = parts.weights("vae"), parts.settings.vae_tile or None

    def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
        from kinoloom.families.wan.codec import WanCodec

        return WanCodec(weights, config, tile, device, dtype)

    return EncoderSpec(load, (weights,), {"tile": tile, "config": config})


class Wan(ReleasedFamily):
    name = "wan"
    settings_type = WanSettings
    usual_weights = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    part_names = (*ReleasedFamily.part_names, LOW, "image_encoder")
    classes = (TRANSFORMER_CLASS, NATIVE_CLASS)
    derivations = DERIVATIONS
    telltale_modules = ("patch_embedding",)
    names = TRANSFORMER
    tasks: tuple[str, ...] = ("t2v", "i2v", "key_frames_to_v")
    geometry = Geometry(spatial=8, patch=2, fps=16, resolution=(832, 480), frames=81)
    releases: ClassVar[Mapping[str, Release]] = {
        "wan2.1": Release("Wan-AI/Wan2.1-T2V-14B-Diffusers"),
        "wan2.1-14b": Release("Wan-AI/Wan2.1-T2V-14B-Diffusers"),
        "wan2.1-1.3b": Release(usual_weights),
        "wan2.1-i2v": Release("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", ("i2v",)),
        "wan2.1-flf2v": Release("Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers", ("key_frames_to_v",)),
        "wan2.2": Release("Wan-AI/Wan2.2-T2V-A14B-Diffusers"),
        "wan2.2-t2v": Release("Wan-AI/Wan2.2-T2V-A14B-Diffusers"),
        "wan2.2-i2v": Release("Wan-AI/Wan2.2-I2V-A14B-Diffusers", ("i2v", "key_frames_to_v")),
        "wan2.2-5b": Release(
            "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
            ("t2v", "i2v"),
            Geometry(spatial=16, patch=2, multiple=32, fps=24, resolution=(1280, 704), frames=121),
        ),
    }
    defaults: ClassVar[Tables] = {
        "train": {
            "learning_rate": 1e-5,
            "optimizer": "adamw",
            "warmup_steps": 100,
            "timesteps": "uniform",
            "shift": 3.0,
        },
        "sampling": {"steps": 50, "guidance": 5.0, "shift": 3.0},
    }
    lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}
    first_defaults: ClassVar[Tables] = {
        "model": FIRST_PARTS
        | dict.fromkeys(("transformer_2", "image_encoder", "expert_boundary"))
        | {"trains": "both", "load_other_expert": True},
        "train": {"optimizer": "adamw", "warmup_steps": 100, "timesteps": "uniform"},
    }
    first_lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}

    def __init__(self, settings: WanSettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        pipeline = self.pipeline_config("model_index.json")
        experts = find_experts(settings, self.parts, pipeline, derives=self.derives, early_run=self.early_run)
        if experts:
            self.parts = replace(self.parts, settings=settings.replace(**dict.fromkeys(NOISE) | experts.locations))
        self.trained, self.network_parts = (experts.trained, experts.loaded) if experts else ((HIGH,), (HIGH,))
        self.configs = {name: self._transformer_config(name, expert=bool(experts)) for name in self.network_parts}
        self.config = self.configs[self.trained[0]]
        if experts:
            released = 0.875 if self.config["in_channels"] == self.channels else 0.9
            self.boundary = settings.expert_boundary or pipeline.get("boundary_ratio") or released

        is_5b = not self.early_run and self.config["in_channels"] == self.channels == _5B_CHANNELS
        self.injects_frames = bool(pipeline.get("expand_timesteps", is_5b))
        """Whether the first frame is given inside the sample, as in the 5B model, or in channels beside it."""
        self.tasks = self._tasks()
        spatial, patch = self.vae_config.get("scale_factor_spatial") or 8, self.config["patch_size"][1]
        self.geometry = replace(self.geometry, spatial=spatial, patch=patch, multiple=max(spatial * patch, 16))
        if self.injects_frames:
            self.geometry = replace(self.geometry, fps=24, resolution=(1280, 704), frames=121)
        if self.boundary:
            ranges = {HIGH: (self.boundary, 1.0), LOW: (0.0, self.boundary)}
            self.experts = tuple(ranges[name] for name in self.trained)

    def layout(self) -> Layout:
        return _LAYOUT

    @property
    def main_part(self) -> str:
        return LOW if self.settings.transformer_2 and not self.settings.transformer else HIGH

    def outline(self, config: Mapping[str, Any]) -> Shapes:
        if config.get("_class_name") == NATIVE_CLASS:
            file = self.parts.config_file(self.main_part)
            config = self._from_native(file, expert=looks_like_one(str(file)))
        width = config.get("num_attention_heads", 0) * config.get("attention_head_dim", 0)
        marks = {"image_dim": "img_emb.proj.0.weight", "pos_embed_seq_len": "img_emb.emb_pos"}
        shapes: Shapes = {name: () for key, name in marks.items() if config.get(key)}
        return shapes | {"patch_embedding.weight": (width, config.get("in_channels", 0))}

    def release_like(self, shapes: Shapes) -> str:
        """The Hub id of the release.

        A Wan 2.2 expert for text has the shapes of Wan 2.1, so keys and names must tell.
        """
        width, channels, *_ = shapes.get("patch_embedding.weight", (0, 0))
        if any(name.endswith((".emb_pos", ".pos_embed")) for name in shapes):
            return "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers"
        if any(name.startswith(("img_emb.", "condition_embedder.image_embedder.")) for name in shapes):
            return "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
        if channels in (36, 48):
            return "Wan-AI/Wan2.2-I2V-A14B-Diffusers" if channels == 36 else "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
        if self._asks_for_experts():
            return "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
        return "Wan-AI/Wan2.1-T2V-14B-Diffusers" if width == 5120 else self.usual_weights

    def _asks_for_experts(self) -> bool:
        settings = self.settings
        by_name = not self.early_run and settings.transformer and looks_like_one(settings.transformer)
        return bool(settings.transformer_2 or settings.trains != "both" or by_name)

    def _transformer_config(self, name: str, *, expert: bool) -> dict[str, Any]:
        parts = self.parts
        lacks_low = name == LOW and not self.derives and not (parts.own_config(LOW) or parts.model_config(LOW))
        file = parts.model_config(HIGH) if lacks_low and parts.location(LOW) else None
        found = file or self.find_config(name)
        if not isinstance(found, Path):
            return found
        if (native := read_config(found)).get("_class_name") != NATIVE_CLASS:
            return self.checked_config(found, name, TRANSFORMER_CLASS)
        config = self._from_native(found, expert=expert)
        if not (weights := parts.on_disk(name)) or weights != found.parent:
            return config
        with suppress(KeyError):  # loading names the tensor that is missing
            stored = transformer_config(read_shapes(weights), native["num_heads"])
            config |= {key: stored[key] for key in ("text_dim", "image_dim", "added_kv_proj_dim", "pos_embed_seq_len")}
        return config

    def _from_native(self, file: Path, *, expert: bool) -> dict[str, Any]:
        try:
            return from_native(read_config(file), expert=expert)
        except KeyError as error:
            raise InputError(f"{file} lacks the key {error}; download the model again.") from error

    @cached_property
    def vae_config(self) -> dict[str, Any]:
        """The VAE's config.

        Wan's own VAE has none, and until it is downloaded it is taken for the release that fits the network.
        """
        parts = self.parts
        if not (parts.on_disk("vae") or parts.own_config("vae") or parts.model_config("vae")):
            with suppress(ValueError):
                return released_vae(self.config["out_channels"])
        return self.part_config("vae", WAN_VAE)

    def _tasks(self) -> tuple[str, ...]:
        taken = self.config["in_channels"]
        if taken == self.channels:
            return ("t2v", "i2v") if self.injects_frames else ("t2v",)
        if taken != 2 * self.channels + self.geometry.temporal:
            raise InputError(
                f"The transformer at {self.parts.path} takes {taken} channels, which no Wan model does with a VAE of "
                f"{self.channels}; use the model's own VAE, and a text- or image-to-video checkpoint."
            )
        if self.config.get("image_dim"):
            return ("key_frames_to_v",) if self.config.get("pos_embed_seq_len") else ("i2v",)
        return ("i2v", "key_frames_to_v")

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.vae_config["z_dim"]

    def sampling_defaults(self) -> dict[str, Any]:
        """Wan's own sampling values.

        The schedulers in diffusers' layout have the shift of 480p I2V even where Wan uses another.
        """
        shift = self.pipeline_config("scheduler/scheduler_config.json").get("flow_shift")
        if self.early_run:
            return {"shift": shift} if shift else {}
        named = re.findall(r"(480|720)p", f"{self.parts.path} {self.settings.transformer}".lower())
        at_720p = named[-1] == "720" if named else shift == 5
        return owner_defaults(self.tasks[0], experts=bool(self.boundary), at_720p=at_720p)

    @property
    def always_sees(self) -> bool:
        return bool(self.config.get("image_dim"))

    def check_weights(self) -> None:
        super().check_weights()
        if len(self.network_parts) == 2 and not self.early_run:
            check_distinct(*map(self.parts.weights, NOISE))

    def amendment(self, request: EncodeRequest) -> str | None:
        if request.encoder == TEXT and tokenizer.is_misread_by_t5(self.umt5.processor, tidy(request.text)):
            return "unknown token"
        return None

    def solver(self, steps: int, shift: float, start: float = 1.0) -> Solver:
        return unipc(steps, shift, start)

    def encoder_parts(self) -> dict[str, dict[str, int]]:
        vision = {VISION: {"image_encoder": 630_766_080}} if self.config.get("image_dim") else {}
        vae = 704_688_668 if self.injects_frames else WAN_VAE_PARAMETERS
        return {CODEC: {"vae": vae}, TEXT: {"text_encoder": 5_680_910_336}} | vision

    def codec(self) -> EncoderSpec:
        return wan_codec(self.parts, self.part_config("vae", WAN_VAE))

    def codec_cost(self) -> CodecCost:
        return vae_cost(self.vae_config)

    @cached_property
    def umt5(self) -> Pretrained:
        return self.pretrained("text_encoder", "tokenizer", tokenizer.nearby)

    def text_encoder(self) -> EncoderSpec:
        umt5 = self.umt5

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.wan.encoders import TextEncoder

            return TextEncoder(umt5, device, dtype)

        return EncoderSpec(load, umt5.files)

    def image_encoder(self) -> EncoderSpec:
        clip = self.pretrained("image_encoder", "image_processor", needs_no_files)

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.wan.encoders import ImageEncoder

            return ImageEncoder(clip, device, dtype)

        return EncoderSpec(load, clip.files)

    def unread_keys(self) -> dict[str, str]:
        causes = {} if self.config.get("image_dim") else {"image_encoder": "as this model takes no image embeddings"}
        if self.boundary is None:
            return causes | {"load_other_expert": "as this model has one expert"}
        return causes | ({"load_other_expert": 'with trains = "both"'} if self.settings.trains == "both" else {})

    def prompt_limit(self) -> PromptLimit:
        return PromptLimit(TEXT_TOKENS, lambda prompt: tokenizer.token_count(self.umt5.processor, tidy(prompt)))

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        seen = self._ends(spec) if self.config.get("image_dim") else {}
        frames = [
            EncodeRequest(VISION, (condition.slices[view],), options={"state": end}) for end, condition in seen.items()
        ]
        return [EncodeRequest(TEXT, text=spec.captions[view]), *frames]

    def condition_requests(self, spec: VideoSpec) -> list[tuple[ConditionInput, list[EncodeRequest]]]:
        """One request for all conditioning frames, as a video that is grey elsewhere, named by the ends it holds."""
        ends = self._ends(spec)
        if self.injects_frames or not ends:
            return super().condition_requests(spec)
        slices = tuple(condition.slices[0] for condition in ends.values())
        options = {"frames": spec.frames, "place": [0 if end == "first" else spec.frames - 1 for end in ends]}
        return [(ConditionInput("frames", "+".join(ends), slices[:1]), [EncodeRequest(CODEC, slices, options=options)])]

    def _ends(self, spec: VideoSpec) -> dict[str, ConditionInput]:
        last = self.geometry.latent_frames(spec.frames) - 1
        for condition in spec.conditions:
            if condition.at not in (0, last):
                raise InputError(
                    f"A key frame falls at frame {condition.at * self.geometry.temporal} of {spec.frames}, "
                    "but Wan takes "
                    "only the first and the last; give just those, and leave "
                    "key_frame_indices or key_times at their defaults."
                )
        return {"last" if condition.at else "first": condition for condition in spec.conditions}

    def network(self) -> "WanNetwork":
        from kinoloom.families.wan.network import WanNetwork

        return WanNetwork(self.configs, self.trained, self.boundary, injects_frames=self.injects_frames)

    def network_options(self) -> dict[str, Any]:
        return super().network_options() | {"expand_timesteps": self.injects_frames}

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.batch import Condition, Conditioning

        config = self.config
        embeddings = {"text": noise(4, config["text_dim"])}
        if width := config.get("image_dim"):
            embeddings["first"] = noise((config.get("pos_embed_seq_len") or 8) // 2, width)
        if config["in_channels"] == self.channels:
            return Conditioning("t2v", (embeddings,))
        return Conditioning("i2v", (embeddings,), (Condition("frames", "first", noise(*latents.shape)),))

    def export_formats(self) -> Formats:
        return wan_formats(self.tasks, tuple(self.configs), has_experts=bool(self.boundary))

    def stored(self, part: str) -> Iterator[Named]:
        """A part's tensors, without the norm that early conversions to diffusers hold and never ran."""
        return (named for named in super().stored(part) if not named[0].endswith(".norm_added_q.weight"))
