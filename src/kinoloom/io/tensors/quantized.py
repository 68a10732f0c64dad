"""Quantized matrices: how their codes stand for values, and a tensor that holds the codes and acts as the values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Scheme(ABC):
    """A way to store a matrix [rows, columns]. Each row has codes of its own, and may have a scale, [rows, 1]."""

    dtype: torch.dtype = torch.uint8
    """The dtype of the codes."""
    scaled: bool = False
    block: int = 1
    """Only a matrix whose columns are a multiple of this can be encoded."""

    @abstractmethod
    def width(self, columns: int) -> int:
        """How many codes a row of `columns` values takes."""

    @abstractmethod
    def decode(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The values, [rows, columns], on the codes' device."""


@dataclass(frozen=True)
class Scaled(Scheme):
    """fp8 or int8: a value is its code times its row's scale."""

    dtype: torch.dtype = torch.float8_e4m3fn
    scaled = True

    def width(self, columns: int) -> int:
        return columns

    def decode(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        assert scale is not None
        return codes.to(dtype, copy=True).mul_(scale)

    def encode(self, values: Tensor, scale_dtype: torch.dtype) -> "Quantized":
        """Round to fp8, with each row spanning its range."""
        values, top = values.float(), torch.finfo(self.dtype).max
        scale = (values.abs().amax(1, keepdim=True).clamp(min=1e-12) / top).to(scale_dtype)
        codes = (values / scale).clamp_(-top, top)  # the scale was rounded
        return Quantized(self, codes.to(self.dtype), scale, values.shape[1])


@dataclass(frozen=True)
class Gguf(Scheme):
    """One of llama.cpp's block types, such as Q4_K, decoded by diffusers."""

    name: str

    def width(self, columns: int) -> int:
        import gguf

        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]]
        return columns // values * size

    def decode(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        import gguf
        from diffusers.quantizers.gguf.utils import dequantize_functions

        kind = gguf.GGMLQuantizationType[self.name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        return dequantize_functions[kind](codes.reshape(-1, size), values, size).reshape(len(codes), -1).to(dtype)


@dataclass(frozen=True)
class Nf4(Scheme):
    """QLoRA's 4-bit NormalFloat. Each 64 values take 32 bytes, and 2 more for the largest's size in bfloat16."""

    block = 64

    def width(self, columns: int) -> int:
        return columns // 64 * 34

    def decode(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        blocks, levels = codes.reshape(-1, 34), _nf4_levels(codes.device).to(dtype)
        pairs = torch.cartesian_prod(levels, levels)  # the two values that each byte stands for
        values = pairs.index_select(0, blocks[:, :32].int().flatten()).view(-1, 64)
        return values.mul_(blocks[:, 32:].contiguous().view(torch.bfloat16)).view(len(codes), -1)

    def encode(self, values: Tensor, scale_dtype: torch.dtype) -> "Quantized":
        blocks, levels = values.float().reshape(-1, 64), _nf4_levels(values.device)
        largest = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12).bfloat16()
        nearest = torch.bucketize(blocks / largest, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8)
        codes = torch.cat([nearest[:, ::2] << 4 | nearest[:, 1::2], largest.view(torch.uint8)], dim=1)
        return Quantized(self, codes.view(len(values), -1), None, values.shape[1])


def _nf4_levels(device: torch.device) -> Tensor:
    """Quantiles of a normal distribution, scaled to end at ±1: seven below zero, zero, and eight above."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    below, above = torch.linspace(1 - top, 0.5, 8, device=device), torch.linspace(0.5, top, 9, device=device)
    levels = torch.special.ndtri(torch.cat([below, above[1:]]))
    return levels / levels[-1]


class Quantized(Tensor):
    """A float32 matrix that exists only as codes.

    Taking rows gives another of these, so renaming and splitting a file's tensors decodes nothing. Any other operation
    acts on the decoded values, so code that knows nothing of quantization still gets the right ones.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, scheme: Scheme, codes: Tensor, scale: Tensor | None, columns: int) -> "Quantized":
        return Tensor._make_wrapper_subclass(cls, (len(codes), columns), dtype=torch.float32, device=codes.device)

    def __init__(self, scheme: Scheme, codes: Tensor, scale: Tensor | None, columns: int) -> None:
        self.scheme, self.codes, self.scale = scheme, codes, scale

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantized({self.scheme}, {list(self.shape)})"

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.scheme.decode(self.codes, self.scale, dtype)

    def moved(self, device: torch.device) -> "Quantized":
        """The same codes on `device`."""
        return self._with(lambda part: part.to(device))

    def _with(self, change: Any) -> "Quantized":
        scale = None if self.scale is None else change(self.scale)
        return Quantized(self.scheme, change(self.codes), scale, self.shape[1])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        takes_rows = func in (aten.slice.Tensor, aten.index_select.default) and args[1:2] in ((), (0,))
        if takes_rows or func is aten.alias.default:
            return args[0]._with(lambda part: func(part, *args[1:]))
        args, kwargs = tree_map_only(Quantized, Quantized.decode, (args, kwargs or {}))
        return func(*args, **kwargs)


def values_on(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy of a stored tensor's values. Codes are decoded on `device`, where that is quickest."""
    if isinstance(tensor, Quantized):
        return tensor.moved(device).decode(dtype)
    return tensor.to(device, dtype, copy=True)


def stored_bytes(tensor: Tensor, dtype: torch.dtype) -> int:
    """The bytes that a tensor takes in memory: its codes, or else its values in `dtype`."""
    return tensor.codes.nbytes if isinstance(tensor, Quantized) else tensor.numel() * dtype.itemsize
