"""The architecture of a transformer or VAE, from a config in diffusers' keys or Tencent's, or from a file's shapes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import Shapes, read_config
from kinoloom.families.common.shapes import depth, qwen_config, renamed, siglip_config, t5_config
from kinoloom.families.hunyuan15.names import GLYPH_ENCODER, TRANSFORMER, VAE

_RELEASED_SCALE = 1.03682
_RELEASED_AXES = {128: [16, 56, 56]}
"""How a head's width is shared among time, height and width."""
_TRANSFORMER_KEYS = {
    "heads_num": "num_attention_heads",
    "mm_double_blocks_depth": "num_layers",
    "mlp_width_ratio": "mlp_ratio",
    "text_states_dim": "text_embed_dim",
    "vision_states_dim": "image_embed_dim",
    "rope_theta": "rope_theta",
    "rope_dim_list": "rope_axes_dim",
}
_FIXED = {
    "concat_condition": True,
    "guidance_embed": False,
    "is_reshape_temporal_channels": False,
    "mlp_act_type": "gelu_tanh",
    "mm_single_blocks_depth": 0,
    "qk_norm_type": "rms",
    "use_attention_mask": True,
}
"""Native options that diffusers' class has only one way."""
_VAE_KEYS = {"ffactor_spatial": "spatial_compression_ratio", "ffactor_temporal": "temporal_compression_ratio"}
_SHARED_VAE_KEYS = (
    "latent_channels",
    "block_out_channels",
    "layers_per_block",
    "downsample_match_channel",
    "upsample_match_channel",
    "scaling_factor",
)


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    """Arguments of diffusers' class, whose defaults are the released architecture."""
    native: dict[str, Any] | None = None
    """The config as it was written, if that was in native keys."""


def transformer_config(file: Path) -> Config:
    config = read_config(file)
    if config.get("use_meanflow"):
        raise meanflow_error(file)
    if config.get("_class_name") == "HunyuanVideo15Transformer3DModel":
        return Config(config)
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise InputError(f"{file} sets {key} to {config[key]}, but only {value} is supported; use other weights.")
    try:
        values = {ours: config[theirs] for theirs, ours in _TRANSFORMER_KEYS.items()} | {
            "attention_head_dim": config["hidden_size"] // config["heads_num"],
            "in_channels": 2 * config["in_channels"] + 1,
            "out_channels": config.get("out_channels") or config["in_channels"],
            "patch_size_t": config["patch_size"][0],
            "patch_size": config["patch_size"][1],
        }
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} describes no HunyuanVideo-1.5 transformer ({error}); check model.family.") from error
    return Config(values, config)


def vae_config(file: Path) -> Config:
    config = read_config(file)
    if config.get("_class_name") == "AutoencoderKLHunyuanVideo15":
        return Config(config)
    if not {*_VAE_KEYS, "latent_channels"} <= config.keys():
        raise InputError(f"{file} describes no HunyuanVideo-1.5 VAE; check model.family.")
    shared = {key: config[key] for key in _SHARED_VAE_KEYS if config.get(key) is not None}
    return Config(shared | {ours: config[theirs] for theirs, ours in _VAE_KEYS.items()}, config)


def latent_scaling(vae: Config) -> tuple[float, float]:
    """The shift and the scale: latents are (z − shift) × scale."""
    return (vae.native or {}).get("shift_factor") or 0.0, vae.values.get("scaling_factor", _RELEASED_SCALE)


def meanflow_error(item: Path) -> InputError:
    return InputError(
        f"{item} is a step-distilled (meanflow) model, which takes two timesteps and which flow matching would undo; "
        "use a checkpoint that is not step-distilled."
    )


def _derive_transformer(shapes: Shapes) -> dict[str, Any]:
    own, block = renamed(shapes, TRANSFORMER), "transformer_blocks.0"
    width, taken, frames, side, _ = own["x_embedder.proj.weight"]
    [head] = own[f"{block}.attn.norm_q.weight"]
    return {
        "in_channels": taken,
        "out_channels": own["proj_out.weight"][0] // (frames * side * side),
        "num_attention_heads": width // head,
        "attention_head_dim": head,
        "num_layers": depth(own, "transformer_blocks"),
        "num_refiner_layers": depth(own, "context_embedder.token_refiner.refiner_blocks"),
        "mlp_ratio": own[f"{block}.ff.net.2.weight"][1] / width,
        "patch_size": side,
        "patch_size_t": frames,
        "text_embed_dim": own["context_embedder.proj_in.weight"][1],
        "text_embed_2_dim": own["context_embedder_2.norm.weight"][0],
        "image_embed_dim": own["image_embedder.norm_in.weight"][0],
        "rope_axes_dim": _RELEASED_AXES[head],
    }


def _derive_vae(shapes: Shapes) -> dict[str, Any]:
    own, levels = renamed(shapes, VAE), "encoder.down_blocks"
    return {
        "latent_channels": own["decoder.conv_in.conv.weight"][1],
        "block_out_channels": [own[f"{levels}.{at}.resnets.0.norm2.gamma"][0] for at in range(depth(own, levels) or 1)],
        "layers_per_block": depth(own, f"{levels}.0.resnets"),
    }


DERIVATIONS = {
    "transformer": _derive_transformer,
    "vae": _derive_vae,
    "text_encoder": qwen_config,
    "text_encoder_2": lambda shapes: t5_config(renamed(shapes, GLYPH_ENCODER)),
    "image_encoder": siglip_config,
}
