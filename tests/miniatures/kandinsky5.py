"""Kandinsky 5 in diffusers' layout: the real classes, tiny and with random weights."""

from pathlib import Path

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLHunyuanVideo,
    FlowMatchEulerDiscreteScheduler,
    Kandinsky5Transformer3DModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from tests.miniatures import qwen
from tests.miniatures.wan import unsettle

CLIP_WIDTH = 8
NABLA = {"attention_type": "nabla", "attention_P": 0.5, "attention_wT": 1, "attention_wH": 1, "attention_wW": 3}

_VAE = {"latent_channels": 4, "block_out_channels": (4, 4, 4, 8), "layers_per_block": 1, "norm_num_groups": 2}


def transformer(**options):
    model = Kandinsky5Transformer3DModel(
        in_text_dim=qwen.WIDTH,
        in_text_dim2=CLIP_WIDTH,
        time_dim=16,
        model_dim=32,
        ff_dim=32,
        num_text_blocks=1,
        num_visual_blocks=2,
        axes_dims=(4, 2, 2),
        **options,
    )
    return unsettle(model)


def image_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return AutoencoderKL(**_VAE, **blocks, scaling_factor=0.3611, use_quant_conv=False, use_post_quant_conv=False)


def clip():
    """The text model and its tokenizer."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": CLIP_WIDTH, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CLIPTextConfig(**sizes, vocab_size=514, bos_token_id=512, eos_token_id=513)
    return CLIPTextModel(config), CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [])


def make(folder: Path, variant="video") -> dict:
    """The variants are `video`, `nabla` and `image`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = {
            "transformer": transformer(visual_cond=variant != "image", **NABLA if variant == "nabla" else {}),
            "vae": image_vae() if variant == "image" else AutoencoderKLHunyuanVideo(**_VAE),
            "text_encoder": qwen.model(layers=2),
            "tokenizer": qwen.tokenizer(),
            "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0 if variant == "image" else 10.0),
        }
        parts["text_encoder_2"], parts["tokenizer_2"] = clip()
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    return {"family": "kandinsky5", "path": str(folder)}
