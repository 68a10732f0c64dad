"""OmniWeaving's settings and files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, NonNegativeInt, PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.settings import LocationOrName
from kinoloom.core.settings.marks import ChangesStep, KeepsStep
from kinoloom.data.specs import ConditionInput, FrameSlice, Pixels, VideoSpec
from kinoloom.families.base import Encoder, EncodeRequest, EncoderSpec, Noise, Sources, Tables
from kinoloom.families.common.family import Derive, comfyui_qwen_tokenizer
from kinoloom.families.common.files import Shapes, read_config
from kinoloom.families.common.names import Named
from kinoloom.families.common.parts import Layout, Pretrained
from kinoloom.families.common.shapes import whole_qwen_config
from kinoloom.families.formats import Formats
from kinoloom.families.hunyuan15 import files
from kinoloom.families.hunyuan15.family import Hunyuan, HunyuanParts
from kinoloom.families.hunyuan15.formats import hunyuan_formats
from kinoloom.families.omniweaving.prompts import Deepstack, text_request
from kinoloom.families.omniweaving.templates import MODES, OWN, UPSTREAM_FILE, Templates, read_templates

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.hunyuan15.network import HunyuanNetwork
    from kinoloom.families.omniweaving.encoders import MultimodalEncoder


class OmniWeavingSettings(HunyuanParts):
    """OmniWeaving, or HunyuanVideo-1.5 to be taught its tasks, in Tencent's native layout."""

    family: ChangesStep[Literal["omniweaving"]]
    """The kind of model."""
    templates: LocationOrName | None = None
    """The words around prompts: a checkout of OmniWeaving, which its weights need, a TOML file, or `own` for ours."""
    setclip: ChangesStep[bool] = True
    """In a prompt with still images, keep only the states of the text that follows them."""
    deepstack: ChangesStep[Deepstack] = "reference"
    """Where deeper prompt states are added: as in the released weights, `aligned` with their tokens, or `off`."""
    deepstack_layers: ChangesStep[Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]] = (8, 16, 24)
    """The language model's hidden states that are added after the first block, the second, and so on."""
    whole_images: ChangesStep[bool] = True
    """Show the language model references and key frames uncropped, and shrink all that it sees as upstream does."""
    fused_refiner: ChangesStep[bool] = True
    """Train the token refiner's query, key and value as upstream's one matrix, under Muon and as a LoRA."""
    thinking_tokens: KeepsStep[PositiveInt] = 1000
    """The most that thinking mode adds to a prompt."""


