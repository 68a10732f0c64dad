"""transformers' encoders and tokenizers, from a folder or from a lone file of weights."""

import html
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ftfy
import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from kinoloom.errors import InputError
from kinoloom.families import qwen
from kinoloom.families.names import Names
from kinoloom.families.wan.parts import stored_tensors


@contextmanager
def _quietly() -> Iterator[None]:
    """We load parts of larger models, and transformers would list every tensor of the rest."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


@_quietly()
def load_encoder(
    model_type: Any, weights: Path, config: Path, device: torch.device, dtype: torch.dtype, names: Names | None = None
) -> Any:
    """`names` is for a file that may not have transformers' own."""
    if config.parent == weights:
        return qwen.load_model(model_type, weights, device, dtype)
    tensors = {name: tensor.to(dtype) for name, tensor in (names or Names({})).from_native(stored_tensors(weights))}
    with qwen.loading(weights):
        model, report = model_type.from_pretrained(
            None,
            config=model_type.config_class.from_pretrained(config),
            state_dict=tensors,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if faults := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"{weights} lacks {len(faults)} tensor(s) of the {model_type.__name__} in {config}, such as {faults[0]}; "
            "check that it is the right encoder."
        )
    return model.to(device).eval()


def load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):  # or it makes an empty one
        raise InputError(f"{folder} holds no tokenizer; download it again.")
    with qwen.loading(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tidy(prompt: str) -> str:
    """A prompt as Wan's and Kandinsky's pipelines encode it: characters mended, and white space collapsed."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
