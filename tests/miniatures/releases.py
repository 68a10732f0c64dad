"""Miniatures as their owners and ComfyUI ship them, with no configs of diffusers'.

What shapes cannot tell, such as the width of a head and the statistics of latents, is as in the releases.
"""

import json
import shutil
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file

from kinoloom.families.common.files import read_config, read_tensors
from kinoloom.families.wan.names import TEXT_ENCODER, TRANSFORMER, vae_names
from tests.miniatures import omniweaving, wan

WAN_CONFIG = {"_class_name": "WanModel", "model_type": "t2v", "dim": 128, "num_heads": 1, "num_layers": 1}
WAN_CONFIG |= {"ffn_dim": 32, "freq_dim": 16, "text_dim": wan.WIDTH, "in_dim": 16, "out_dim": 16}
UMT5_PIECES = ["<pad>", "</s>", "<s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
"""They begin as umT5's do."""


def save(tensors, file: Path) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in dict(tensors).items()}, file)
    return str(file)


def wan_diffusers(folder: Path) -> dict:
    """Wan 2.2 A14B for text, from which the other layouts are made. Its VAE has diffusers' default statistics."""
    sizes = {"num_attention_heads": 1, "attention_head_dim": 128, "num_layers": 1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = {
            "transformer": wan.transformer(**sizes, in_channels=16, out_channels=16),
            "transformer_2": wan.transformer(**sizes, in_channels=16, out_channels=16),
            "vae": AutoencoderKLWan(base_dim=2, num_res_blocks=1),
            "text_encoder": wan.text_encoder(),
            "tokenizer": wan.T5Tokenizer([(piece, -1.0) for piece in UMT5_PIECES], extra_ids=0),
        }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    (folder / "model_index.json").write_text(json.dumps({"boundary_ratio": 0.875}))
    return {"family": "wan", "path": str(folder)}


def wan_owner(source: Path, folder: Path, *, experts: bool) -> dict:
    """The model of `wan_diffusers` in Wan-AI's layout, or without `experts` its first transformer as Wan 2.1."""
    places = {"transformer": "high_noise_model", "transformer_2": "low_noise_model"}
    for part, place in (places if experts else {"transformer": "."}).items():
        save(TRANSFORMER.to_native(read_tensors(source / part)), folder / place / "diffusion_pytorch_model.safetensors")
        (folder / place / "config.json").write_text(json.dumps(WAN_CONFIG))
    umt5 = {name: tensor.clone() for name, tensor in TEXT_ENCODER.to_native(read_tensors(source / "text_encoder"))}
    torch.save(umt5, folder / "models_t5_umt5-xxl-enc-bf16.pth")
    torch.save(_native_vae(source), folder / "Wan2.1_VAE.pth")
    shutil.copytree(source / "tokenizer", folder / "google/umt5-xxl")
    return {"family": "wan", "path": str(folder)}


def wan_comfyui(source: Path, folder: Path) -> dict:
    """The model of `wan_diffusers` as single files, with its tokenizer inside that of the text encoder."""
    table = {"family": "wan", "vae": save(_native_vae(source), folder / "wan_2.1_vae.safetensors")}
    for part, noise in ("transformer", "high"), ("transformer_2", "low"):
        tensors = TRANSFORMER.to_native(read_tensors(source / part))
        table[part] = save(tensors, folder / f"wan2.2_t2v_{noise}_noise_14B_fp16.safetensors")
    umt5 = dict(read_tensors(source / "text_encoder")) | {"spiece_model": as_tensor(_spiece_model())}
    return table | {"text_encoder": save(umt5, folder / "umt5_xxl_fp16.safetensors")}


def as_tensor(content: bytes) -> torch.Tensor:
    return torch.tensor(list(content), dtype=torch.uint8)


def hunyuan_owner(folder: Path, *variants: str) -> dict:
    """Tencent's layout, with the encoders that its users fetch into it. A variant's weights are all its index."""
    omniweaving.make(folder)
    shutil.rmtree(folder / "text_encoder/ckpt")
    source = shutil.move(folder / "transformer", folder.with_name(f"{folder.name}-transformer"))
    config = {key: value for key, value in omniweaving.TRANSFORMER_CONFIG.items() if key != "deepstack"}
    tensors = {name: tensor for name, tensor in read_tensors(Path(source)) if not name.startswith("mm_in.")}
    for place, variant in enumerate(variants):
        filled = ((name, torch.full_like(tensor, place)) for name, tensor in tensors.items())
        omniweaving.save_part(folder / "transformer" / variant, config, filled)
    return {"family": "hunyuan15", "path": str(folder)}


def _native_vae(source: Path) -> dict:
    names = vae_names(read_config(source / "vae/config.json"))
    return {name: tensor.clone() for name, tensor in names.to_native(read_tensors(source / "vae"))}


def _spiece_model() -> bytes:
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto()
    for piece in UMT5_PIECES:
        model.pieces.add(piece=piece, score=-1.0)
    return model.SerializeToString()
