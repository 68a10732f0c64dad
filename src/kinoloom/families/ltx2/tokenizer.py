"""Gemma's tokenizer, from a folder or from inside LTX-2.5's file of the encoder."""

from functools import cache
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import read_shapes, read_tensors

TEXT_TOKENS = 1024

_FILE, _EMBEDDED, _BOS = "tokenizer.json", "tokenizer_json", "<bos>"


def within(weights: Path) -> Path | None:
    """The tokenizer's file in the folder `weights`, or the file `weights` itself if it holds one."""
    if weights.is_dir():
        return weights / _FILE if (weights / _FILE).exists() else None
    return weights if _EMBEDDED in read_shapes(weights) else None


def in_folder(folder: Path) -> Path:
    if file := within(folder):
        return file
    raise InputError(f"{folder} holds no {_FILE}; download it again, or set model.tokenizer to Gemma's folder.")


@cache
def load(source: Path) -> Any:
    from tokenizers import Tokenizer

    stored = source.read_bytes() if source.name == _FILE else dict(read_tensors(source))[_EMBEDDED].numpy().tobytes()
    try:
        tokenizer = Tokenizer.from_buffer(stored)
    except ValueError as error:
        raise InputError(f"The tokenizer in {source} is damaged; download it again, or set model.tokenizer.") from error
    if tokenizer.token_to_id(_BOS) is None:
        raise InputError(f"The tokenizer in {source} has no {_BOS}, so it is not Gemma's; set model.tokenizer.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def token_ids(source: Path, prompt: str) -> list[int]:
    """A prompt's tokens, before they are cut. Gemma 3's tokenizer adds the leading BOS, but Gemma 4's does not."""
    tokenizer = load(source)
    return [tokenizer.token_to_id(_BOS), *tokenizer.encode(prompt.strip(), add_special_tokens=False).ids]
