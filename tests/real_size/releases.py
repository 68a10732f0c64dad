"""Released models without their values: hollow files of the real names, shapes and dtypes, and small tokenizers.

`make("wan-14b", folder)` writes one in about a second, and returns its `[model]` table. Reading its weights is slow,
as there are tens of gigabytes of zeros; reading their shapes is not.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import ByT5Tokenizer, Qwen2VLImageProcessorPil, SiglipImageProcessorPil

from kinoloom.families import FAMILIES
from kinoloom.families.base import Family
from kinoloom.families.hunyuan15.family import system_message
from tests.miniatures import kandinsky5, qwen, wan
from tests.real_size import parts
from tests.real_size.hollow import write_file, write_json, write_pickle, write_shards
from tests.real_size.parts import Part

Model = dict[str, str]


def _wan(folder: Path, transformer: Part, vae: Part = parts.WAN_VAE, **pipeline: float) -> Model:
    """diffusers' layout, whose transformers are in float32."""
    for name in ("transformer", "transformer_2") if "boundary_ratio" in pipeline else ("transformer",):
        transformer.write(folder / name, shards=12 if transformer is parts.WAN_14B else 2)
    vae.write(folder / "vae")
    parts.UMT5.write(folder / "text_encoder", torch.bfloat16, shards=3)
    wan.tokenizer().save_pretrained(folder / "tokenizer")
    write_json(folder / "model_index.json", {"_class_name": "WanPipeline", **pipeline})
    return {"family": "wan", "path": str(folder)}


def _wan_files(folder: Path, *, experts: bool = False) -> Model:
    """Single files in 16 bits, as ComfyUI and musubi-tuner use them. `path` gives only configs and a tokenizer."""
    model = _wan(folder / "configs", parts.WAN_14B, **{"boundary_ratio": 0.875} if experts else {})
    for file in folder.glob("configs/*/*.safetensors*"):
        file.unlink()
    stems = ("wan2.2_t2v_high_noise", "wan2.2_t2v_low_noise") if experts else ("wan2.1_t2v",)
    tensors = parts.WAN_14B.tensors(torch.bfloat16, native=True)
    for key, stem in zip(("transformer", "transformer_2"), stems, strict=False):
        model[key] = str(write_file(folder / f"{stem}_14B_bf16.safetensors", tensors))
    return model | _wan_encoders(folder)


def _wan_owner(folder: Path, *, experts: bool = False) -> Model:
    """Wan-AI's own layout."""
    config = {"_class_name": "WanModel", "model_type": "t2v", "dim": 5120, "ffn_dim": 13824, "num_heads": 40}
    config |= {"num_layers": 40, "in_dim": 16, "out_dim": 16, "freq_dim": 256, "text_len": 512, "eps": 1e-6}
    for name in ("high_noise_model", "low_noise_model") if experts else (".",):
        write_json(write_shards(folder / name, parts.WAN_14B.tensors(native=True), 6) / "config.json", config)
    _wan_encoders(folder)
    wan.tokenizer().save_pretrained(folder / "google/umt5-xxl")
    return {"family": "wan", "path": str(folder)}


def _wan_encoders(folder: Path) -> Model:
    umt5 = parts.UMT5.tensors(torch.bfloat16, native=True)
    return {
        "vae": str(write_pickle(folder / "Wan2.1_VAE.pth", parts.WAN_VAE.tensors(native=True))),
        "text_encoder": str(write_pickle(folder / "models_t5_umt5-xxl-enc-bf16.pth", umt5)),
    }


def _hunyuan15(folder: Path) -> Model:
    parts.HUNYUAN15.write(folder / "transformer", shards=4)
    parts.HUNYUAN15_VAE.write(folder / "vae")
    parts.QWEN_TEXT.write(folder / "text_encoder", torch.bfloat16, shards=3)
    # With a token for each byte, the system turn would cost four times what it does with the released tokenizer.
    qwen.tokenizer().train_new_from_iterator([system_message()], 1000).save_pretrained(folder / "tokenizer")
    parts.BYT5.write(folder / "text_encoder_2")
    ByT5Tokenizer().save_pretrained(folder / "tokenizer_2")
    _siglip(folder)
    return {"family": "hunyuan15", "path": str(folder)}


