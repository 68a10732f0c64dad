"""Qwen2.5-VL, which encodes the prompts of several families."""

from pathlib import Path
from typing import Any

import torch
from transformers import Qwen2_5_VLTextModel, Qwen2Tokenizer

from kinoloom.core.errors import InputError
from kinoloom.families.common.encoders import load_model, load_processor
from kinoloom.families.common.names import Names, under
from kinoloom.families.common.parts import Pretrained

_TEXT_MODEL = Names(under("", "", {"model.language_model": "model", "language_model": "model"}))
"""Versions of transformers have stored the language model under each of these."""


def load_text_model(files: Pretrained, device: torch.device, dtype: torch.dtype) -> Any:
    """The language model alone, from its own weights or from those of the whole."""
    return load_model(Qwen2_5_VLTextModel, files.weights, device, dtype, files.config, _TEXT_MODEL.from_native)


def load_tokenizer(folder: Path) -> Any:
    tokenizer = load_processor(Qwen2Tokenizer, folder)
    if "<|im_start|>" not in tokenizer.get_added_vocab():  # given no files, the library makes an empty one
        raise InputError(f"{folder} holds no Qwen tokenizer; download it again.")
    return tokenizer


def escape_control_tokens(caption: str) -> str:
    """A caption in which nothing reads as a control token, such as `<|image_pad|>`."""
    return caption.replace("<|", "< |")


def chat(tokenizer: Any, system: str, user: str) -> tuple[list[int], int]:
    """The tokens of a system turn, a user turn and an opened reply, and where the user's own begin."""
    opening = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
    whole, head = tokenizer([f"{opening}{user}<|im_end|>\n<|im_start|>assistant\n", opening])["input_ids"]
    return whole, len(head)
