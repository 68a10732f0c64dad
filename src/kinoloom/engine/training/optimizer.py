"""Muon for matrices and AdamW for the rest, on whole or sharded weights."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.adamw import adamw

from kinoloom.engine.memory import adamw8bit
from kinoloom.engine.parallel.owners import map_whole
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.loading import local_shard

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ELEMENTS_AT_ONCE = 1 << 27
"""Bounds the memory that orthogonalising takes on a rank."""


class Optimizer:
    """All state exists from the start and is named after its weight, so a checkpoint loads into it on any layout."""

    def __init__(self, weights: Mapping[str, Tensor], settings: TrainSettings, mesh: DeviceMesh | None) -> None:
        self.weights, self.settings, self.mesh = weights, settings, mesh
        matrices = [name for name, weight in weights.items() if weight.ndim == 2 and settings.optimizer == "muon"]
        self._matrices = sorted(matrices, key=lambda name: sorted(weights[name].shape))
        narrow = [name for name in weights if settings.optimizer == "adamw8bit" and adamw8bit.suits(weights[name])]
        self._narrow, self._others = narrow, sorted(weights.keys() - matrices - set(narrow))
        self.state = {f"count/{name}": torch.zeros((), device=weights[name].device) for name in self._others + narrow}
        for part, names in (("momentum", self._matrices), ("mean", self._others), ("square", self._others)):
            self.state |= {f"{part}/{name}": torch.zeros_like(weights[name]) for name in names}
        for name in narrow:
            self.state |= {f"{part}/{name}": each for part, each in adamw8bit.initial_state(weights[name]).items()}
        self._options = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": settings.weight_decay}

    def working_bytes(self, dtype: torch.dtype, replicas: int) -> int:
        """About what a step takes beside the state. A Muon owner holds four copies, and two for each other replica."""
        sizes = [self.weights[name].numel() for name in self._matrices]
        owned = min(sum(sizes), _ELEMENTS_AT_ONCE // replicas + max(sizes, default=0))
        return (4 + 2 * (replicas - 1)) * owned * dtype.itemsize

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Weights with no gradient, such as those of an expert that this step did not use, stay as they are."""
        for names in self._rounds():
            self._muon(names, learning_rate)
        self._adamw(self._due(self._others), learning_rate)
        for name in self._due(self._narrow):
            (weight,), (grad,), (count,) = self._parts([name], "count")
            moments = {part: local_shard(self.state[f"{part}/{name}"]) for part in adamw8bit.PARTS}
            adamw8bit.update(weight, grad, count, moments, lr=learning_rate, **self._options)

    def _due(self, names: list[str]) -> list[str]:
        """Those with a gradient on this rank. Kernels take no empty shard, but ranks must agree on counts."""
        names = [name for name in names if self.weights[name].grad is not None]
        for name in (name for name in names if local_shard(self.weights[name]).numel() == 0):
            self.state[f"count/{name}"] += 1
        return [name for name in names if local_shard(self.weights[name]).numel()]

    def _parts(self, names: list[str], *parts: str) -> Iterator[list[Tensor]]:
        yield [local_shard(self.weights[name]) for name in names]
        yield [local_shard(self.weights[name].grad) for name in names]  # type: ignore[arg-type]
        for part in parts:
            yield [local_shard(self.state[f"{part}/{name}"]) for name in names]

    def _adamw(self, names: list[str], rate: float) -> None:
        options: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False, "lr": rate} | self._options
        weights, grads, means, squares, counts = self._parts(names, "mean", "square", "count")
        adamw(weights, grads, means, squares, [], counts, **options)

    def _rounds(self) -> Iterator[list[str]]:
        ranks, replicas = (self.mesh.size(), self.mesh.size(0)) if self.mesh else (1, 1)
        most = _ELEMENTS_AT_ONCE // replicas  # an owner sends each replica a copy of its results
        names: list[str] = []
        for name in (name for name in self._matrices if self.weights[name].grad is not None):
            names.append(name)
            if len(names) % ranks == 0 and len(names) // ranks * self.weights[name].numel() > most:
                yield names
                names = []
        if names:
            yield names

    def _muon(self, names: list[str], rate: float) -> None:
        weights, grads, momenta = self._parts(names, "momentum")
        torch._foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        torch._foreach_lerp_(grads, momenta, _MOMENTUM)  # Nesterov
        dtype = torch.float32 if grads[0].is_cpu else torch.bfloat16  # most CPUs emulate bfloat16, very slowly
        shapes = [self.weights[name].shape for name in names]
        updates = map_whole(orthogonalise, [grad.to(dtype) for grad in grads], shapes, self.mesh)
        torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
        for weight, update, shape in zip(weights, updates, shapes, strict=True):
            weight.add_(update, alpha=-rate * 0.2 * math.sqrt(max(shape)))  # the size of an AdamW update


def orthogonalise(matrices: list[Tensor]) -> list[Tensor]:
    """Push every singular value towards 1 by five Newton–Schulz steps. Neighbours of one shape go as a batch."""
    a, b, c = _NEWTON_SCHULZ
    results: list[Tensor] = []
    for _, group in groupby((_wide(matrix, matrix) for matrix in matrices), key=lambda matrix: matrix.shape):
        x = torch.stack(list(group))
        x /= torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
        for _step in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        results += x.unbind()
    return [_wide(result, matrix) for result, matrix in zip(results, matrices, strict=True)]


def _wide(x: Tensor, matrix: Tensor) -> Tensor:
    """`x`, transposed if `matrix` is tall."""
    return x.mT if matrix.shape[0] > matrix.shape[1] else x