def _omniweaving(folder: Path) -> Model:
    """Tencent's layout, with the encoders that its users fetch into it."""
    config = {"patch_size": [1, 1, 1], "in_channels": 32, "hidden_size": 2048, "heads_num": 16, "mlp_width_ratio": 4}
    config |= {"mm_double_blocks_depth": 54, "rope_dim_list": [16, 56, 56], "rope_theta": 256}
    config |= {"text_states_dim": 3584, "vision_states_dim": 1152}
    write_json(write_shards(folder / "transformer", omniweaving_tensors()) / "config.json", config)
    config = {"latent_channels": 32, "ffactor_spatial": 16, "ffactor_temporal": 4}
    write_json(write_shards(folder / "vae", parts.HUNYUAN15_VAE.tensors(native=True)) / "config.json", config)

    text = folder / "text_encoder"
    parts.QWEN.write(text / "llm", torch.bfloat16, shards=5)
    write_file(text / "ckpt/text_encoder_model.safetensors", parts.QWEN.tensors(torch.bfloat16))
    for processor in qwen.tokenizer(), Qwen2VLImageProcessorPil():
        processor.save_pretrained(text / "llm")
    parts.BYT5.write(text / "byt5-small")
    (glyphs := ByT5Tokenizer()).save_pretrained(text / "byt5-small")
    write_pickle(text / "Glyph-SDXL-v2/checkpoints/byt5_model.pt", parts.BYT5.tensors())
    fonts = range(parts.BYT5.sizes["vocab_size"] - len(glyphs) - 1)
    write_json(text / "Glyph-SDXL-v2/assets/color_idx.json", {"red": 0})
    write_json(text / "Glyph-SDXL-v2/assets/multilingual_10-lang_idx.json", {f"en-{font}": font for font in fonts})
    _siglip(folder / "vision_encoder/siglip")
    return {"family": "omniweaving", "path": str(folder), "templates": "own"}


def omniweaving_tensors() -> dict[str, torch.Tensor]:
    """HunyuanVideo-1.5's transformer, with the projection of deepstack."""
    shapes = {"1.weight": (2048, 3584), "1.bias": (2048,), "2.weight": (2048, 2048), "2.bias": (2048,)}
    added = {f"mm_in.linear_{name}": torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return parts.HUNYUAN15.tensors(native=True) | added


def _siglip(folder: Path) -> None:
    parts.SIGLIP.write(folder / "image_encoder", torch.bfloat16)
    SiglipImageProcessorPil(size={"height": 384, "width": 384}).save_pretrained(folder / "feature_extractor")


def _with_qwen(folder: Path, family: str, transformer: Part, vae: Part) -> Model:
    transformer.write(folder / "transformer", torch.bfloat16)
    vae.write(folder / "vae")
    parts.QWEN.write(folder / "text_encoder", torch.bfloat16, shards=4)
    qwen.tokenizer().save_pretrained(folder / "tokenizer")
    return {"family": family, "path": str(folder)}


def _kandinsky5(folder: Path, transformer: Part, vae: Part) -> Model:
    parts.CLIP_TEXT.write(folder / "text_encoder_2")
    kandinsky5.clip()[1].save_pretrained(folder / "tokenizer_2")
    return _with_qwen(folder, "kandinsky5", transformer, vae)


def _ltx2(folder: Path, version: str) -> Model:
    from tests.real_size import ltx2  # which needs newer libraries than the others

    return ltx2.write(folder, version)


RELEASES: dict[str, Callable[[Path], Model]] = {
    "wan-1.3b": partial(_wan, transformer=parts.WAN_1_3B),
    "wan-5b": partial(_wan, transformer=parts.WAN_5B, vae=parts.WAN_5B_VAE, expand_timesteps=True),
    "wan-14b": partial(_wan, transformer=parts.WAN_14B),
    "wan-14b-files": _wan_files,
    "wan-14b-owner": _wan_owner,
    "wan-a14b": partial(_wan, transformer=parts.WAN_14B, boundary_ratio=0.875),
    "wan-a14b-files": partial(_wan_files, experts=True),
    "wan-a14b-owner": partial(_wan_owner, experts=True),
    "hunyuan15": _hunyuan15,
    "omniweaving": _omniweaving,
    "kandinsky5": partial(_kandinsky5, transformer=parts.KANDINSKY_LITE, vae=parts.KANDINSKY_VAE),
    "kandinsky5-image": partial(_kandinsky5, transformer=parts.KANDINSKY_IMAGE, vae=parts.FLUX_VAE),
    "cosmos": partial(_with_qwen, family="cosmos", transformer=parts.COSMOS_PREDICT, vae=parts.WAN_VAE),
    "ltx2.0": partial(_ltx2, version="2.0"),
    "ltx2.3": partial(_ltx2, version="2.3"),
}


def make(name: str, folder: Path) -> Model:
    """Write one of `RELEASES` into `folder`, and return its `[model]` table."""
    return RELEASES[name](folder)


def family_of(model: Model, **changes: object) -> Family:
    kind = FAMILIES[model["family"]]
    return kind(kind.settings_type.parse(model | changes))
