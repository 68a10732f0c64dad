"""AdamW with its moments in 8 bits, after Dettmers et al., "8-bit Optimizers via Block-wise Quantization".

A quantization block, which shares one scale, lies within one row. FSDP shards a matrix by rows, so every layout has the
same blocks and takes the same step, and a checkpoint loads on any of them.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kinoloom.families.compiling import can_compile

PARTS = ("mean", "mean_scale", "square", "square_scale")
_MIN_BLOCK, _MAX_BLOCK = 16, 256
_MIN_ELEMENTS = 4096
_DECADES = 7


def suits(weight: Tensor) -> bool:
    """Whether a weight's moments are kept in 8 bits.

    Biases and norms are the most sensitive, and would save nothing.
    """
    return weight.ndim == 2 and weight.numel() >= _MIN_ELEMENTS and _block_size(weight) >= _MIN_BLOCK


def initial_state(weight: Tensor) -> dict[str, Tensor]:
    """Zero moments, sharded like the weight: uint8 [out, in], with scales [out, in / block]."""
    firsts = weight.detach()[:, :: _block_size(weight)]
    return {
        part: torch.zeros_like(firsts) if part.endswith("scale") else torch.zeros_like(weight, dtype=torch.uint8)
        for part in PARTS
    }


def update(weight: Tensor, grad: Tensor, count: Tensor, state: Mapping[str, Tensor], **options: float) -> None:
    """One step for this rank's rows of a matrix. `options` are those of torch's `adamw`."""
    block = _block_size(weight)
    mean, square = (
        _Moment(state[part].view(-1, block), state[f"{part}_scale"].view(-1, 1), _levels(signed, grad.device))
        for part, signed in (("mean", True), ("square", False))
    )
    rate = torch.tensor(options.pop("lr"))  # a number would be compiled in
    rows, grad = weight.detach().view(-1, block), grad.reshape(-1, block)
    fused = grad.is_cuda and can_compile("cuda", "adamw8bit takes its steps unfused, which is slower")
    with torch._dynamo.config.patch(recompile_limit=64):
        (_fused_step() if fused else _step)(rows, grad, count.add_(1), mean, square, rate, **options)


class _Moment(NamedTuple):
    """A moving average in 8 bits. Each value is its block's scale times the level that its code selects."""

    codes: Tensor
    """[blocks, block], in uint8."""
    scales: Tensor
    """[blocks, 1]"""
    levels: Tensor
    """[256], ascending."""


def _step(
    weight: Tensor,
    grad: Tensor,
    count: Tensor,
    mean: _Moment,
    square: _Moment,
    rate: Tensor,
    *,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
) -> None:
    grad, values = grad.float(), weight.float()
    direction = _average(mean, grad, beta1) / (1 - beta1**count)
    spread = _average(square, grad.square(), beta2).sqrt() / (1 - beta2**count).sqrt() + eps
    weight.copy_(values - rate * weight_decay * values - rate * direction / spread)


def _average(moment: _Moment, new: Tensor, beta: float) -> Tensor:
    """Move a moment towards `new`, and store it at the nearest levels. Returns it as it was before that rounding."""
    codes, scales, levels = moment
    exact = (levels[codes.int()] * scales).lerp(new, 1 - beta)
    largest = exact.abs().amax(1, keepdim=True).clamp(min=1e-12)
    scaled = exact / largest
    below = torch.bucketize(scaled, levels[1:-1], out_int32=True, right=True)
    codes.copy_(below + (scaled - levels[below] >= levels.diff()[below] / 2))
    scales.copy_(largest)
    return exact


def _block_size(weight: Tensor) -> int:
    return math.gcd(weight.shape[1], _MAX_BLOCK)


@cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    """What the 256 codes stand for, in every checkpoint: 0, 1, and the centres of equal cells in each decade below 1.

    A decade has twice the cells of the one below it. With a sign, half of the codes go to the negatives.
    """
    decades = []
    for decade in range(_DECADES):
        edges = torch.linspace(0.1, 1, 2 ** (decade if signed else decade + 1) + 1)
        decades.append((edges[1:] + edges[:-1]) / 2 * 10 ** (decade + 1 - _DECADES))
    negatives = [-each for each in decades] if signed else []
    return torch.cat([*negatives, *decades, torch.tensor([0.0, 1.0])]).sort().values.to(device)


@cache
def _fused_step() -> Callable[..., None]:
    return torch.compile(_step, fullgraph=True, dynamic=False)
