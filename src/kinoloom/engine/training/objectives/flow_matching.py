"""The objective that every built-in family was trained with."""

from typing import TYPE_CHECKING

from kinoloom.core import flow
from kinoloom.engine.training.objectives.base import Objective

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Batch
    from kinoloom.families.network import Network


class FlowMatching(Objective):
    """The mean squared error in the velocity, noise − clean, predicted from (1 − σ) clean + σ noise."""

    name = "flow_matching"

    def losses(self, network: "Network", batch: "Batch", dtype: "torch.dtype") -> "dict[str, torch.Tensor]":
        noisy = flow.add_noise(batch.latents, batch.noise, batch.sigma.view(-1, 1, 1, 1, 1, 1))
        errors = (self.predict(network, noisy, batch, dtype) - flow.velocity(batch.latents, batch.noise)).square()
        return {"velocity": self.masked_mean(errors, network, batch)}
