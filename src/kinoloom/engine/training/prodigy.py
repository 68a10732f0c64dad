"""Prodigy, which estimates its own learning rate. The update is pytorch-optimizer's; this keeps its state by name."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.loading import local_shard

_PARTS = {"exp_avg": "mean", "exp_avg_sq": "square", "s": "gradient_sum", "p0": "start"}
"""Our name for each tensor that the library keeps for a weight."""


class Prodigy:
    """One estimate of the learning rate, for weights that get their gradients in the same steps: one expert's.

    The weights are whole, and have their starting values. `state` holds all that a checkpoint needs.
    """

    def __init__(self, name: str, weights: Mapping[str, Tensor], settings: TrainSettings) -> None:
        self.weights, self.settings = weights, settings
        device = next(iter(weights.values())).device
        first = {"d": settings.prodigy_d0, "d_max": settings.prodigy_d0, "d_numerator": 0, "step": 1}
        self._numbers = {key: torch.tensor(value, dtype=torch.float64, device=device) for key, value in first.items()}
        self.state = {f"{key}/{name}": number for key, number in self._numbers.items()}
        for key, weight in weights.items():
            self.state |= {f"{part}/{key}": torch.zeros_like(weight) for part in _PARTS.values() if part != "start"}
            self.state[f"start/{key}"] = weight.detach().clone()

    def step(self, learning_rate: float) -> float | None:
        """Update the weights. Returns the rate that was used, or None if none of them has a gradient."""
        if all(weight.grad is None for weight in self.weights.values()):
            return None
        (group,) = self._library.param_groups
        for own, weight in zip(group["params"], self.weights.values(), strict=True):
            own.grad = None if weight.grad is None else local_shard(weight.grad)
        d, d_max, step = (self._numbers[key].item() for key in ("d", "d_max", "step"))
        numerator = self._numbers["d_numerator"].float().view(1)
        group.update(lr=learning_rate, d=d, d_max=d_max, step=int(step), d_numerator=numerator)
        self._library.step()
        self._library.zero_grad()
        for key, number in self._numbers.items():
            number.fill_(float(group[key]))
        return d * learning_rate

    @cached_property
    def _library(self) -> Any:
        import pytorch_optimizer

        settings, plain = self.settings, {name: local_shard(weight).detach() for name, weight in self.weights.items()}
        optimizer = pytorch_optimizer.Prodigy(
            list(plain.values()),
            betas=settings.betas or (0.9, 0.999),
            eps=settings.epsilon,
            weight_decay=settings.weight_decay,
            d0=settings.prodigy_d0,
            d_coef=settings.prodigy_d_coef,
            bias_correction=settings.prodigy_bias_correction,
            safeguard_warmup=settings.prodigy_safeguard_warmup,
            foreach=False,  # its batched form takes two more copies of the weights
        )
        for name, weight in plain.items():
            optimizer.state[weight] = {key: local_shard(self.state[f"{part}/{name}"]) for key, part in _PARTS.items()}
        return optimizer
