"""The parts of the released models: the sizes of each, and the names and shapes that follow from them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from kinoloom.families.common.names import SAME, Names
from kinoloom.families.hunyuan15 import names as hunyuan_names
from kinoloom.families.wan import names as wan_names
from tests.real_size.hollow import write_json, write_shards


@dataclass(frozen=True)
class Part:
    """One of diffusers' or transformers' models, with the arguments in which it differs from their defaults."""

    model_class: str
    sizes: Mapping[str, Any] = field(default_factory=dict)
    names: Names = SAME

    @cached_property
    def module(self) -> nn.Module:
        """On the meta device."""
        with torch.device("meta"):
            if hasattr(diffusers, self.model_class):
                return getattr(diffusers, self.model_class)(**self.sizes)
            model_type = getattr(transformers, self.model_class)
            return model_type(model_type.config_class(**self.sizes))

    def tensors(self, dtype: torch.dtype = torch.float32, *, native: bool = False) -> dict[str, Tensor]:
        """What its file holds, under the library's names or the owner's. A tied weight is stored once."""
        named = ((name, torch.empty_like(weight, dtype=dtype)) for name, weight in self.module.named_parameters())
        return dict(self.names.to_native(named) if native else named)

    def write(self, folder: Path, dtype: torch.dtype = torch.float32, shards: int = 1) -> Path:
        """As the library's `save_pretrained` would."""
        if isinstance(self.module, diffusers.ModelMixin):
            self.module.save_config(folder)
            return write_shards(folder, self.tensors(dtype), shards)
        write_json(folder / "config.json", self.module.config.to_diff_dict() | {"architectures": [self.model_class]})
        return write_shards(folder, self.tensors(dtype), shards, "model")


def digest(tensors: Mapping[str, Tensor]) -> str:
    """The digest of names and shapes by which DiffSynth-Studio recognises a released file."""
    shaped = [f"{name}:{'_'.join(map(str, tensor.shape))}" for name, tensor in tensors.items()]
    return hashlib.md5(",".join(sorted([*tensors, *shaped])).encode()).hexdigest()


def _wan(heads: int, layers: int, ffn: int, **more: Any) -> Part:
    sizes = {"num_attention_heads": heads, "num_layers": layers, "ffn_dim": ffn}
    return Part("WanTransformer3DModel", sizes | more, wan_names.TRANSFORMER)


def _wan_vae(**sizes: Any) -> Part:
    sizes = {"num_res_blocks": 2, "dim_mult": [1, 2, 4, 4]} | sizes
    return Part("AutoencoderKLWan", sizes, wan_names.vae_names(sizes))


WAN_1_3B = _wan(12, 30, 8960)
WAN_14B = _wan(40, 40, 13824)
WAN_5B = _wan(24, 30, 14336, in_channels=48, out_channels=48)
WAN_VAE = _wan_vae()
WAN_5B_VAE = _wan_vae(
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    out_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
    latents_mean=[0.0] * 48,
    latents_std=[1.0] * 48,
)

_T5 = {"d_kv": 64, "feed_forward_proj": "gated-gelu"}
UMT5 = Part(
    "UMT5EncoderModel",
    _T5 | {"vocab_size": 256_384, "d_model": 4096, "d_ff": 10_240, "num_layers": 24, "num_heads": 64},
    wan_names.TEXT_ENCODER,
)
BYT5 = Part(
    "T5EncoderModel", _T5 | {"vocab_size": 1510, "d_model": 1472, "d_ff": 3584, "num_layers": 12, "num_heads": 6}
)

HUNYUAN15 = Part("HunyuanVideo15Transformer3DModel", {"task_type": "t2v"}, hunyuan_names.TRANSFORMER)
HUNYUAN15_VAE = Part("AutoencoderKLHunyuanVideo15", names=hunyuan_names.VAE)


def _layers(width: int, inner: int, layers: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads}


_QWEN_TEXT = _layers(3584, 18_944, 28, 28) | {
    "vocab_size": 152_064,
    "num_key_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
_QWEN_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
QWEN_TEXT = Part("Qwen2_5_VLTextModel", _QWEN_TEXT)
QWEN = Part(
    "Qwen2_5_VLForConditionalGeneration",
    {"text_config": _QWEN_TEXT, "vision_config": _QWEN_VISION},
    Names({"visual": ("model.visual",), "model": ("model.language_model",)}),
)
SIGLIP = Part("SiglipVisionModel", _layers(1152, 4304, 27, 16) | {"image_size": 384, "patch_size": 14})
CLIP_TEXT = Part("CLIPTextModel", _layers(768, 3072, 12, 12))


def _kandinsky(width: int, **more: Any) -> Part:
    sizes = {"in_visual_dim": 16, "out_visual_dim": 16, "model_dim": width, "ff_dim": 4 * width}
    return Part("Kandinsky5Transformer3DModel", sizes | more)


KANDINSKY_LITE = _kandinsky(1792, visual_cond=True)
KANDINSKY_IMAGE = _kandinsky(2560, num_visual_blocks=50, axes_dims=(32, 48, 48))
KANDINSKY_VAE = Part("AutoencoderKLHunyuanVideo")
FLUX_VAE = Part(
    "AutoencoderKL",
    {
        "block_out_channels": (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "latent_channels": 16,
        "layers_per_block": 2,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
)

COSMOS_PREDICT = Part(
    "CosmosTransformer3DModel",
    {
        "in_channels": 17,
        "num_attention_heads": 16,
        "rope_scale": (1.0, 3.0, 3.0),
        "extra_pos_embed_type": None,
        "use_crossattn_projection": True,
        "crossattn_proj_in_channels": 28 * 3584,
    },
)
