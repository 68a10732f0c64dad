"""`train.fuse`: linear layers and their LoRAs in fewer passes over the tokens. Weights keep their names and shapes.

peft scales a LoRA's output and then adds it, which is two more passes. Here its product accumulates into the layer's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fuse_linears(network: nn.Module) -> None:
    """Fuse each plain LoRA with its layer, and let `project` run several layers as one."""
    for layer in network.modules():
        if _has_lora(layer):
            layer.forward = partial(_with_lora, layer)
        if _has_lora(layer) or type(layer) is nn.Linear:
            vars(layer)["together"] = _together


def _has_lora(layer: Any) -> bool:
    return hasattr(layer, "lora_A") and not layer.lora_variant


def _with_lora(layer: Any, x: Tensor) -> Tensor:
    return _add_loras(layer.base_layer(_rows(x)), x, [layer])


def _together(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    """The layers' outputs from one product, unless one is quantized, stacked on, or unlike the first."""
    adapted = _has_lora(layers[0])
    linears = [layer.base_layer if adapted and _has_lora(layer) else layer for layer in layers]
    plain = all(type(each) is nn.Linear for each in linears) and all(_has_lora(each) == adapted for each in layers)
    if not plain or any(getattr(each, "updates_beside", ()) for each in (*layers, *linears)):
        return [layer(x) for layer in layers]
    weights = [each.weight for each in linears]
    bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])
    # Where `x` needs no gradient, autograd keeps no weights, and dynamo miscounts `_FrozenProduct`'s arguments.
    if any(each.requires_grad for each in weights) or not x.requires_grad:
        rows = F.linear(_rows(x), torch.cat(weights), bias)
    else:
        rows = _FrozenProduct.apply(_rows(x).to(weights[0].dtype), bias, *weights)
    joined = _add_loras(rows, x, layers) if adapted else rows.unflatten(0, x.shape[:-1])
    return joined.split([each.out_features for each in linears], dim=-1)


def _add_loras(rows: Tensor, x: Tensor, layers: Sequence[Any]) -> Tensor:
    """`rows`, the frozen layers' outputs side by side, with their LoRAs' added in place, in the shape of `x`."""
    if not layers[0].disable_adapters:
        hidden = [_rows(each.lora_A["default"](each.lora_dropout["default"](x))) for each in layers]
        ups = [each.lora_B["default"].weight * each.scaling["default"] for each in layers]
        low, up = (hidden[0], ups[0]) if len(layers) == 1 else (torch.cat(hidden, dim=1), _diagonal(ups))
        rows.addmm_(low.to(rows.dtype), up.to(rows.dtype).mT)
    return rows.unflatten(0, x.shape[:-1])


def _diagonal(matrices: Sequence[Tensor]) -> Tensor:
    """Matrices of one width as the blocks of a diagonal. `torch.block_diag` would fix a compiled graph's shapes."""
    width, last = matrices[0].shape[1], len(matrices) - 1
    return torch.cat([F.pad(each, (place * width, (last - place) * width)) for place, each in enumerate(matrices)])


def _rows(x: Tensor) -> Tensor:
    """`x` as a matrix. A linear layer's output for more axes is a view, which is slow to add to in place."""
    return x.reshape(-1, x.shape[-1])


class _FrozenProduct(torch.autograd.Function):
    """A product with frozen weights that are joined again in backward, where autograd would keep the joined copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return F.linear(x, torch.cat(weights), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights = ctx.saved_tensors
        return grad @ torch.cat(weights), None, *[None] * len(weights)
