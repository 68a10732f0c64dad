"""Frozen linear layers stored in 8-bit floats, with a scale for each output. Arithmetic stays in the compute type."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STORED = torch.float8_e4m3fn


class Fp8Linear(nn.Linear):
    scale: Tensor
    """[out, 1], in the compute type."""

    @classmethod
    def adopt(cls, layer: nn.Linear) -> None:
        """Turn a layer that has no storage yet into one of these. In place, so that its adapter still finds it."""
        layer.__class__ = cls
        layer.register_buffer("scale", torch.ones(layer.out_features, 1, dtype=layer.weight.dtype), persistent=False)
        layer.weight = nn.Parameter(layer.weight.to(STORED), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return _Widening.apply(input.to(self.scale.dtype), self.weight, self.scale, self.bias)


class _Widening(torch.autograd.Function):
    """Widens the weight again in backward. Left to itself, autograd would keep the wide copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return F.linear(x, weight.to(scale.dtype) * scale, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        weight, scale = ctx.saved_tensors
        return grad @ (weight.to(scale.dtype) * scale), None, None, None


def scaled(tensors: Iterable[tuple[str, Tensor]], layers: Mapping[str, Fp8Linear]) -> Iterator[tuple[str, Tensor]]:
    """Pass tensors on. For the weight of each of `layers`, set its scale so that each row spans fp8's range."""
    for name, tensor in tensors:
        if name in layers and tensor.shape == layers[name].weight.shape:
            scale, top = layers[name].scale, torch.finfo(STORED).max
            tensor = tensor.to(scale.device, torch.float32)
            scale.copy_(tensor.abs().amax(1, keepdim=True).clamp(min=1e-12) / top)
            tensor = (tensor / scale).clamp_(-top, top)  # the scale was rounded
        yield name, tensor
