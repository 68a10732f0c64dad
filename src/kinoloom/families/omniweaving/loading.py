"""The text encoders of a native checkpoint. Each is a base model's config with weights from another file."""

import pickle
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    ByT5Tokenizer,
    GenerationConfig,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    T5Config,
    T5EncoderModel,
)

from kinoloom.errors import InputError
from kinoloom.families import qwen
from kinoloom.families.hub import read_config, read_tensors
from kinoloom.families.hunyuan15.encoders import GlyphEncoder
from kinoloom.families.omniweaving.family import TextFiles
from kinoloom.families.tensors import fill, matched

_GLYPH_PREFIX = "module.text_tower.encoder."


def load_language_model(files: TextFiles, device: torch.device, dtype: torch.dtype) -> Any:
    if files.tuned is None:
        return qwen.load_model(Qwen2_5_VLForConditionalGeneration, files.llm, device, dtype)
    with qwen.loading(files.llm), init_empty_weights(include_buffers=False):
        model = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig.from_dict(read_config(files.llm / "config.json")))
        if (files.llm / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(files.llm)
    # Upstream gives the last norm a second name, and saves it under both.
    tensors = (named for named in read_tensors(files.tuned) if not named[0].startswith("final_layer_norm."))
    fill(model, matched(model, tensors, files.tuned), device, dtype)
    return model


def load_glyph_encoder(files: TextFiles, device: torch.device, dtype: torch.dtype) -> GlyphEncoder:
    with qwen.loading(files.byt5):
        tokenizer = ByT5Tokenizer.from_pretrained(files.byt5)
    colours = [f"<color-{index}>" for index in range(len(read_config(files.colours)))]
    fonts = [f"<{name[:2]}-font-{index}>" for name, index in read_config(files.fonts).items()]
    tokenizer.add_tokens(colours + fonts, special_tokens=True)
    config = T5Config.from_dict(read_config(files.byt5 / "config.json") | {"vocab_size": len(tokenizer)})
    with init_empty_weights(include_buffers=False):
        model = T5EncoderModel(config).encoder
    fill(model, matched(model, _glyph_tensors(files.glyph).items(), files.glyph), device, dtype)
    return GlyphEncoder(model, tokenizer)


def _glyph_tensors(file: Path) -> dict[str, torch.Tensor]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{file} is damaged, or holds more than tensors; download it again.") from error
    if "state_dict" not in stored:
        return stored
    whole = stored["state_dict"].items()
    return {name.removeprefix(_GLYPH_PREFIX): tensor for name, tensor in whole if name.startswith(_GLYPH_PREFIX)}
