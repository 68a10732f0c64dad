"""diffusers' and transformers' configs for the parts of a lone file, derived from their tensors' shapes.

The shapes are under diffusers' names. What they cannot tell is as in the released models. Each function raises
`KeyError` for the tensors of another part.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from kinoloom.families.common.files import Shapes
from kinoloom.families.common.shapes import depth, within

Config = dict[str, Any]
Version = Literal["2.0", "2.3", "2.5"]

CLASSES = {
    "transformer": ("LTX2VideoTransformer3DModel",),
    "vae": ("AutoencoderKLLTX2Video",),
    "audio_vae": ("AutoencoderKLLTX2Audio",),
    "vocoder": ("LTX2Vocoder", "LTX2VocoderWithBWE"),
    "connectors": ("LTX2TextConnectors",),
}
"""The classes of diffusers that each part may be."""

_HEADS = 32
_CONNECTOR_HEAD = 128
"""The width of a head in 2.0's connectors. Later ones have a gate for each head, whose shape counts them."""
_GEMMA_WINDOW = 1024


def version_of(transformer: Mapping[str, Any]) -> Version:
    if not transformer.get("cross_attn_mod"):
        return "2.0"
    return "2.3" if transformer.get("ff_bias", True) else "2.5"


def transformer_config(shapes: Shapes) -> Config:
    block, config = within(shapes, "transformer_blocks.0."), Config()
    for audio in ("", "audio_"):
        width, channels = shapes[f"{audio}proj_in.weight"]
        (heads,) = block.get(f"{audio}attn1.to_gate_logits.bias", (_HEADS,))
        own = {
            "in_channels": channels,
            "out_channels": shapes[f"{audio}proj_out.weight"][0],
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "cross_attention_dim": block[f"{audio}attn2.to_k.weight"][1],
            "gated_attn": f"{audio}attn1.to_gate_logits.bias" in block,
            "cross_attn_mod": block[f"{audio}scale_shift_table"][0] == 9,
            "ff_bias": f"{audio}ff.net.2.bias" in block,
        }
        config |= {audio + key: value for key, value in own.items()}
    if captions := shapes.get("caption_projection.linear_1.weight"):
        config["caption_channels"] = captions[1]
    return config | {
        "_class_name": CLASSES["transformer"][0],
        "num_layers": depth(shapes, "transformer_blocks"),
        "rope_type": "split",
        "use_prompt_embeddings": bool(captions),
        "perturbed_attn": config["cross_attn_mod"],
        "use_prompt_adaln_single": not config["cross_attn_mod"] or "prompt_adaln.linear.weight" in shapes,
        "use_keyframes_abs_pos_embedding": "keyframes_abs_pos_embedding" in shapes,
    }


