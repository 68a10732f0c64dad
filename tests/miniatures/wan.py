"""Wan in diffusers' layout: the real classes, tiny and with random weights."""

import json
import string
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    CLIPVisionModelWithProjection,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

WIDTH = 8
"""Of the text and image encoders."""

_CLIP = {"in_channels": 12, "image_dim": WIDTH, "added_kv_proj_dim": 48}
VARIANTS = {
    "2.1-t2v": ({}, {}),
    "2.1-i2v": (_CLIP, {}),
    "2.1-flf2v": (_CLIP | {"pos_embed_seq_len": 10}, {}),
    "2.2-t2v": ({}, {"boundary_ratio": 0.875}),
    "2.2-i2v": ({"in_channels": 12}, {"boundary_ratio": 0.9}),
    "2.2-5b": ({}, {"expand_timesteps": True}),
}
"""Each released kind of model: what sets its transformer apart, and its pipeline."""


def vae(channels=4, **options):
    """Wan 2.1's, which is 8× in space and 4× in time. Seed torch first."""
    return AutoencoderKLWan(
        base_dim=4,
        z_dim=channels,
        num_res_blocks=1,
        latents_mean=torch.linspace(-0.2, 0.3, channels).tolist(),
        latents_std=torch.linspace(0.5, 1.5, channels).tolist(),
        **{"dim_mult": [1, 1, 2, 2]} | options,
    ).eval()


def vae_5b(spatial):
    """Wan 2.2's, which first folds 2×2 pixels into channels. The released one is 16× in space."""
    levels = {} if spatial == 16 else {"dim_mult": [1, 2, 2], "temperal_downsample": [True, True]}
    return vae(is_residual=True, in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=spatial, **levels)


def transformer(**options):
    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2}
    model = WanTransformer3DModel(**sizes | {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH} | options)
    return unsettle(model)


@torch.no_grad()
def unsettle(model):
    """Weights that start as all zeros or ones would hide a layer that is skipped, or mistaken for another."""
    for weight in model.parameters():
        if weight.min() == weight.max():
            weight += 0.1 * torch.randn_like(weight)
    return model


def tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    return T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)


def text_encoder():
    return UMT5EncoderModel(UMT5Config(vocab_size=96, d_model=WIDTH, d_kv=4, d_ff=8, num_layers=2, num_heads=2))


def image_encoder():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes, image_size=32, patch_size=16, projection_dim=4))


def make(folder: Path, variant="2.2-5b", spatial=8) -> dict:
    """`spatial` is the 5B model's. Its 8 leaves 32×32 pixels enough tokens to share among ranks."""
    options, pipeline = VARIANTS[variant]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = {
            "transformer": transformer(**options),
            "vae": vae_5b(spatial) if variant == "2.2-5b" else vae(),
            "text_encoder": text_encoder(),
            "tokenizer": tokenizer(),
            "scheduler": UniPCMultistepScheduler(
                prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
            ),
        }
        if "boundary_ratio" in pipeline:
            parts["transformer_2"] = transformer(**options)
        if "image_dim" in options:
            parts["image_encoder"] = image_encoder()
            parts["image_processor"] = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    index = {name: [type(part).__module__.partition(".")[0], type(part).__name__] for name, part in parts.items()}
    kind = "WanImageToVideoPipeline" if "in_channels" in options else "WanPipeline"
    (folder / "model_index.json").write_text(json.dumps({"_class_name": kind} | index | pipeline))
    return {"family": "wan", "path": str(folder)}
