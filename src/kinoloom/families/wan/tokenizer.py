"""umT5's tokenizer, from a folder or from inside the encoder's file: ComfyUI's safetensors, or GGUF."""

import json
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.families.common.files import read_config, read_tensors
from kinoloom.io.tensors.gguf import GgufFile

TEXT_TOKENS = 512

_EMBEDDED = "spiece_model"
_T5_UNKNOWN = 2
"""The id that transformers' `T5Tokenizer` gives an unknown character, whatever the vocabulary. In umT5's it is <s>."""


def nearby(weights: Path) -> Path | None:
    """The tokenizer beside Wan's own file of the encoder, or the file itself if it holds one."""
    if (folder := weights.parent / "google/umt5-xxl").is_dir():
        return folder
    if weights.suffix == ".gguf":
        return weights if "tokenizer.ggml.scores" in GgufFile(weights).metadata else None
    return weights if weights.suffix == ".safetensors" and _embedded(weights) else None


@cache
def load(source: Path) -> Any:
    """The tokenizer of a folder or a file, with the unknown token that its vocabulary has."""
    from tokenizers.models import Unigram
    from transformers import T5Tokenizer

    from kinoloom.families.common.encoders import load_tokenizer

    if source.is_dir():
        tokenizer = load_tokenizer(source)
    else:
        pieces, normalization = _sentencepiece(source)
        tokenizer = T5Tokenizer(pieces, _spm_precompiled_charsmap=normalization or None, extra_ids=0)
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model.get("unk_id", tokenizer.unk_token_id) != tokenizer.unk_token_id:
        tokenizer.backend_tokenizer.model = Unigram(list(map(tuple, model["vocab"])), tokenizer.unk_token_id)
    return tokenizer


def token_ids(source: Path, text: str) -> list[int]:
    return load(source)(text, max_length=TEXT_TOKENS, truncation=True)["input_ids"]


def token_count(source: Path, text: str) -> int:
    """The number of tokens in a text before it is cut."""
    return len(load(source)(text, verbose=False)["input_ids"])


def is_misread_by_t5(source: Path, text: str) -> bool:
    """Whether `text` has a character that the vocabulary lacks, and for which `T5Tokenizer` would give another id."""
    if set(text + unicodedata.normalize("NFKC", text)) <= _characters(source):
        return False  # as for nearly every caption, so a worker seldom needs the tokenizer's 256,000 pieces
    tokenizer = load(source)
    spelled_out = tokenizer(text, max_length=TEXT_TOKENS, truncation=True, return_offsets_mapping=True)
    return tokenizer.unk_token_id != _T5_UNKNOWN and any(
        token == tokenizer.unk_token_id and text[start:end] != tokenizer.unk_token
        for token, (start, end) in zip(spelled_out["input_ids"], spelled_out["offset_mapping"], strict=True)
    )


@cache
def _characters(source: Path) -> frozenset[str]:
    """The characters that are pieces by themselves, and so are never unknown."""
    if source.is_dir():
        file = source / "tokenizer.json"
        pieces = read_config(file)["model"]["vocab"] if file.exists() else []
    else:
        pieces, _ = _sentencepiece(source)
    return frozenset({" ", *(piece for piece, *_ in pieces if len(piece) == 1)})


def _embedded(weights: Path) -> bytes:
    """The SentencePiece model that ComfyUI keeps as a tensor of bytes, or nothing."""
    return next((tensor.numpy().tobytes() for name, tensor in read_tensors(weights) if name == _EMBEDDED), b"")


def _sentencepiece(weights: Path) -> tuple[list[tuple[str, float]], bytes]:
    """The pieces in a file with their scores, and its table for normalising text."""
    pieces, normalization = _in_gguf(weights) if weights.suffix == ".gguf" else _in_safetensors(weights)
    if len(pieces) <= _T5_UNKNOWN:
        raise InputError(f"The tokenizer in {weights} is damaged; download it again, or set model.tokenizer.")
    return pieces, normalization


def _in_gguf(weights: Path) -> tuple[list[tuple[str, float]], bytes]:
    metadata = GgufFile(weights).metadata
    tokens, scores, table = (
        metadata.get(f"tokenizer.ggml.{key}", ()) for key in ("tokens", "scores", "precompiled_charsmap")
    )
    return list(zip(tokens, scores, strict=False)), bytes(table)


def _in_safetensors(weights: Path) -> tuple[list[tuple[str, float]], bytes]:
    from google.protobuf.message import DecodeError
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto()
    try:
        model.ParseFromString(_embedded(weights))
    except DecodeError:
        model.Clear()
    return [(each.piece, each.score) for each in model.pieces], model.normalizer_spec.precompiled_charsmap
