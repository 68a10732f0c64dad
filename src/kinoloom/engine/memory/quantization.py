"""Frozen linear layers that hold fp8, NF4 or GGUF weights, and dequantize them for each use."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.io.tensors.quantized import Nf4, Quantized, Scaled, Scheme

Quantization = Literal["fp8", "nf4"]
SCHEMES: dict[Quantization, Scaled | Nf4] = {"fp8": Scaled(torch.float8_e4m3fn), "nf4": Nf4()}


class QuantizedLinear(nn.Linear):
    """A frozen linear layer whose `weight` holds quantized codes, so FSDP and swapping treat them like any weight."""

    scheme: Scheme
    scale: Tensor | None
    compute_dtype: torch.dtype
    as_stored: bool
    """Whether the codes come from a quantized file. Otherwise the weight is quantized as it loads."""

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
        return _Decoding.apply(input.to(self.compute_dtype), self.weight, self.bias, self)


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


def weight_count(network: nn.Module) -> int:
    """A network's parameter count, taking a quantized weight at its unpacked size."""
    layers = [each for each in network.modules() if isinstance(each, QuantizedLinear)]
    packed = sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in layers)
    return sum(weight.numel() for weight in network.parameters()) + packed
