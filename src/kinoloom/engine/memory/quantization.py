"""Frozen linear layers that hold fp8, NF4 or GGUF weights, and dequantize them for each use or multiply in fp8."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.io.console import warn
from kinoloom.io.tensors.quantized import Nf4, Quantized, Scaled, Scheme

Quantization = Literal["fp8", "nf4"]
SCHEMES: dict[Quantization, Scaled | Nf4] = {"fp8": Scaled(torch.float8_e4m3fn), "nf4": Nf4()}
_FP8 = torch.float8_e4m3fn
_ALIGNMENT = 16
"""What both sides of a weight must be a multiple of, for the fp8 kernels."""


class QuantizedLinear(nn.Linear):
    """A frozen linear layer whose `weight` holds quantized codes, so FSDP and swapping treat them like any weight."""

    scheme: Scheme
    scale: Tensor | None
    compute_dtype: torch.dtype
    as_stored: bool
    """Whether the codes come from a quantized file. Otherwise the weight is quantized as it loads."""
    fp8_products = False
    """Whether tokens are rounded to fp8 too, and multiplied by the codes as they are."""

    @classmethod
    def adopt(cls, layer: Any, scheme: Scheme, *, as_stored: bool) -> None:
        """Convert a linear layer on the meta device to this class, in place, so that its LoRA still wraps it."""
        layer.__class__ = cls
        layer.scheme, layer.as_stored, layer.compute_dtype = scheme, as_stored, layer.weight.dtype
        scale = torch.ones(layer.out_features, 1, dtype=torch.float32 if as_stored else layer.compute_dtype)
        layer.register_buffer("scale", scale if scheme.scaled else None, persistent=False)
        codes = layer.weight.new_empty(layer.out_features, scheme.width(layer.in_features), dtype=scheme.dtype)
        layer.weight = nn.Parameter(codes, requires_grad=False)

    def take(self, values: Tensor, device: torch.device) -> Tensor:
        """Keep the scale of a matrix [out, in], and return the codes for `weight`. Quantizing is done on `device`."""
        if not self.as_stored:
            assert isinstance(self.scheme, Scaled | Nf4)
            values = self.scheme.encode(values.to(device), self.compute_dtype)
        assert isinstance(values, Quantized) and values.scheme == self.scheme
        if self.scale is not None and values.scale is not None:
            self.scale.copy_(values.scale)
        return values.codes

    def decoded(self, codes: Tensor) -> Tensor:
        """The dequantized weight, [out, in], in the compute dtype."""
        return self.scheme.decode(codes, self.scale, self.compute_dtype)

    def forward(self, input: Tensor) -> Tensor:
        # An input without tokens is a timestep's embedding, whose product costs nothing and modulates every token.
        product = _InFp8 if self.fp8_products and input.ndim > 2 else _Decoding
        return product.apply(input.to(self.compute_dtype), self.weight, self.bias, self)


class _Decoding(torch.autograd.Function):
    """A linear map that dequantizes its weight again in backward, where autograd would keep the dequantized copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        ctx.save_for_backward(codes)
        ctx.layer = layer
        return F.linear(x, layer.decoded(codes), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad @ ctx.layer.decoded(*ctx.saved_tensors), None, None, None


class _InFp8(torch.autograd.Function):
    """A linear map in fp8. With W = scale ⊙ codes, y = (x codesᵀ) ⊙ scaleᵀ and ∂x = (∂y ⊙ scaleᵀ) codes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        assert layer.scale is not None
        ctx.save_for_backward(codes, scale := layer.scale[:, 0].to(x.dtype))
        product = _fp8_product(x, codes)
        return product * scale if bias is None else torch.addcmul(bias.to(x.dtype), product, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        codes, scale = ctx.saved_tensors
        return _fp8_product(grad * scale, codes.t().contiguous()), None, None, None


def _fp8_product(x: Tensor, codes: Tensor) -> Tensor:
    """`x` [..., K] times the transpose of fp8 `codes` [N, K], with each token rounded to fp8 over its own range.

    The kernel is given scales of 1, as not every GPU that has it takes one for each row.
    """
    tokens, top = x.reshape(-1, x.shape[-1]), torch.finfo(_FP8).max
    scale = (tokens.abs().amax(1, keepdim=True) / top).clamp_(min=torch.finfo(x.dtype).tiny)
    rounded = (tokens / scale).clamp_(-top, top).to(_FP8, memory_format=torch.contiguous_format)
    if has_fp8_kernels(x.device):
        one = torch.ones((), dtype=torch.float32, device=x.device)
        product = torch._scaled_mm(rounded, codes.t(), one, one, out_dtype=x.dtype)
    else:
        product = rounded.to(x.dtype) @ codes.to(x.dtype).t()
    return product.mul_(scale).view(*x.shape[:-1], len(codes))


def has_fp8_kernels(device: torch.device) -> bool:
    """Whether a device multiplies in fp8, as NVIDIA's do from Ada and Hopper on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def multiply_in_fp8(network: nn.Module, device: torch.device) -> None:
    """Act on `train.fp8_products`. A device without the kernels gives the same results, so a run can move to one."""
    layers = [each for each in network.modules() if isinstance(each, QuantizedLinear) and each.scheme == Scaled(_FP8)]
    if not layers:
        raise InputError("train.fp8_products needs frozen weights in fp8 (e4m3); add train.fp8=true, or leave it out.")
    if not has_fp8_kernels(device):
        warn("train.fp8_products rounds as it would on a GPU with fp8 kernels, but is slower here, as there are none.")
    for layer in layers:
        layer.fp8_products = layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0


def weight_count(network: nn.Module) -> int:
    """A network's parameter count, taking a quantized weight at its unpacked size."""
    layers = [each for each in network.modules() if isinstance(each, QuantizedLinear)]
    packed = sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in layers)
    return sum(weight.numel() for weight in network.parameters()) + packed
