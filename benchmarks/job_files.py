"""The files that a whole job starts from: captioned clips, random weights in their owners' names, and tokenizers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks.musubi_script import (
    BLOCKS,
    FEED_FORWARD,
    HEADS,
    HUNYUAN_VAE_WIDTHS,
    QWEN_TEXT,
    QWEN_VISION,
    WAN_VAE_WIDTH,
    WIDTH,
)
from kinoloom.io.media import write_video
from kinoloom.tools.export.tensor_files import write_tensor_files
from tests.real_size import parts

CLIPS, CLIP_SIZE = 40, (1280, 720)
TOKENIZERS = {"wan": "Wan-AI/Wan2.1-T2V-14B/google/umt5-xxl", "hunyuan15": "Qwen/Qwen-Image/tokenizer"}
"""Where musubi-tuner looks on the Hub. A folder at the same path is read in its place."""

_PARTS = {
    "wan": {"transformer": parts.WAN_14B, "vae": parts.WAN_VAE, "text_encoder": parts.UMT5},
    "hunyuan15": {
        "transformer": parts.HUNYUAN15,
        "vae": parts.HUNYUAN15_VAE,
        "text_encoder": parts.QWEN,
        "text_encoder_2": parts.BYT5,
    },
}
_BLOCKS = {"num_attention_heads": HEADS, "num_layers": BLOCKS}
_REDUCED = {
    "wan": {
        "transformer": _BLOCKS | {"ffn_dim": FEED_FORWARD, "text_dim": WIDTH},
        "vae": {"base_dim": WAN_VAE_WIDTH},
        "text_encoder": {
            "d_model": WIDTH,
            "d_kv": WIDTH // HEADS,
            "d_ff": FEED_FORWARD,
            "num_layers": BLOCKS,
            "num_heads": HEADS,
        },
    },
    "hunyuan15": {
        "transformer": _BLOCKS | {"text_embed_dim": WIDTH},
        "vae": {"block_out_channels": HUNYUAN_VAE_WIDTHS},
        "text_encoder": {"text_config": parts.QWEN.sizes["text_config"] | QWEN_TEXT, "vision_config": QWEN_VISION},
        "text_encoder_2": {"num_layers": 1},
    },
}
_CAPTION = (
    "Take {}: a field of small coloured squares slides steadily to the right, seen from above in even light. "
    "The camera does not move, and the squares that leave at one edge come back at the other."
)


def write_clips(folder: Path, frames: int, fps: int) -> None:
    width, height = CLIP_SIZE
    for number in range(CLIPS):
        squares = np.random.default_rng(number).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        picture, clip = squares.repeat(16, 0).repeat(16, 1), folder / f"take{number}.mp4"
        write_video(clip, (np.roll(picture, 3 * shift, 1) for shift in range(frames)), fps)
        clip.with_suffix(".txt").write_text(_CAPTION.format(number))


def write_model(folder: Path, family: str, *, reduced: bool) -> dict[str, Path]:
    """A file for each part, by its key: at released size in bfloat16, or reduced in float32."""
    files = {key: folder / f"{key}.safetensors" for key in _PARTS[family]}
    for key, part in _PARTS[family].items():
        sized = replace(part, sizes={**part.sizes, **_REDUCED[family][key]}) if reduced else part
        _write_random(files[key], sized.tensors(torch.float32 if reduced else torch.bfloat16, native=True))
    return files


def _write_random(file: Path, layout: Mapping[str, torch.Tensor]) -> None:
    """Matrices of one shape are equal, which saves minutes. Gains are one, and biases zero."""
    generator = torch.Generator().manual_seed(0)

    @cache
    def matrix(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        bound = shape[1:].numel() ** -0.5
        return torch.empty(shape, dtype=dtype).uniform_(-bound, bound, generator=generator)

    def weight(name: str, like: torch.Tensor) -> torch.Tensor:
        if like.squeeze().ndim > 1:
            return matrix(like.shape, like.dtype)
        return torch.full(like.shape, float(not name.endswith("bias")))

    write_tensor_files({file: layout}, ((name, weight(name, like)) for name, like in layout.items()), {"format": "pt"})


def write_tokenizers(folder: Path, family: str, *, reduced: bool) -> None:
    """Made-up vocabularies that fill their models' tables, as a large one takes seconds to load."""
    (own := folder / TOKENIZERS[family]).mkdir(parents=True)
    if family == "wan":
        _write_umt5(own)
    else:
        _write_qwen(own, QWEN_TEXT["vocab_size"] if reduced else 151_646)
        (byt5 := folder / "google/byt5-small").mkdir(parents=True)
        _write_config(byt5, "ByT5Tokenizer")


def _write_umt5(folder: Path) -> None:
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", *map(chr, range(33, 127)), *islice(_words(), 256_000 - 99)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_config(folder, "T5Tokenizer", extra_ids=0)


def _write_qwen(folder: Path, size: int) -> None:
    letters, controls = sorted(pre_tokenizers.ByteLevel.alphabet()), ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    merged = list(islice(_words(), size - len(letters) - len(controls)))
    pieces = [*letters, *merged]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]).save(str(folder))
    added = {number: {"content": token, "special": True} for number, token in enumerate(controls, len(pieces))}
    _write_config(folder, "Qwen2Tokenizer", added_tokens_decoder=added)


def _words() -> Iterator[str]:
    return ("".join(letters) for length in count(2) for letters in product(ascii_lowercase, repeat=length))


def _write_config(folder: Path, kind: str, **values: object) -> None:
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, **values}))
