"""HunyuanVideo-1.5 in diffusers' layout: the real classes, tiny and with random weights."""

from pathlib import Path

import torch
from diffusers import AutoencoderKLHunyuanVideo15, HunyuanVideo15Transformer3DModel
from transformers import (
    ByT5Tokenizer,
    SiglipImageProcessorPil,
    SiglipVisionConfig,
    SiglipVisionModel,
    T5Config,
    T5EncoderModel,
)

from tests.miniatures import qwen

VISION_WIDTH = 8


def transformer(glyph_width=8):
    return HunyuanVideo15Transformer3DModel(
        in_channels=9,
        out_channels=4,
        num_attention_heads=4,
        attention_head_dim=8,
        num_layers=2,
        mlp_ratio=2.0,
        text_embed_dim=qwen.WIDTH,
        text_embed_2_dim=glyph_width,
        image_embed_dim=VISION_WIDTH,
        rope_axes_dim=(4, 2, 2),
        target_size=32,
    )


def vae():
    return AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(4, 4, 8, 8, 8), layers_per_block=1)


def byt5(width=8, vocab_size=384):
    config = T5Config(vocab_size=vocab_size, d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return T5EncoderModel(config)


def save_siglip(folder):
    config = SiglipVisionConfig(
        hidden_size=VISION_WIDTH, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    SiglipVisionModel(config).save_pretrained(folder / "image_encoder")
    SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder / "feature_extractor")


def make(folder: Path) -> dict:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = {
            "transformer": transformer(),
            "vae": vae(),
            "text_encoder": qwen.text_model(),
            "tokenizer": qwen.tokenizer(),
            "text_encoder_2": byt5(),
            "tokenizer_2": ByT5Tokenizer(),
        }
        for name, part in parts.items():
            part.save_pretrained(folder / name)
        save_siglip(folder)
    return {"family": "hunyuan15", "path": str(folder)}
