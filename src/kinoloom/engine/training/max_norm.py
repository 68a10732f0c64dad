"""Max-norm regularisation of a LoRA: no layer's update may grow past a Frobenius norm."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from kinoloom.engine.weights.deltas import DOWN, UP
from kinoloom.engine.weights.loading import local_shard


@torch.no_grad()
def limit_norms(weights: Mapping[str, Tensor], most: float) -> None:
    """Shrink A and B alike in each layer where ‖BA‖ is above `most`.

    ‖BA‖² is the sum of (BᵀB) ⊙ (AAᵀ), so no matrix of the layer's size is made.
    """
    for name in (name for name in weights if name.endswith(DOWN)):
        pair = weights[name], weights[name.removesuffix(DOWN) + UP]
        a, b = (each.full_tensor() if isinstance(each, DTensor) else each for each in pair)
        norm = ((b.mT @ b) * (a @ a.mT)).sum().clamp(min=most**2).sqrt()
        for each in pair:
            local_shard(each).mul_((most / norm).sqrt())
