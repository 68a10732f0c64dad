"""The configs of diffusers' classes for Wan, from a config in Wan's own keys or from the shapes of a file."""

from collections.abc import Mapping
from typing import Any

from kinoloom.families.common.files import Shapes
from kinoloom.families.common.shapes import clip_vision_config, depth, renamed, t5_config
from kinoloom.families.wan.names import IMAGE_ENCODER, TEXT_ENCODER, TRANSFORMER, vae_names

TRANSFORMER_CLASS, NATIVE_CLASS, WAN_VAE = "WanTransformer3DModel", "WanModel", "AutoencoderKLWan"

_HEAD_WIDTH = 128
"""The width of an attention head in every release.

No tensor has this size, as queries and keys are normalised across heads.
"""
_CLIP_WIDTH, _CLIP_TOKENS = 1280, 257
_STATISTICS = {
    16: (
        """-0.7571 -0.7089 -0.9113 0.1075 -0.1745 0.9653 -0.1517 1.5508 0.4134 -0.0715 0.5517 -0.3632 -0.1922 -0.9497
        0.2503 -0.2921""",
        """2.8184 1.4541 2.3275 2.6558 1.2196 1.7708 2.6052 2.0743 3.2687 2.1526 2.8652 1.5579 1.6382 1.1253 2.8251
        1.916""",
    ),
    48: (
        """-0.2289 -0.0052 -0.1323 -0.2339 -0.2799 0.0174 0.1838 0.1557 -0.1382 0.0542 0.2813 0.0891 0.157 -0.0098
        0.0375 -0.1825 -0.2246 -0.1207 -0.0698 0.5109 0.2665 -0.2108 -0.2158 0.2502 -0.2055 -0.0322 0.1109 0.1567
        -0.0729 0.0899 -0.2799 -0.123 -0.0313 -0.1649 0.0117 0.0723 -0.2839 -0.2083 -0.052 0.3748 0.0152 0.1957 0.1433
        -0.2944 0.3573 -0.0548 -0.1681 -0.0667""",
        """0.4765 1.0364 0.4514 1.1677 0.5313 0.499 0.4818 0.5013 0.8158 1.0344 0.5894 1.0901 0.6885 0.6165 0.8454
        0.4978 0.5759 0.3523 0.7135 0.6804 0.5833 1.4146 0.8986 0.5659 0.7069 0.5338 0.4889 0.4917 0.4069 0.4999 0.6866
        0.4093 0.5709 0.6065 0.6415 0.4944 0.5726 1.2042 0.5458 1.6887 0.3971 1.06 0.3943 0.5537 0.5444 0.4089 0.7468
        0.7744""",
    ),
}
"""The mean and the standard deviation of each latent channel, by the number of channels.

The VAEs' files do not hold them.
"""


def transformer_config(shapes: Shapes, heads: int | None = None) -> dict[str, Any]:
    own = renamed(shapes, TRANSFORMER)
    width, taken, *patch = own["patch_embedding.weight"]
    if heads is None and width % _HEAD_WIDTH:
        raise ValueError(f"a width of {width} does not tell its heads")
    heads = heads or width // _HEAD_WIDTH
    image = own.get("condition_embedder.image_embedder.norm1.weight")
    positions = own.get("condition_embedder.image_embedder.pos_embed")
    return {
        "_class_name": TRANSFORMER_CLASS,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "num_layers": depth(own, "blocks"),
        "ffn_dim": own["blocks.0.ffn.net.2.weight"][1],
        "in_channels": taken,
        "out_channels": own["proj_out.weight"][0] // (patch[0] * patch[1] * patch[2]),
        "patch_size": patch,
        "freq_dim": own["condition_embedder.time_embedder.linear_1.weight"][1],
        "text_dim": own["condition_embedder.text_embedder.linear_1.weight"][1],
        "eps": 1e-6,
        "image_dim": image[0] if image else None,
        "added_kv_proj_dim": width if image else None,
        "pos_embed_seq_len": positions[-2] if positions else None,
    }


def from_native(config: Mapping[str, Any], *, expert: bool) -> dict[str, Any]:
    """The transformer that a config of Wan's own describes. Its `i2v` has CLIP, unless it is an `expert` of 2.2."""
    kind, width = config.get("model_type"), config["dim"]
    image = kind in ("i2v", "flf2v") and not expert
    usual = {"patch_size": [1, 2, 2], "freq_dim": 256, "text_dim": 4096, "eps": 1e-6}
    return {key: config.get(key, value) for key, value in usual.items()} | {
        "_class_name": TRANSFORMER_CLASS,
        "num_attention_heads": config["num_heads"],
        "attention_head_dim": width // config["num_heads"],
        "num_layers": config["num_layers"],
        "ffn_dim": config["ffn_dim"],
        "in_channels": config["in_dim"],
        "out_channels": config["out_dim"],
        "image_dim": _CLIP_WIDTH if image else None,
        "added_kv_proj_dim": width if image else None,
        "pos_embed_seq_len": 2 * _CLIP_TOKENS if kind == "flf2v" else None,
    }


def released_vae(channels: int) -> dict[str, Any]:
    """Wan 2.1's VAE for 16 channels, or that of Wan 2.2's 5B model for 48."""
    if channels not in _STATISTICS:
        raise ValueError(f"no released one has {channels} channels")
    mean, std = ([float(figure) for figure in figures.split()] for figures in _STATISTICS[channels])
    config = {
        "_class_name": WAN_VAE,
        "base_dim": 96,
        "z_dim": channels,
        "dim_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "temperal_downsample": [False, True, True],
        "latents_mean": mean,
        "latents_std": std,
    }
    if channels == 16:
        return config
    folded = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return config | folded | {"base_dim": 160, "decoder_base_dim": 256, "is_residual": True}


def vae_config(shapes: Shapes) -> dict[str, Any]:
    """A VAE's config. Its levels are those of the releases, and their widths and depth are read from `shapes`."""
    config = released_vae((shapes.get("conv2.weight") or shapes["post_quant_conv.weight"])[0])
    residual, levels = config.get("is_residual"), len(config["dim_mult"])
    layers = "encoder.downsamples" if "conv2.weight" in shapes else "encoder.down_blocks"
    if residual:  # Wan counts a level's resampler among its blocks
        blocks = depth(shapes, f"{layers}.0.resnets") or depth(shapes, f"{layers}.0.downsamples") - 1
    else:
        blocks = (depth(shapes, layers) + 1) // levels - 1
    config["num_res_blocks"] = blocks
    own = renamed(shapes, vae_names(config))
    firsts = (f"{level}.resnets.0" if residual else level * (blocks + 1) for level in range(levels))
    widths = [own[f"encoder.down_blocks.{block}.conv2.weight"][0] for block in firsts]
    base = own["encoder.conv_in.weight"][0]
    config |= {"base_dim": base, "dim_mult": [width // base for width in widths]}
    return config | {"decoder_base_dim": own["decoder.conv_out.weight"][1]} if residual else config


DERIVATIONS = {
    "transformer": transformer_config,
    "transformer_2": transformer_config,
    "vae": vae_config,
    "text_encoder": lambda shapes: t5_config(renamed(shapes, TEXT_ENCODER)),
    "image_encoder": lambda shapes: clip_vision_config(renamed(shapes, IMAGE_ENCODER)),
}