def vae_config(shapes: Shapes) -> Config:
    """The video VAE's config. 2.0's decoder has three levels, and later ones four."""
    channels, folded = shapes["encoder.conv_in.conv.weight"][:2]
    levels = depth(shapes, "decoder.up_blocks")
    encoder = [*(f"encoder.down_blocks.{level}" for level in range(4)), "encoder.mid_block"]
    decoder = [*(f"decoder.up_blocks.{level}" for level in reversed(range(levels))), "decoder.mid_block"]
    first = levels == 3
    factors = [2, 2, 2] if first else [2, 2, 1, 2]

    def width(block: str) -> int:
        return shapes[f"{block}.resnets.0.conv1.conv.weight"][0]

    patch = math.isqrt(folded // 3)
    return {
        "_class_name": CLASSES["vae"][0],
        "latent_channels": channels,
        "patch_size": patch,
        "block_out_channels": [width(block) for block in encoder[1:]],
        "layers_per_block": [depth(shapes, f"{block}.resnets") for block in encoder],
        "decoder_block_out_channels": [width(block) * by for block, by in zip(decoder[:-1], factors, strict=True)],
        "decoder_layers_per_block": [depth(shapes, f"{block}.resnets") for block in decoder],
        "decoder_spatio_temporal_scaling": [True] * levels,
        "decoder_inject_noise": [False] * (levels + 1),
        "upsample_type": ["spatiotemporal"] * 3 if first else [*["spatiotemporal"] * 2, "temporal", "spatial"],
        "upsample_residual": [first] * levels,
        "upsample_factor": factors,
        "decoder_causal": False,
        "decoder_spatial_padding_mode": "reflect" if first else "zeros",
        "spatial_compression_ratio": 8 * patch,
        "temporal_compression_ratio": 8,
    }


def audio_vae_config(shapes: Shapes) -> Config:
    channels = shapes["decoder.conv_in.conv.weight"][1]
    return {
        "_class_name": CLASSES["audio_vae"][0],
        "base_channels": shapes["encoder.conv_in.conv.weight"][0],
        "num_res_blocks": depth(shapes, "encoder.down.0.block"),
        "latent_channels": channels,
        "mel_bins": 4 * shapes["latents_mean"][0] // channels,
    }


def vocoder_config(shapes: Shapes) -> Config:
    """2.0's vocoder, or the later one that extends the bandwidth. The defaults of their classes are the releases'."""
    plain, extending = CLASSES["vocoder"]
    if "conv_in.weight" in shapes:
        hidden, inputs, _ = shapes["conv_in.weight"]
        return {"_class_name": plain, "in_channels": inputs, "hidden_channels": hidden}
    config: Config = {"_class_name": extending, "num_mel_channels": shapes["mel_stft.mel_basis"][0]}
    for key, generator in (("", "vocoder"), ("bwe_", "bwe_generator")):
        config[f"{key}hidden_channels"], config[f"{key}in_channels"], _ = shapes[f"{generator}.conv_in.weight"]
    return config


def connectors_config(shapes: Shapes) -> Config:
    """The connectors' config, but for the keys that describe the language model."""
    config: Config = {"_class_name": CLASSES["connectors"][0], "rope_type": "split"}
    for stream in ("video", "audio"):
        own = within(shapes, f"{stream}_connector.")
        registers, width = own["learnable_registers"]
        gates = own.get("transformer_blocks.0.attn1.to_gate_logits.bias")
        heads = gates[0] if gates else max(width // _CONNECTOR_HEAD, 1)
        config |= {
            f"{stream}_connector_num_attention_heads": heads,
            f"{stream}_connector_attention_head_dim": width // heads,
            f"{stream}_connector_num_layers": depth(own, "transformer_blocks"),
            f"{stream}_connector_num_learnable_registers": registers,
            f"{stream}_gated_attn": bool(gates),
            f"{stream}_hidden_dim": width,
        }
    return config | dict.fromkeys(("per_modality_projections", "proj_bias"), config["video_gated_attn"])


def gemma3_config(shapes: Shapes) -> Config:
    """The config of Gemma 3's language model. Its positions are scaled as the 12B model's are."""
    if "layers.0.layer_scalar" in shapes:
        raise KeyError("it is a Gemma 4, whose header lacks gemma_config")
    tokens, width = shapes["embed_tokens.weight"]
    (head,) = shapes["layers.0.self_attn.q_norm.weight"]
    return {
        "model_type": "gemma3_text",
        "vocab_size": tokens,
        "hidden_size": width,
        "intermediate_size": shapes["layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": depth(shapes, "layers"),
        "num_attention_heads": shapes["layers.0.self_attn.q_proj.weight"][0] // head,
        "num_key_value_heads": shapes["layers.0.self_attn.k_proj.weight"][0] // head,
        "head_dim": head,
        "query_pre_attn_scalar": head,
        "sliding_window": _GEMMA_WINDOW,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        },
    }


DERIVATIONS: dict[str, Callable[[Shapes], Config]] = {
    "transformer": transformer_config,
    "vae": vae_config,
    "audio_vae": audio_vae_config,
    "vocoder": vocoder_config,
    "connectors": connectors_config,
    "text_encoder": gemma3_config,
}
