"""Frozen linear layers that hold quantized weights, and decode them to the compute type for each use."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.io.tensors.quantized import Nf4, Quantized, Scaled, Scheme

Quantization = Literal["fp8", "nf4"]
SCHEMES: dict[Quantization, Scaled | Nf4] = {"fp8": Scaled(torch.float8_e4m3fn), "nf4": Nf4()}


class QuantizedLinear(nn.Linear):
    """`weight` holds the codes, so sharding and swapping treat them as they do any weight."""

    scheme: Scheme
    scale: Tensor | None
    compute_dtype: torch.dtype
    as_stored: bool
    """Whether the codes are the file's own. Otherwise they are made on loading."""

    @classmethod
    def adopt(cls, layer: Any, scheme: Scheme, *, as_stored: bool) -> None:
        """Turn a layer that has no storage yet into one of these. In place, so that its adapter still finds it."""
        layer.__class__ = cls
        layer.scheme, layer.as_stored, layer.compute_dtype = scheme, as_stored, layer.weight.dtype
        scale = torch.ones(layer.out_features, 1, dtype=torch.float32 if as_stored else layer.compute_dtype)
        layer.register_buffer("scale", scale if scheme.scaled else None, persistent=False)
        codes = layer.weight.new_empty(layer.out_features, scheme.width(layer.in_features), dtype=scheme.dtype)
        layer.weight = nn.Parameter(codes, requires_grad=False)

    def take(self, values: Tensor, device: torch.device) -> Tensor:
        """Take the scale for a matrix, and return the codes that `weight` is to hold. Rounding is done on `device`."""
        if not self.as_stored:
            assert isinstance(self.scheme, Scaled | Nf4)
            values = self.scheme.encode(values.to(device), self.compute_dtype)
        assert isinstance(values, Quantized) and values.scheme == self.scheme
        if self.scale is not None and values.scale is not None:
            self.scale.copy_(values.scale)
        return values.codes

    def decoded(self, codes: Tensor) -> Tensor:
        return self.scheme.decode(codes, self.scale, self.compute_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return _Decoding.apply(input.to(self.compute_dtype), self.weight, self.bias, self)


class _Decoding(torch.autograd.Function):
    """Decodes the weight again in backward. Left to itself, autograd would keep the decoded copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        ctx.save_for_backward(codes)
        ctx.layer = layer
        return F.linear(x, layer.decoded(codes), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad @ ctx.layer.decoded(*ctx.saved_tensors), None, None, None


def weight_count(network: nn.Module) -> int:
    """A network's parameters, counting values and not their codes."""
    layers = [each for each in network.modules() if isinstance(each, QuantizedLinear)]
    packed = sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in layers)
    return sum(weight.numel() for weight in network.parameters()) + packed
