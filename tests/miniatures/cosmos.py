"""Cosmos Transfer 2.5 in diffusers' layout: the real classes, tiny and with random weights."""

from pathlib import Path

import torch
from diffusers import CosmosControlNetModel, CosmosTransformer3DModel

from tests.miniatures import qwen, wan

CHANNELS = 4
_WIDTH = 48
_BOTH = {
    "num_attention_heads": 4,
    "attention_head_dim": 12,
    "mlp_ratio": 2.0,
    "text_embed_dim": 8,
    "adaln_lora_dim": 8,
    "rope_scale": (1.0, 3.0, 3.0),
    "extra_pos_embed_type": None,
    "use_crossattn_projection": True,
    "crossattn_proj_in_channels": qwen.LAYERS * qwen.WIDTH,
    "encoder_hidden_states_channels": 8,
}
_IMAGE_CONTEXT = {"img_context_dim_in": 8, "img_context_dim_out": _WIDTH}


def transformer(transfer=True):
    """Transfer's base, or else Predict's, which has no image context."""
    extras = _IMAGE_CONTEXT | {"controlnet_block_every_n": 2} if transfer else {}
    return CosmosTransformer3DModel(in_channels=CHANNELS + 1, out_channels=CHANNELS, num_layers=4, **_BOTH, **extras)


def controlnet(base):
    """With copies of the base's embedders, as diffusers' layout has them."""
    channels = {"in_channels": 8 * CHANNELS + 2, "latent_channels": CHANNELS + 2, "model_channels": _WIDTH}
    branch = CosmosControlNetModel(n_controlnet_blocks=2, **channels, **_BOTH, **_IMAGE_CONTEXT)
    branch.patch_embed_base.load_state_dict(base.patch_embed.state_dict())
    for name in ("time_embed", "crossattn_proj", "img_context_proj"):
        getattr(branch, name).load_state_dict(getattr(base, name).state_dict())
    return branch


def make(folder: Path) -> dict:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        base = transformer()
        parts = {
            "transformer": base,
            "controlnet": controlnet(base),
            "vae": wan.vae(CHANNELS),
            "text_encoder": qwen.model(),
            "tokenizer": qwen.tokenizer(),
        }
        for name, part in parts.items():
            part.save_pretrained(folder / name)
    return {"family": "cosmos", "path": str(folder), "trains": "both"}
