"""The configs of transformers' encoders, derived from their tensors' shapes.

What shapes cannot tell, such as an activation or the width of a head, is as in the encoders that the families were
released with. Each function raises `KeyError` for the tensors of another kind of model.
"""

import math
import re
from typing import Any

from kinoloom.families.common.files import Shapes
from kinoloom.families.common.names import Names

_QWEN_HEAD, _QWEN_VISION_HEAD = 128, 80


def renamed(shapes: Shapes, names: Names) -> Shapes:
    """The shapes under the names that `names.from_native` gives."""
    result: Shapes = {}
    for name, shape in shapes.items():
        parts = names.diffusers(name)
        result |= dict.fromkeys(parts, (shape[0] // len(parts), *shape[1:]) if len(parts) > 1 else shape)
    return result


def within(shapes: Shapes, *prefixes: str) -> Shapes:
    """The tensors below the first of `prefixes` that has any, named from there on. With none, all of them."""
    prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in shapes)), "")
    return {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}


def depth(shapes: Shapes, layers: str) -> int:
    """The length of the module list `layers`."""
    numbered = re.compile(rf"{re.escape(layers)}\.(\d+)\.")
    return 1 + max((int(match[1]) for match in map(numbered.match, shapes) if match), default=-1)


def t5_config(shapes: Shapes) -> dict[str, Any]:
    """The config for the encoder of umT5 or byT5."""
    layer = "encoder.block.0.layer"
    tokens, width = shapes.get("shared.weight") or shapes["encoder.embed_tokens.weight"]
    buckets, heads = shapes[f"{layer}.0.SelfAttention.relative_attention_bias.weight"]
    return {
        "vocab_size": tokens,
        "d_model": width,
        "d_kv": shapes[f"{layer}.0.SelfAttention.q.weight"][0] // heads,
        "d_ff": shapes[f"{layer}.1.DenseReluDense.wo.weight"][1],
        "num_layers": depth(shapes, "encoder.block"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def qwen_config(shapes: Shapes) -> dict[str, Any]:
    """The config for the language model of Qwen2.5-VL."""
    own = within(shapes, "model.language_model.", "language_model.", "model.")
    tokens, width = own["embed_tokens.weight"]
    return {
        "vocab_size": tokens,
        "hidden_size": width,
        "intermediate_size": own["layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": depth(own, "layers"),
        "num_attention_heads": width // _QWEN_HEAD,
        "num_key_value_heads": own["layers.0.self_attn.k_proj.weight"][0] // _QWEN_HEAD,
        "max_position_embeddings": 128_000,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }


def whole_qwen_config(shapes: Shapes) -> dict[str, Any]:
    """The config for Qwen2.5-VL with its vision tower, in which every eighth block attends to the whole picture."""
    own = within(shapes, "model.visual.", "visual.")
    width, _, frames, patch, _ = own["patch_embed.proj.weight"]
    blocks = depth(own, "blocks")
    vision = {
        "depth": blocks,
        "hidden_size": width,
        "intermediate_size": own["blocks.0.mlp.up_proj.weight"][0],
        "out_hidden_size": own["merger.mlp.2.weight"][0],
        "num_heads": width // _QWEN_VISION_HEAD,
        "patch_size": patch,
        "temporal_patch_size": frames,
        "fullatt_block_indexes": list(range(7, blocks, 8)),
        "tokens_per_second": 2,
    }
    return {"text_config": qwen_config(shapes), "vision_config": vision, "tie_word_embeddings": False}


def clip_text_config(shapes: Shapes) -> dict[str, Any]:
    """The config for the text model of CLIP ViT-L/14."""
    own = within(shapes, "text_model.")
    tokens, width = own["embeddings.token_embedding.weight"]
    return _layers(own) | {
        "vocab_size": tokens,
        "num_attention_heads": width // 64,
        "max_position_embeddings": own["embeddings.position_embedding.weight"][0],
        "hidden_act": "quick_gelu",
        "bos_token_id": tokens - 2,
        "eos_token_id": tokens - 1,
    }


def clip_vision_config(shapes: Shapes) -> dict[str, Any]:
    """The config for the vision model of CLIP ViT-H/14."""
    return _vision(shapes) | {"hidden_act": "gelu"}


def siglip_config(shapes: Shapes) -> dict[str, Any]:
    """The config for the vision model of SigLIP So400m/14. Its 27 patches leave 6 of 384 pixels over."""
    config = _vision(shapes)
    return config | {
        "image_size": -(-config["image_size"] // 16) * 16,
        "vision_use_head": "head.probe" in within(shapes, "vision_model."),
    }


def _vision(shapes: Shapes) -> dict[str, Any]:
    own = within(shapes, "vision_model.")
    patch = own["embeddings.patch_embedding.weight"][-1]
    side = patch * math.isqrt(own["embeddings.position_embedding.weight"][-2])  # a class token is rounded away
    return _layers(own) | {"patch_size": patch, "image_size": side, "num_attention_heads": 16}


def _layers(shapes: Shapes) -> dict[str, Any]:
    inner, width = shapes["encoder.layers.0.mlp.fc1.weight"]
    return {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth(shapes, "encoder.layers")}
