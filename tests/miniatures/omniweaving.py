"""OmniWeaving in Tencent's native layout: the real classes, tiny and with random weights."""

import json
from pathlib import Path

import torch
from diffusers.models.embeddings import PixArtAlphaTextProjection
from safetensors.torch import save_file
from transformers import ByT5Tokenizer, Qwen2VLImageProcessorPil

from kinoloom.families.hunyuan15.names import TRANSFORMER, VAE
from tests.miniatures import hunyuan15, qwen

GLYPH_WIDTH = 1472
"""The native config has no key for it."""

TRANSFORMER_CONFIG = {
    "patch_size": [1, 1, 1],
    "in_channels": 4,
    "out_channels": 4,
    "hidden_size": 32,
    "heads_num": 4,
    "mlp_width_ratio": 2.0,
    "mm_double_blocks_depth": 2,
    "mm_single_blocks_depth": 0,
    "rope_dim_list": [4, 2, 2],
    "rope_theta": 256,
    "text_states_dim": qwen.WIDTH,
    "vision_states_dim": hunyuan15.VISION_WIDTH,
    "deepstack": [1, 3],
}
VAE_CONFIG = {
    "latent_channels": 4,
    "block_out_channels": [4, 4, 8, 8, 8],
    "layers_per_block": 1,
    "ffactor_spatial": 16,
    "ffactor_temporal": 4,
    "scaling_factor": 1.03682,
    "shift_factor": None,
}


def save_part(folder, config, tensors, shards=1):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    named = [(name, tensor.contiguous()) for name, tensor in tensors]
    files = [f"diffusion_pytorch_model-{shard}.safetensors" for shard in range(shards)]
    for shard, file in enumerate(files):
        save_file(dict(named[shard::shards]), folder / file)
    index = {"weight_map": {name: files[place % shards] for place, (name, _) in enumerate(named)}}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))


def save_language_model(folder):
    for part in qwen.model(), qwen.tokenizer(), Qwen2VLImageProcessorPil():
        part.save_pretrained(folder / "llm")
    tuned = qwen.model().state_dict()
    tuned["final_layer_norm.weight"] = tuned["model.language_model.norm.weight"].clone()
    (folder / "ckpt").mkdir()
    save_file(tuned, folder / "ckpt/text_encoder_model.safetensors")


def save_glyph_encoder(folder):
    colours, fonts = {"red": 0, "blue": 1}, {"en-Sans": 0}
    byt5, tokenizer = hunyuan15.byt5(GLYPH_WIDTH, vocab_size=384 + len(colours) + len(fonts)), ByT5Tokenizer()
    byt5.config.vocab_size = len(tokenizer)
    for part in byt5.config, tokenizer:
        part.save_pretrained(folder / "byt5-small")
    glyph = folder / "Glyph-SDXL-v2"
    for name in "assets", "checkpoints":
        (glyph / name).mkdir(parents=True)
    (glyph / "assets/color_idx.json").write_text(json.dumps(colours))
    (glyph / "assets/multilingual_10-lang_idx.json").write_text(json.dumps(fonts))
    tensors = byt5.encoder.state_dict(prefix="module.text_tower.encoder.") | {"module.logit_scale": torch.ones(1)}
    torch.save({"state_dict": tensors}, glyph / "checkpoints/byt5_model.pt")


def make(folder: Path) -> dict:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformer = hunyuan15.transformer(GLYPH_WIDTH)
        transformer.mm_in = PixArtAlphaTextProjection(qwen.WIDTH, 32, act_fn="silu")
        tensors = TRANSFORMER.to_native(transformer.state_dict().items())
        save_part(folder / "transformer", TRANSFORMER_CONFIG, tensors, shards=2)
        save_part(folder / "vae", VAE_CONFIG, VAE.to_native(hunyuan15.vae().state_dict().items()))
        save_language_model(folder / "text_encoder")
        save_glyph_encoder(folder / "text_encoder")
        hunyuan15.save_siglip(folder / "vision_encoder/siglip")
    settings = {"templates": "own", "deepstack": "aligned", "deepstack_layers": [1, 3], "thinking_tokens": 8}
    return {"family": "omniweaving", "path": str(folder), **settings}
