"""Qwen2.5-VL, which encodes the prompts of several families."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import Qwen2Tokenizer
from transformers.utils import logging

from kinoloom.errors import InputError


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """While transformers reads a folder: no progress bars, and its failures are the folder's fault."""
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{folder} cannot be loaded ({cause}); download it again.") from error


def load_model(model_type: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """A transformers model. A missing tensor is an error, where the library would fill it with noise."""
    with loading(folder):
        model, report = model_type.from_pretrained(folder, dtype=dtype, use_safetensors=True, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder} lacks {len(missing)} tensor(s), such as {missing[0]}; download it again.")
    return model.to(device).eval()


def load_tokenizer(folder: Path) -> Any:
    with loading(folder):
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
    if "<|im_start|>" not in tokenizer.get_added_vocab():  # given no files, the library makes an empty one
        raise InputError(f"{folder} holds no Qwen tokenizer; download it again.")
    return tokenizer


def plain(caption: str) -> str:
    """A caption in which nothing reads as a control token, such as `<|image_pad|>`."""
    return caption.replace("<|", "< |")


def chat(tokenizer: Any, system: str, user: str) -> tuple[list[int], int]:
    """The tokens of a system turn, a user turn and an opened reply, and where the user's own begin."""
    opening = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
    whole, head = tokenizer([f"{opening}{user}<|im_end|>\n<|im_start|>assistant\n", opening])["input_ids"]
    return whole, len(head)
