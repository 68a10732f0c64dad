"""LTX-2.0 and 2.3 as hollow copies of Lightricks' single files, with ComfyUI's file of Gemma 3."""

from pathlib import Path

import diffusers
import torch
import transformers

from tests.miniatures import ltx2
from tests.real_size.hollow import write_file

_SPARE_STATISTICS = ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means")
"""Those that 2.0's file holds of its video VAE, and that nothing reads."""


def modules(version):
    """The parts of the single file, on the meta device, at the sizes in diffusers' conversion script."""
    later, vae, connectors = version != "2.0", {}, {}
    if later:
        layers = 4, 6, 4, 2, 2
        vae = ltx2.LATER_VAE | {"layers_per_block": layers, "decoder_layers_per_block": layers}
        vae |= {"block_out_channels": (256, 512, 1024, 1024), "decoder_block_out_channels": (256, 512, 512, 1024)}
        connectors = {"per_modality_projections": True, "proj_bias": True, "audio_connector_attention_head_dim": 64}
        for stream in ("video", "audio"):
            connectors |= {f"{stream}_connector_num_attention_heads": 32, f"{stream}_connector_num_layers": 8}
            connectors[f"{stream}_gated_attn"] = True
    with torch.device("meta"):
        return {
            "transformer": diffusers.LTX2VideoTransformer3DModel(**ltx2.TRANSFORMERS[version]),
            "connectors": diffusers.LTX2TextConnectors(**connectors),
            "vae": diffusers.AutoencoderKLLTX2Video(**vae),
            "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
            "vocoder": ltx2.LTX2VocoderWithBWE() if later else ltx2.LTX2Vocoder(),
        }


def tensors(version):
    found = {}
    for part, module in modules(version).items():
        found |= ltx2.native(part, module.state_dict())
    if version == "2.0":
        found |= {f"vae.per_channel_statistics.{name}": torch.empty(128) for name in _SPARE_STATISTICS}
    return {name: torch.empty(each.shape, dtype=torch.bfloat16, device="meta") for name, each in found.items()}


def write(folder: Path, version):
    sizes = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48}
    with torch.device("meta"):
        config = transformers.Gemma3TextConfig(**sizes, num_attention_heads=16, num_key_value_heads=8)
        gemma = transformers.Gemma3TextModel(config).bfloat16().state_dict(prefix="model.")
    ltx2.tokenizer().save_pretrained(folder / "tokenizer")
    return {
        "family": "ltx2",
        "transformer": str(write_file(folder / f"ltx-{version}-dev.safetensors", tensors(version), config="{}")),
        "text_encoder": str(write_file(folder / "gemma_3_12B_it.safetensors", gemma)),
        "tokenizer": str(folder / "tokenizer"),
    }
