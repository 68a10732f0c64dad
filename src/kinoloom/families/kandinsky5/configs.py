"""The configs of diffusers' classes for Kandinsky, from the shapes of a file."""

from typing import Any

from kinoloom.families.common.files import Shapes
from kinoloom.families.common.shapes import clip_text_config, depth, qwen_config, renamed
from kinoloom.families.kandinsky5.names import vae_names

VIDEO_VAE, IMAGE_VAE = "AutoencoderKLHunyuanVideo", "AutoencoderKL"

_AXES = {64: [16, 24, 24], 128: [32, 48, 48]}
"""How the releases share a head's width among time, height and width."""
_PATCH_PIXELS = 4
_LEVELS = 4


def transformer_config(shapes: Shapes) -> dict[str, Any]:
    block = "visual_transformer_blocks.0"
    width, taken = shapes["visual_embeddings.in_layer.weight"]
    channels = shapes["out_layer.out_layer.weight"][0] // _PATCH_PIXELS
    time, pooled = shapes["pooled_text_embeddings.in_layer.weight"]
    return {
        "_class_name": "Kandinsky5Transformer3DModel",
        "in_visual_dim": channels,
        "out_visual_dim": channels,
        "in_text_dim": shapes["text_embeddings.in_layer.weight"][1],
        "in_text_dim2": pooled,
        "patch_size": [1, 2, 2],
        "time_dim": time,
        "model_dim": width,
        "ff_dim": shapes[f"{block}.feed_forward.in_layer.weight"][0],
        "num_text_blocks": depth(shapes, "text_transformer_blocks"),
        "num_visual_blocks": depth(shapes, "visual_transformer_blocks"),
        "axes_dims": _AXES[shapes[f"{block}.self_attention.query_norm.weight"][0]],
        "visual_cond": taken > channels * _PATCH_PIXELS,
    }


def vae_config(shapes: Shapes) -> dict[str, Any]:
    """The config of HunyuanVideo's VAE, or of FLUX's, whose convolutions have no axis for time."""
    own = renamed(shapes, vae_names(_LEVELS))
    config = {
        "block_out_channels": [own[f"encoder.down_blocks.{at}.resnets.0.norm2.weight"][0] for at in range(_LEVELS)],
        "layers_per_block": depth(own, "encoder.down_blocks.0.resnets"),
    }
    if video := own.get("decoder.conv_in.conv.weight"):
        return config | {"_class_name": VIDEO_VAE, "latent_channels": video[1], "scaling_factor": 0.476986}
    return config | {
        "_class_name": IMAGE_VAE,
        "latent_channels": own["decoder.conv_in.weight"][1],
        "scaling_factor": 0.3611,
        "down_block_types": ["DownEncoderBlock2D"] * _LEVELS,
        "up_block_types": ["UpDecoderBlock2D"] * _LEVELS,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }


DERIVATIONS = {
    "transformer": transformer_config,
    "vae": vae_config,
    "text_encoder": qwen_config,
    "text_encoder_2": clip_text_config,
}
