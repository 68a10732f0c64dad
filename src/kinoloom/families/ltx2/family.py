"""LTX-2's settings, files and inputs. The transformer's config says which of its versions it is."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kinoloom.core.errors import InputError
from kinoloom.core.flow import Solver
from kinoloom.core.geometry import AudioGeometry, Geometry
from kinoloom.data.specs import ConditionInput, VideoSpec
from kinoloom.families.base import (
    AUDIO_CODEC,
    TEXT,
    Encoder,
    EncodeRequest,
    EncoderSpec,
    GuidanceStep,
    Noise,
    PromptLimit,
    Release,
    Sources,
    Tables,
    Tensors,
)
from kinoloom.families.common.family import ReleasedFamily
from kinoloom.families.common.files import Shapes, read_config, read_shapes
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import FIRST_PARTS, Layout
from kinoloom.families.formats import Formats
from kinoloom.families.ltx2 import tokenizer
from kinoloom.families.ltx2.conditions import prepared
from kinoloom.families.ltx2.configs import CLASSES, Config, version_of
from kinoloom.families.ltx2.costs import SOUND_BYTES, released_parts, vae_cost
from kinoloom.families.ltx2.files import UNDISTILLED, StoredPart, layout, with_held_parts
from kinoloom.families.ltx2.formats import ltx2_formats
from kinoloom.families.ltx2.names import TRANSFORMER, part_of
from kinoloom.families.ltx2.sampling import Guidance, distilled_schedule, owner_defaults, schedule
from kinoloom.families.ltx2.settings import Ltx2Settings
from kinoloom.families.ltx2.tokenizer import TEXT_TOKENS
from kinoloom.families.tiling import CodecCost

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.ltx2.network import Ltx2Network

_HUB_IDS = {"2.0": "Lightricks/LTX-2", "2.3": "diffusers/LTX-2.3-Diffusers", "2.5": "Lightricks/LTX-2.5-Diffusers"}
_TASKS = ("t2v", "i2v", "key_frames_to_v", "extend", "v2v", "control", "v2a", "a2v")
_AUDIO = AudioGeometry(
    rate=16_000, channels=2, latent_channels=128, tokens_per_second=25, decoded_rate=48_000, native=True
)
_OTHER_PARTS = ("audio_vae", "vocoder", "connectors", "text_projection")
_SAMPLING_KEYS = ("distilled", "stg", "stg_blocks", "modality_guidance", "guidance_rescale")


class Ltx2(ReleasedFamily):
    name = "ltx2"
    settings_type = Ltx2Settings
    usual_weights = _HUB_IDS["2.3"]
    part_names = (*ReleasedFamily.part_names, *_OTHER_PARTS)
    classes = CLASSES["transformer"]
    telltale_modules = ("audio_patchify_proj", "audio_proj_in")
    names = TRANSFORMER
    tasks = _TASKS
    audio_codec_bytes = SOUND_BYTES
    geometry = Geometry(spatial=32, temporal=8, multiple=32, fps=24, resolution=(960, 544), frames=89, audio=_AUDIO)
    releases: ClassVar[Mapping[str, Release]] = {f"ltx{name}": Release(id_, _TASKS) for name, id_ in _HUB_IDS.items()}
    defaults: ClassVar[Tables] = {
        "data": {"audio": True},
        "train": {"learning_rate": 1e-5, "optimizer": "adamw", "timesteps": "token_shift"},
        "lora": {"targets": ["to_q", "to_k", "to_v", "to_out.0"]},
        "sampling": {"shift": 1.0},
    }
    lora_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}
    first_defaults: ClassVar[Tables] = {
        "model": FIRST_PARTS
        | dict.fromkeys((*_OTHER_PARTS, *_SAMPLING_KEYS, "image_crf"))
        | {"reference_downscale": 1, "key_frame_marker": False},
    }

    def __init__(self, settings: Ltx2Settings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        self.parts = with_held_parts(replace(self.parts, listed_only=True))
        self.config = config = self.config_of("transformer")
        self.version = version_of(config)
        if config.get("rope_type") != "split" or config.get("patch_size", 1) != 1:
            raise InputError(
                f"The transformer of {settings.base_model} is unlike any released LTX-2, which have split rotary "
                "embeddings and no patches; use a released model, or one that was tuned from it."
            )
        if (beyond := max(settings.stg_blocks or (0,))) >= config["num_layers"]:
            raise InputError(
                f"model.stg_blocks has {beyond}, but the blocks are numbered from 0 to {config['num_layers'] - 1}; "
                "choose among them."
            )
        temporal, spatial, _ = config.get("vae_scale_factors", (8, 32, 32))
        multiple = max(spatial * settings.reference_downscale, 16)
        width, height = (side // multiple * multiple for side in self.geometry.resolution)
        self.audio = replace(
            _AUDIO,
            latent_channels=config["audio_in_channels"],
            decoded_rate=24_000 if self.version == "2.0" else 48_000,
        )
        self.geometry = replace(
            self.geometry,
            spatial=spatial,
            temporal=temporal,
            multiple=multiple,
            resolution=(width, height),
            audio=self.audio,
        )
        self.prompt_bytes = 2 * TEXT_TOKENS * sum(self._prompt_widths().values())

    def layout(self) -> Layout:
        return layout(distilled_too=Path(self._path()).is_dir())

    def outline(self, config: Mapping[str, Any]) -> Shapes:
        marks = {"2.0": (), "2.3": ("prompt_scale_shift_table", "ff.net.2.bias"), "2.5": ("prompt_scale_shift_table",)}
        return {f"transformer_blocks.0.{name}": () for name in marks[version_of(config)]}

    def release_like(self, shapes: Shapes) -> str:
        marks = {"cross_attn_mod": "prompt_scale_shift_table", "ff_bias": "ff.net.2.bias"}
        return _HUB_IDS[version_of({key: f"transformer_blocks.0.{name}" in shapes for key, name in marks.items()})]

    def part(self, name: str) -> StoredPart:
        return StoredPart(name, self.parts.weights(name))

    def config_of(self, name: str) -> Config:
        """A part's own config, or else that under a `path` which the recipe sets, or else what its tensors give."""
        parts = self.parts
        borrows = self.settings.path or not parts.location(name)
        if not (file := parts.own_config(name) or (parts.model_config(name) if borrows else None)):
            return self.part(name).derived_config()
        return self.checked_config(file, name, *CLASSES[name]) if name in CLASSES else read_config(file)

    @property
    def heads(self) -> int:
        return self.config["num_attention_heads"]

    @property
    def channels(self) -> int:
        return self.config["in_channels"]

    def encoder_parts(self) -> dict[str, dict[str, int]]:
        return released_parts(self.version)

    def encoder_sizes(self) -> dict[str, int]:
        """Each encoder's parameters, without those of the other parts that share its files."""

        def size(name: str, released: int) -> int:
            path = self.parts.on_disk(name)
            count = sum(map(math.prod, part_of(name, read_shapes(path)).values())) if path else released
            return 2 * count if name == "vocoder" else count  # it stays in float32

        return {name: sum(size(*each) for each in parts.items()) for name, parts in self.encoder_parts().items()}

    def check_weights(self) -> None:
        import torch

        super().check_weights()
        for load in (self.encoder(AUDIO_CODEC).load, self._load_vocoder):
            load(torch.device("meta"), torch.float32)

    def encoder(self, name: str) -> EncoderSpec:
        return self.audio_codec() if name == AUDIO_CODEC else super().encoder(name)

    def codec(self) -> EncoderSpec:
        stored, config, tile = self.part("vae"), self.config_of("vae"), self.settings.vae_tile or None

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.ltx2.codecs import VideoCodec, load_part

            return VideoCodec(load_part(stored, config, device, dtype), tile)

        return EncoderSpec(load, stored.files, {"tile": tile, "config": config})

    def codec_cost(self) -> CodecCost:
        released = vae_cost(self.version)
        return released if self.channels == 128 else released.widened(self.channels / 128)

    def audio_codec(self) -> EncoderSpec:
        stored, config = self.part("audio_vae"), self.config_of("audio_vae")

        def load(device: "torch.device", dtype: "torch.dtype") -> Any:
            import torch

            from kinoloom.families.ltx2.codecs import SoundCodec, load_part

            # A vocoder's hundred convolutions in a row would turn bfloat16's rounding into noise that can be heard.
            return SoundCodec(
                load_part(stored, config, device, dtype), partial(self._load_vocoder, device, torch.float32)
            )

        return EncoderSpec(load, stored.files, {"config": config})

    def _load_vocoder(self, device: "torch.device", dtype: "torch.dtype") -> Any:
        from kinoloom.families.ltx2.codecs import load_part

        stored = self.part("vocoder")
        vocoder = load_part(stored, self.config_of("vocoder"), device, dtype)
        if (rate := vocoder.config.output_sampling_rate) != self.audio.decoded_rate:
            raise InputError(
                f"The vocoder in {stored.path} makes sound at {rate} Hz, but that of LTX-{self.version} makes it at "
                f"{self.audio.decoded_rate} Hz; give the model's own as model.vocoder."
            )
        return vocoder

    @cached_property
    def vocabulary(self) -> Path:
        """The file that holds the tokenizer: the one that its key names, the text encoder's own, or the model's."""
        parts = self.parts
        has_folder = parts.location("tokenizer") or (
            not parts.location("text_encoder") and parts.processor("tokenizer")
        )
        if not has_folder and (own := tokenizer.within(parts.weights("text_encoder"))):
            return own
        return tokenizer.in_folder(parts.processor("tokenizer") or parts.model.lacks("tokenizer"))

    def text_encoder(self) -> EncoderSpec:
        gemma, projection, connectors = map(self.part, ("text_encoder", "text_projection", "connectors"))
        if gemma.path.suffix == ".gguf":
            raise InputError(f"{gemma.path} is a GGUF file, and Gemma is not read from those; give one in safetensors.")
        whole, connectors_config = self.config_of("text_encoder"), self.config_of("connectors")
        gemma_config = {"model_type": whole.get("model_type", "")} | whole.get("text_config", whole)
        if not gemma_config["model_type"].startswith(needed := "gemma4" if self.version == "2.5" else "gemma3"):
            own = "Lightricks' own Gemma 4" if needed == "gemma4" else "Gemma 3"
            raise InputError(
                f"{gemma.path} is a {gemma_config['model_type'] or 'model of no known type'}, but LTX-{self.version} "
                f"reads prompts with {own}; give that as model.text_encoder."
            )
        vocabulary = self.vocabulary

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.ltx2.encoders import TextEncoder, TextFiles

            files = TextFiles(gemma, gemma_config, vocabulary, projection, connectors, connectors_config)
            return TextEncoder(files, device, dtype)

        files = dict.fromkeys((*gemma.files, vocabulary, *projection.files, *connectors.files))
        return EncoderSpec(load, tuple(files), {"gemma": gemma_config, "connectors": connectors_config})

    def prompt_limit(self) -> PromptLimit:
        return PromptLimit(TEXT_TOKENS, lambda prompt: len(tokenizer.token_ids(self.vocabulary, prompt)))

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        return [EncodeRequest(TEXT, text=spec.captions[view])]

    def condition_requests(self, spec: VideoSpec) -> list[tuple[ConditionInput, list[EncodeRequest]]]:
        crf = self.settings.image_crf
        crf = (18 if self.version == "2.5" else 33) if crf is None else crf
        return [
            (each, [self.latent_request(prepared(each, crf, self.settings.reference_downscale))])
            for each in spec.conditions
        ]

    @property
    def marks_first_frame(self) -> bool:
        return self.settings.key_frame_marker and self.config.get("use_keyframes_abs_pos_embedding", False)

    def network(self) -> "Ltx2Network":
        from kinoloom.families.ltx2.network import Ltx2Network

        return Ltx2Network(self.config, marks_first_frame=self.marks_first_frame)

    def stored(self, part: str) -> Iterator[Named]:
        return self.part(part).tensors()

    def stored_names(self, part: str) -> Iterable[str]:
        return part_of(part, read_shapes(self.parts.weights(part)))

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.batch import Condition, Conditioning

        embeddings = {name: noise(TEXT_TOKENS, width) for name, width in self._prompt_widths().items()}
        views, channels, frames, *sides = latents.shape
        smaller = (max(side // self.settings.reference_downscale, 1) for side in sides)
        conditions = (
            *(Condition("frames", "key_frame", noise(views, channels, 1, *sides), at) for at in {0, frames - 1}),
            Condition("aligned", "source", noise(views, channels, frames, *smaller)),
        )
        return Conditioning("v2v", (embeddings,), conditions)

    def _prompt_widths(self) -> dict[str, int]:
        config = self.config
        if config.get("use_prompt_embeddings", True):
            return dict.fromkeys(("video_text", "audio_text"), int(config["caption_channels"]))
        return {"video_text": config["cross_attention_dim"], "audio_text": config["audio_cross_attention_dim"]}

    def export_formats(self) -> Formats:
        return ltx2_formats(self.parts.on_disk("transformer"), self.settings.reference_downscale)

    @cached_property
    def distilled(self) -> bool:
        """Whether it samples on the distilled schedule. Those weights have the others' shapes, so names must tell."""
        if self.settings.distilled is not None:
            return self.settings.distilled
        names = Path(self.settings.base_model).name, (self.parts.on_disk("transformer") or Path()).name
        if "distilled" in " ".join(names).lower():
            return True
        if self.settings.transformer or self.parts.model.find(f"{UNDISTILLED}/config.json"):
            return False
        return not self.pipeline_config("scheduler/scheduler_config.json").get("use_dynamic_shifting", True)

    def sampling_defaults(self) -> dict[str, Any]:
        return owner_defaults(self.version, distilled=self.distilled)

    def solver_for(self, tokens: int, steps: int, shift: float, start: float = 1.0) -> Solver:
        return distilled_schedule(steps, shift, start) if self.distilled else schedule(tokens, steps, shift, start)

    @cached_property
    def guidance(self) -> Guidance:
        settings = self.settings
        usual = (0.0, 1.0, 0.0) if self.distilled or self.version == "2.0" else (1.0, 3.0, 0.7)
        chosen = settings.stg, settings.modality_guidance, settings.guidance_rescale
        stg, modality, rescale = (default if own is None else own for own, default in zip(chosen, usual, strict=True))
        return Guidance(stg, settings.stg_blocks or (self.config["num_layers"] * 28 // 48,), modality, rescale)

    def guide(self, step: GuidanceStep) -> Tensors:
        return self.guidance.velocities(step)

    def unread_keys(self) -> dict[str, str]:
        causes = {} if self.guidance.stg else {"stg_blocks": "with a model.stg of 0"}
        if not self.config.get("use_keyframes_abs_pos_embedding"):
            causes["key_frame_marker"] = "as this model has no such marker"
        return causes
