"""GGUF files, as ComfyUI's users have them: a video model under its own names, or a text encoder under llama.cpp's."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.core.errors import InputError
from kinoloom.io.tensors.mapped import map_file, view

if TYPE_CHECKING:
    import torch

_PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_T5 = {
    r"token_embd": "shared",
    r"enc\.output_norm": "encoder.final_layer_norm",
    r"enc\.blk\.(\d+)\.attn_([qkvo])": r"encoder.block.\1.layer.0.SelfAttention.\2",
    r"enc\.blk\.(\d+)\.attn_rel_b": r"encoder.block.\1.layer.0.SelfAttention.relative_attention_bias",
    r"enc\.blk\.(\d+)\.attn_norm": r"encoder.block.\1.layer.0.layer_norm",
    r"enc\.blk\.(\d+)\.ffn_gate": r"encoder.block.\1.layer.1.DenseReluDense.wi_0",
    r"enc\.blk\.(\d+)\.ffn_up": r"encoder.block.\1.layer.1.DenseReluDense.wi_1",
    r"enc\.blk\.(\d+)\.ffn_down": r"encoder.block.\1.layer.1.DenseReluDense.wo",
    r"enc\.blk\.(\d+)\.ffn_norm": r"encoder.block.\1.layer.1.layer_norm",
}
_QWEN = {
    r"token_embd": "model.embed_tokens",
    r"output_norm": "model.norm",
    r"output": "lm_head",
    r"blk\.(\d+)\.attn_([qkv])": r"model.layers.\1.self_attn.\2_proj",
    r"blk\.(\d+)\.attn_output": r"model.layers.\1.self_attn.o_proj",
    r"blk\.(\d+)\.attn_norm": r"model.layers.\1.input_layernorm",
    r"blk\.(\d+)\.ffn_norm": r"model.layers.\1.post_attention_layernorm",
    r"blk\.(\d+)\.ffn_(gate|up|down)": r"model.layers.\1.mlp.\2_proj",
}
_RENAMES = {"t5": _T5, "t5encoder": _T5, "qwen2": _QWEN, "qwen2vl": _QWEN}
"""From llama.cpp's modules to transformers', for each architecture."""


class GgufFile:
    """One GGUF file, with its tensors under transformers' names where it is a text encoder."""

    def __init__(self, file: Path) -> None:
        from kinoloom.io.tensors.gguf_header import Header

        try:
            self._mapped = map_file(file)
            header = Header(self._mapped)
        except (OSError, ValueError, struct.error) as error:
            raise InputError(f"{file} is not a whole GGUF file ({error}); download it again.") from error
        self.file, self.metadata, self._start = file, header.metadata, header.data_offset
        renames = _RENAMES.get(self.metadata.get("general.architecture", ""), {})
        self._entries = {_renamed(entry.name, renames): entry for entry in header.entries}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape. GGUF has at most four axes, so ComfyUI notes those that it reshaped."""
        return {
            name: self.metadata.get(f"comfy.gguf.orig_shape.{entry.name}", entry.shape)
            for name, entry in self._entries.items()
        }

    def tensors(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        import torch
        from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

        from kinoloom.io.tensors.quantized import Gguf, Quantized

        for name, shape in self.shapes().items():
            entry = self._entries[name]
            kind, offset = entry.kind.name, self._start + entry.offset
            if kind in _PLAIN:
                yield name, view(self._mapped, offset, shape, getattr(torch, _PLAIN[kind]))
            elif entry.kind in SUPPORTED_GGUF_QUANT_TYPES:
                scheme, columns = Gguf(kind), entry.shape[-1]
                codes = view(self._mapped, offset, [entry.size_bytes], torch.uint8).view(-1, scheme.width(columns))
                matrix = Quantized(scheme, codes, None, columns)
                yield name, matrix if matrix.shape == shape else matrix.decode().reshape(shape)
            else:
                raise InputError(f"{self.file} holds {name} as {kind}, which cannot be decoded; use Q2_K to Q8_0.")


def _renamed(name: str, renames: dict[str, str]) -> str:
    module, _, kind = name.rpartition(".")
    for pattern, replacement in renames.items():
        if match := re.fullmatch(pattern, module):
            return f"{match.expand(replacement)}.{kind}"
    return name