class OmniWeaving(Hunyuan):
    name = "omniweaving"
    settings_type = OmniWeavingSettings
    usual_weights = "tencent/HY-OmniWeaving"
    derivations: ClassVar[Mapping[str, Derive]] = {**Hunyuan.derivations, "text_encoder": whole_qwen_config}
    tasks = MODES
    language_parameters = 8_292_166_656
    """The parameter count of the whole of Qwen, with its vision tower and its output layer."""
    defaults: ClassVar[Tables] = {
        **Hunyuan.defaults,
        "train": {**Hunyuan.defaults["train"], "muon_convolutions": True, "muon_early_epsilon": True},
    }
    first_defaults: ClassVar[Tables] = {
        **Hunyuan.first_defaults,
        "model": {
            **Hunyuan.first_defaults["model"],
            "templates": None,
            "setclip": True,
            "deepstack": "reference",
            "deepstack_layers": [8, 16, 24],
            "whole_images": False,
            "fused_refiner": False,
            "thinking_tokens": 1000,
        },
    }

    def __init__(self, settings: OmniWeavingSettings, sources: Sources | None = None) -> None:
        super().__init__(settings, sources)
        if settings.templates not in (None, "own") and not Path(str(settings.templates)).exists():
            raise InputError(f'model.templates {settings.templates} does not exist; correct the path, or use "own".')

    def layout(self) -> Layout:
        """Where each part is kept. A variant that is asked for must be there, as it has no other effect."""
        layout = dict(super().layout())
        return layout | {"transformer": layout["transformer"][:1]} if self.settings.variant else layout

    @cached_property
    def templates(self) -> Templates:
        chosen = self.settings.templates
        if chosen is None and self._released():
            raise InputError(
                f"{self.parts.path} holds OmniWeaving's weights, which need the prompt templates that they were "
                "trained with. These are under Tencent's licence and not part of Kinoloom. Clone "
                "https://github.com/Tencent-Hunyuan/OmniWeaving and set model.templates to the clone, or to its "
                f'{UPSTREAM_FILE}; it is read, never run. To retrain on our wording, set model.templates = "own".'
            )
        return read_templates(OWN if chosen in (None, "own") else Path(chosen))

    def sampling_defaults(self) -> dict[str, Any]:
        """Upstream's shift and guidance, which its sampler sets whatever the checkpoint's scheduler says."""
        return {}

    def image_model(self) -> Pretrained:
        return super().image_model() if self.derives else files.image_model(self.parts)

    def text_encoder(self) -> EncoderSpec:
        templates, settings = self.templates, self.settings
        language = self.qwen() if self.derives else files.language_model(self.parts)
        lone_glyph = self.derives and settings.text_encoder_2
        glyph, lists = self._glyph_model() if lone_glyph else files.glyph_model(self.parts)

        def load(device: "torch.device", dtype: "torch.dtype") -> Encoder:
            from kinoloom.families.omniweaving.encoders import MultimodalEncoder

            return MultimodalEncoder(language, glyph, lists, templates, settings, device, dtype)

        options = settings.model_dump(mode="json", include={"setclip", "deepstack", "deepstack_layers"})
        identity = templates.model_dump(exclude={"thinking"}) | options
        return EncoderSpec(load, language.files + glyph.files + lists, identity)

    def unread_keys(self) -> dict[str, str]:
        return {"deepstack_layers": 'with deepstack = "off"'} if self.settings.deepstack == "off" else {}

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        return [text_request(spec, view, whole=self.settings.whole_images), *self.vision_requests(spec, view)]

    def condition_requests(self, spec: VideoSpec) -> list[tuple[ConditionInput, list[EncodeRequest]]]:
        """The VAE's requests for the conditions. Each reference takes a latent frame after the first."""
        needed = max((condition.at + 1 for condition in spec.of_kind("reference")), default=0)
        if needed >= self.geometry.latent_frames(spec.frames):
            raise InputError(
                f"A video of {spec.frames} frames has no room for {needed} reference image(s); "
                f"use fewer, or at least {needed * self.geometry.temporal + 1} frames."
            )
        return super().condition_requests(spec)

    def think(self, spec: VideoSpec, pixels: Callable[[FrameSlice], Pixels], encoder: Encoder) -> str:
        request = text_request(spec, 0, whole=self.settings.whole_images)
        if (words := self.templates.thinking.get(request.options["mode"])) is None:
            able = ", ".join(self.templates.thinking)
            raise InputError(f"Thinking mode serves {able}, not {spec.task}; sample without it.")
        question = replace(request, text=words[0] + request.text + words[1])
        reply = cast("MultimodalEncoder", encoder).reply(
            question, [pixels(frame_slice) for frame_slice in request.slices]
        )
        return f"{request.text} {reply}".strip()

    def network(self) -> "HunyuanNetwork":
        from kinoloom.families.hunyuan15.network import HunyuanNetwork
        from kinoloom.families.omniweaving.network import DeepstackNetwork, refiner_projections

        deepstack, layers = self.settings.deepstack, len(self.settings.deepstack_layers)
        config = self.transformer_config.values
        if deepstack == "off":
            network = HunyuanNetwork(config)
        else:
            network = DeepstackNetwork(config, layers, trains_projection=deepstack == "aligned")
        if self.settings.fused_refiner:
            network.fused_layers = refiner_projections(network)
        return network

    @property
    def _deepstack_layers(self) -> list[int]:
        return [] if self.settings.deepstack == "off" else list(self.settings.deepstack_layers)

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        conditioning = super().probe(network, latents, noise)
        (embeddings,) = conditioning.embeddings
        deepstack = noise(len(self._deepstack_layers), *embeddings["text"].shape)
        return replace(conditioning, embeddings=(embeddings | {"deepstack": deepstack},))

    def export_formats(self) -> Formats:
        """HunyuanVideo-1.5's formats, with a projection that only OmniWeaving's own program has."""
        plain = hunyuan_formats((self.transformer_config.native or {}) | {"deepstack": self._deepstack_layers})
        remedy = "use --format native, or if deepstack was not trained, leave it out with model.deepstack=off"
        return Formats(
            {
                name: dialect if name == "native" else replace(dialect, lacks=("transformer.mm_in.",), remedy=remedy)
                for name, dialect in plain.dialects.items()
            }
        )

    def stored(self, part: str) -> Iterator[Named]:
        from kinoloom.families.omniweaving.network import silent_projection

        config, wanted = self.transformer_config, self.settings.deepstack != "off"
        described = not self.settings.transformer or self.parts.own_config(part)  # or the config is of other weights
        has_projection = bool(described and (config.native or {}).get("deepstack"))
        for name, tensor in super().stored(part):
            has_projection |= name.startswith("mm_in.")
            if wanted or not name.startswith("mm_in."):
                yield name, tensor
        if wanted and not has_projection:
            yield from silent_projection(config.values)

    def _can_derive(self, shapes: Shapes) -> bool:
        """Qwen must be one file that has a tokenizer, as OmniWeaving's own download has none to give."""
        language = Path(self.settings.text_encoder or "")
        has_tokenizer = self.settings.tokenizer or comfyui_qwen_tokenizer(language)
        return bool(language.is_file() and has_tokenizer) and super()._can_derive(shapes)

    def _released(self) -> bool:
        """Whether the weights are OmniWeaving's and not HunyuanVideo-1.5's: they have deepstack or a tuned language
        model.
        """
        if self.derives:
            return any(name.startswith("mm_in.") for name in self.stored_names("transformer"))
        config = self.parts.model_config("transformer")
        return bool((config and read_config(config).get("deepstack")) or self.parts.model.find(files.TUNED))
