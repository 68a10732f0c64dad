"""AdamW with its moments in 8 bits, by torchao.

A quantization block, which shares one scale, lies within one row. FSDP shards a matrix by rows, so every layout has the
same blocks and takes the same step, and a checkpoint loads on any of them.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kinoloom.families.compiling import can_compile

PARTS = ("mean", "mean_scale", "square", "square_scale")
_MIN_BLOCK, _MAX_BLOCK = 16, 256
_MIN_ELEMENTS = 4096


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
    from torchao.optim.subclass_8bit import OptimState8bit

    block = _block_size(weight)
    mean, square = (
        OptimState8bit(state[part].view(-1, block), state[f"{part}_scale"].view(-1), _levels(sign, grad.device), sign)
        for part, sign in (("mean", True), ("square", False))
    )
    rate = torch.tensor(options["lr"])  # a number would be compiled in
    rest = (options[name] for name in ("beta1", "beta2", "weight_decay", "eps"))
    rows, grad = weight.detach().view(-1, block), grad.reshape(-1, block)
    fused = grad.is_cuda and can_compile("cuda", "adamw8bit takes its steps unfused, which is slower")
    with torch._dynamo.config.patch(recompile_limit=64):
        _kernel(fused)(rows, grad, count.add_(1), mean, square, None, rate, *rest, True, False)


def _block_size(weight: Tensor) -> int:
    return math.gcd(weight.shape[1], _MAX_BLOCK)


@cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    from torchao.optim.quant_utils import create_dynamic_map

    return torch.tensor(create_dynamic_map(signed=signed), dtype=torch.float32, device=device)


@cache
def _kernel(fused: bool) -> Callable[..., Any]:
    from torchao.optim.adam import single_param_adam

    return torch.compile(single_param_adam, fullgraph=True, dynamic=False) if fused else single_param_adam
