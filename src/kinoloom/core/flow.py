"""The mathematics of flow matching. Sigma runs from 0, the data, to 1, pure noise."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

LossWeighting = Literal["none", "sigma_sqrt", "cosmap"]


def shifted(t: float, shift: float) -> float:
    """The timestep shift σ = s·t / (1 + (s − 1)·t). Above 1, s favours high noise, and 1/s undoes it."""
    return shift * t / (1 + (shift - 1) * t)


def add_noise(clean: "Tensor", noise: "Tensor", sigma: "Tensor | float") -> "Tensor":
    """The noisy sample x = (1 − σ)·clean + σ·noise. `sigma` broadcasts against the others."""
    return (1 - sigma) * clean + sigma * noise


def velocity(clean: "Tensor", noise: "Tensor") -> "Tensor":
    """The velocity dx/dσ = noise − clean, which the network learns to predict."""
    return noise - clean


def loss_weight(weighting: LossWeighting, sigma: "Tensor") -> "Tensor":
    """Each sample's weight in the loss, [B], by the schemes of Stable Diffusion 3.

    `sigma_sqrt` is 1/σ², which stops growing at the lowest of 1000 timesteps. `cosmap` is 2 / (π·(1 − 2σ + 2σ²)).
    """
    if weighting == "sigma_sqrt":
        return sigma.clamp(min=1e-3) ** -2
    if weighting == "cosmap":
        return 2 / (math.pi * (1 - 2 * sigma + 2 * sigma**2))
    return sigma.new_ones(sigma.shape)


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
