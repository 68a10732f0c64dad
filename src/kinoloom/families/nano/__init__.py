"""HunyuanVideo-1.5's transformer at a size for a laptop, with encoders that have no weights to download."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import AudioGeometry, Geometry
from kinoloom.core.settings.marks import ChangesStep
from kinoloom.core.tasks import TASKS
from kinoloom.data.specs import VideoSpec
from kinoloom.families.base import (
    AUDIO_CODEC,
    CODEC,
    TEXT,
    EncodeRequest,
    EncoderSpec,
    Family,
    ModelSettings,
    Noise,
    PromptLimit,
    Sources,
    Tables,
)
from kinoloom.families.formats import Formats
from kinoloom.families.hunyuan15.formats import hunyuan_formats

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Conditioning
    from kinoloom.families.network import Network

CHANNELS = 48
PLACE_CHANNELS = 16
TEXT_WIDTH = 96
MOST_WORDS = 128
SOUND = AudioGeometry(rate=16_000, channels=1, latent_channels=CHANNELS, tokens_per_second=16, decoded_rate=16_000)


class NanoSettings(ModelSettings):
    family: ChangesStep[Literal["nano"]]
    """The kind of model."""
    blocks: ChangesStep[PositiveInt] = 3
    """Transformer blocks."""
    heads: ChangesStep[PositiveInt] = 4
    """Attention heads. Each adds 32 to the width. With fewer than 4, the model is slow to heed its prompt."""


class Nano(Family):
    name = "nano"
    settings_type = NanoSettings
    tasks = tuple(TASKS)
    geometry = Geometry(spatial=8, resolution=(64, 64), frames=9, audio=SOUND)
    most_views = 16
    prompt_bytes = 16 * TEXT_WIDTH * 4
    defaults: ClassVar[Tables] = {
        "train": {
            "steps": 800,
            "batch": 16,
            "micro_batch": 16,
            "learning_rate": 4e-3,
            "timesteps": "uniform",
            "shift": 4.0,
            "warmup_steps": 20,
            "checkpointing": "none",
        },
        "sampling": {"steps": 20, "guidance": 2.0, "shift": 3.0},
    }
    first_defaults: ClassVar[Tables] = {
        "model": {"path": None, "blocks": 3, "heads": 4},
        "train": {"steps": 800, "batch": 16, "micro_batch": 16, "learning_rate": 4e-3}
        | {"timesteps": "uniform", "shift": 4.0, "warmup_steps": 20, "checkpointing": "none"},
    }

    def __init__(self, settings: NanoSettings, sources: Sources | None = None) -> None:
        if settings.path is not None:
            raise InputError(f"model.path {settings.path} is not an earlier run; correct it, or leave it out for nano.")
        super().__init__(settings, sources)

    @property
    def heads(self) -> int:
        return self.settings.heads

    @property
    def channels(self) -> int:
        return CHANNELS

    @property
    def config(self) -> dict[str, Any]:
        """The config for diffusers' `HunyuanVideo15Transformer3DModel`."""
        return {
            "in_channels": 2 * CHANNELS + 1 + PLACE_CHANNELS,
            "out_channels": CHANNELS,
            "num_attention_heads": self.heads,
            "attention_head_dim": 32,
            "num_layers": self.settings.blocks,
            "num_refiner_layers": 1,
            "text_embed_dim": TEXT_WIDTH,
            "text_embed_2_dim": 8,
            "image_embed_dim": 8,
            "rope_axes_dim": (8, 12, 12),
            "rope_theta": 16.0,  # the grid is a few tokens across, and slow angles would not tell them apart
        }

    def encoder(self, name: str) -> EncoderSpec:
        def load(device: "torch.device", dtype: "torch.dtype") -> Any:
            from kinoloom.families.nano.audio import SpectrumCodec
            from kinoloom.families.nano.encoders import CosineCodec, encode_words

            if name == AUDIO_CODEC:
                return SpectrumCodec()
            return CosineCodec() if name == CODEC else encode_words

        return EncoderSpec(load, identity="nano 1")

    def prompt_limit(self) -> PromptLimit:
        return PromptLimit(MOST_WORDS, lambda prompt: len(words_of(prompt)))

    def prompt_requests(self, spec: VideoSpec, view: int) -> list[EncodeRequest]:
        camera = spec.view_ids[view]
        return [EncodeRequest(TEXT, text=spec.captions[view], options={"view": camera} if camera else {})]

    def network(self) -> "Network":
        from kinoloom.families.nano.network import NanoNetwork

        return NanoNetwork(self.config)

    def weights(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        from kinoloom.families.nano.network import initial_weights

        return initial_weights(self.config)

    def probe(self, network: Any, latents: "torch.Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.hunyuan15.network import random_conditioning

        return random_conditioning(network, noise)

    def export_formats(self) -> Formats:
        """nano is exported as the architecture that it shrinks."""
        return hunyuan_formats({})


def words_of(prompt: str) -> list[str]:
    """A prompt's tokens: an empty one, and then its words and signs."""
    return ["", *re.findall(r"\w+|[^\w\s.,]", prompt.casefold())]
