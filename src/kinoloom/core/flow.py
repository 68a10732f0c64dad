"""The mathematics of flow matching. Sigma runs from 0, the data, to 1, pure noise."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Timesteps = Literal["uniform", "lognorm", "mix", "mode"]

_MARGIN = 1e-5


def draw_time(sampler: Timesteps, rng: np.random.Generator) -> float:
    """Draw t in [0, 1]. `mix` is `lognorm` 7 times in 10 and `uniform` otherwise."""
    if sampler == "mix":
        sampler = "lognorm" if rng.random() < 0.7 else "uniform"
    if sampler == "lognorm":
        return 1 / (1 + math.exp(-rng.standard_normal()))
    u = rng.random()
    return u if sampler == "uniform" else 1 - u - 1.29 * (math.cos(math.pi * u / 2) ** 2 - 1 + u)


def shifted(t: float, shift: float) -> float:
    """The timestep shift σ = s·t / (1 + (s − 1)·t). Above 1, s favours high noise, and 1/s undoes it."""
    return shift * t / (1 + (shift - 1) * t)


def draw_sigma(
    sampler: Timesteps, shift: float, rng: np.random.Generator, within: tuple[float, float] = (0.0, 1.0)
) -> float:
    """Draw a noise level, given that it lies `within` a range."""
    while True:
        sigma = shifted(_MARGIN + (1 - 2 * _MARGIN) * draw_time(sampler, rng), shift)
        if within[0] <= sigma < within[1]:
            return sigma


def add_noise(clean: "Tensor", noise: "Tensor", sigma: "Tensor | float") -> "Tensor":
    """The noisy sample x = (1 − σ)·clean + σ·noise. `sigma` broadcasts against the others."""
    return (1 - sigma) * clean + sigma * noise


def velocity(clean: "Tensor", noise: "Tensor") -> "Tensor":
    """The velocity dx/dσ = noise − clean, which the network learns to predict."""
    return noise - clean


class Solver(Protocol):
    """Integrates one sample from noise to data."""

    @property
    def sigmas(self) -> list[float]:
        """The noise level at each call of the network, falling."""

    def step(self, index: int, x: "Tensor", velocity: "Tensor") -> "Tensor":
        """Move `x` from `sigmas[index]` to the next level, or to 0 after the last."""


@dataclass(frozen=True)
class Euler:
    """The first-order solver: x moves along the predicted velocity from each noise level to the next."""

    sigmas: list[float]

    @classmethod
    def spaced(cls, steps: int, shift: float, start: float = 1.0) -> "Euler":
        """A solver whose levels fall from `start`, evenly spaced before the timestep shift is applied."""
        top = shifted(start, 1 / shift)
        return cls([shifted(top * (1 - index / steps), shift) for index in range(steps)])

    def step(self, index: int, x: "Tensor", velocity: "Tensor") -> "Tensor":
        return x + ([*self.sigmas, 0.0][index + 1] - self.sigmas[index]) * velocity
