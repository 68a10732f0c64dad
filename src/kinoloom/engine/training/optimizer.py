"""The optimizers, on whole or FSDP weights: AdamW, 8-bit AdamW, Prodigy, or Muon with AdamW for all but matrices."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.adamw import adamw

from kinoloom.engine.memory import adamw8bit
from kinoloom.engine.parallel.owners import map_whole
from kinoloom.engine.training.prodigy import Prodigy
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.deltas import UP
from kinoloom.engine.weights.loading import local_shard

MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ELEMENTS_AT_ONCE = 1 << 27
"""Bounds the memory that orthogonalising takes on a rank."""

_Matrix = tuple[str, ...]
"""The names of the weights that Muon takes as one matrix: one, or the parts of a fused layer."""


class Optimizer:
    """The optimizer that `train.optimizer` names.

    All its state exists from the start and is named after its weight, so a checkpoint loads into it on any layout.
    A LoRA's B matrices learn at `plus_ratio` times the rate, as in LoRA+. Muon takes each group of `fused` weights,
    which have one shape, as one matrix of all their rows. Prodigy estimates a rate for each of the `experts`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        settings: TrainSettings,
        mesh: DeviceMesh | None,
        plus_ratio: float = 1.0,
        fused: Sequence[Sequence[str]] = (),
        experts: Container[str] = (),
    ) -> None:
        self.weights, self.settings, self.mesh = weights, settings, mesh
        self._by_ratio: dict[float, set[str]] = {}
        self._prodigies = _prodigies(weights, settings, experts) if settings.optimizer == "prodigy" else []
        for name in weights:
            self._by_ratio.setdefault(plus_ratio if name.endswith(UP) else 1.0, set()).add(name)
        matrices = [name for name, weight in weights.items() if _suits_muon(weight, settings)]
        self._matrices = sorted(matrices, key=lambda name: sorted(weights[name].shape))
        self._fused = {name: tuple(names) for names in fused for name in names}
        in_8bit = [name for name in weights if settings.optimizer == "adamw8bit" and adamw8bit.suits(weights[name])]
        self._in_8bit = in_8bit
        self._others = [] if self._prodigies else sorted(weights.keys() - matrices - set(in_8bit))
        self.state = {f"count/{name}": torch.zeros((), device=weights[name].device) for name in self._others + in_8bit}
        for part, names in (("momentum", self._matrices), ("mean", self._others), ("square", self._others)):
            self.state |= {f"{part}/{name}": torch.zeros_like(weights[name]) for name in names}
        for name in in_8bit:
            self.state |= {f"{part}/{name}": each for part, each in adamw8bit.initial_state(weights[name]).items()}
        for prodigy in self._prodigies:
            self.state |= prodigy.state
        self.adopt(settings)

    def adopt(self, settings: TrainSettings) -> None:
        """Take the decay rates and the like of a stage. Those keys that decide the state are fixed for the run."""
        self.settings = settings
        for prodigy in self._prodigies:
            prodigy.settings = settings
        beta1, beta2 = settings.betas or ((0.95, 0.95) if settings.optimizer == "muon" else (0.9, 0.999))
        self._options = {"beta1": beta1, "beta2": beta2, "eps": settings.epsilon, "weight_decay": settings.weight_decay}

    def working_bytes(self, dtype: torch.dtype, replicas: int) -> int:
        """Roughly the temporary memory of a step.

        The rank that owns a matrix for Muon holds four copies of it, and two more for each other HSDP replica.
        """
        sizes = [self.weights[name].numel() for name in self._matrices]
        owned = min(sum(sizes), _ELEMENTS_AT_ONCE // replicas + max(sizes, default=0))
        return (4 + 2 * (replicas - 1)) * owned * dtype.itemsize

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Update the weights that have a gradient. Others, such as an expert that this step did not use, stay.

        Returns the rate that was used, which under Prodigy is `learning_rate` times its estimate.
        """
        if self._prodigies:
            return max(prodigy.step(learning_rate) or 0.0 for prodigy in self._prodigies)
        for ratio, chosen in self._by_ratio.items():
            self._step(chosen, ratio * learning_rate)
        return learning_rate

    def _step(self, chosen: Container[str], learning_rate: float) -> None:
        for epsilon, names in self._by_epsilon(self._to_update(self._others, chosen)).items():
            self._adamw(names, learning_rate, epsilon)
        for matrices in self._muon_groups(chosen):
            self._muon(matrices, learning_rate)
        for name in self._to_update(self._in_8bit, chosen):
            (weight,), (grad,), (count,) = self._parts([name], "count")
            moments = {part: local_shard(self.state[f"{part}/{name}"]) for part in adamw8bit.PARTS}
            adamw8bit.update(weight, grad, count, moments, lr=learning_rate, **self._options)

    def _to_update(self, names: list[str], chosen: Container[str]) -> list[str]:
        """The `chosen` weights with a gradient and a non-empty shard on this rank.

        Fused kernels take no empty shard, so its step count is advanced here, to agree with the other ranks.
        """
        names = [name for name in names if name in chosen and self.weights[name].grad is not None]
        for name in (name for name in names if local_shard(self.weights[name]).numel() == 0):
            self.state[f"count/{name}"] += 1
        return [name for name in names if local_shard(self.weights[name]).numel()]

    def _parts(self, names: list[str], *parts: str) -> Iterator[list[Tensor]]:
        """Lists of local shards: the weights, their gradients, and each of the state's `parts`."""
        yield [local_shard(self.weights[name]) for name in names]
        yield [local_shard(self.weights[name].grad) for name in names]  # type: ignore[arg-type]
        for part in parts:
            yield [local_shard(self.state[f"{part}/{name}"]) for name in names]

    def _by_epsilon(self, names: list[str]) -> dict[float, list[str]]:
        """Weights by the epsilon for torch's AdamW, which adds it after the bias correction."""
        if not (names and self.settings.optimizer == "muon" and self.settings.muon_early_epsilon):
            return {self.settings.epsilon: names}
        groups = defaultdict(list)
        counts = torch.stack([self.state[f"count/{name}"] for name in names]).tolist()
        for name, count in zip(names, counts, strict=True):
            groups[self.settings.epsilon / math.sqrt(1 - self._options["beta2"] ** (count + 1))].append(name)
        return groups

    def _adamw(self, names: list[str], rate: float, epsilon: float) -> None:
        options: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False, "lr": rate} | self._options
        options["eps"] = epsilon
        weights, grads, means, squares, counts = self._parts(names, "mean", "square", "count")
        adamw(weights, grads, means, squares, [], counts, **options)

    def _muon_groups(self, chosen: Container[str]) -> Iterator[list[_Matrix]]:
        """The `chosen` matrices that have a gradient, in groups small enough to orthogonalize at once."""
        ranks, replicas = (self.mesh.size(), self.mesh.size(0)) if self.mesh else (1, 1)
        most = _ELEMENTS_AT_ONCE // replicas  # an owner sends each replica a copy of its results
        names = (name for name in self._matrices if name in chosen and self.weights[name].grad is not None)
        group: list[_Matrix] = []
        for matrix in dict.fromkeys(self._fused.get(name, (name,)) for name in names):
            group.append(matrix)
            if len(group) % ranks == 0 and len(group) // ranks * self._shape(matrix).numel() > most:
                yield group
                group = []
        if group:
            yield group

    def _shape(self, matrix: _Matrix) -> torch.Size:
        """[rows, parts, columns]. Rows come first, as FSDP shards them, and their order is nothing to Muon."""
        shape = self.weights[matrix[0]].shape
        return torch.Size([shape[0], len(matrix), shape[1:].numel()])

    def _muon(self, matrices: list[_Matrix], rate: float) -> None:
        names = [name for matrix in matrices for name in matrix]
        weights, grads, momenta = self._parts(names, "momentum")
        torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
        torch._foreach_lerp_(grads, momenta, MOMENTUM)  # Nesterov
        dtype = torch.float32 if grads[0].is_cpu else torch.bfloat16  # most CPUs emulate bfloat16, very slowly
        rows = dict(zip(names, (grad.flatten(1) for grad in grads), strict=True))
        joined = [torch.stack([rows[name] for name in matrix], dim=1).to(dtype) for matrix in matrices]
        updates = map_whole(_orthogonalise_joined, joined, list(map(self._shape, matrices)), self.mesh)
        torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
        for matrix, update in zip(matrices, updates, strict=True):
            outputs, inputs = self.weights[matrix[0]].shape[:2]
            size = 0.2 * math.sqrt(max(len(matrix) * outputs, inputs))  # that of an AdamW update
            for name, part in zip(matrix, update.unbind(1), strict=True):
                weight = local_shard(self.weights[name])
                weight.add_(part.reshape(weight.shape), alpha=-rate * size)


def _prodigies(weights: Mapping[str, Tensor], settings: TrainSettings, experts: Container[str]) -> list[Prodigy]:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        module = name.partition(".")[0]
        groups[module if module in experts else "network"][name] = weight
    return [Prodigy(name, group, settings) for name, group in groups.items()]


def _suits_muon(weight: Tensor, settings: TrainSettings) -> bool:
    return settings.optimizer == "muon" and (weight.ndim == 2 or (weight.ndim > 2 and settings.muon_convolutions))


def _orthogonalise_joined(joined: list[Tensor]) -> list[Tensor]:
    """`orthogonalise` for matrices that are held as [rows, parts, columns]."""
    results = orthogonalise([each.flatten(0, 1) for each in joined])
    return [result.unflatten(0, each.shape[:2]) for result, each in zip(results, joined, strict=True)]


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
