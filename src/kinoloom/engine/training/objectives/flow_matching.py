"""The objective that every built-in family was trained with."""

from typing import TYPE_CHECKING

from kinoloom.engine.training.objectives.base import Objective, loss_name

if TYPE_CHECKING:
    import torch

    from kinoloom.families.batch import Batch
    from kinoloom.families.network import Network


class FlowMatching(Objective):
    """Each stream's mean squared error in the velocity, noise − clean, predicted from (1 − σ) clean + σ noise."""

    name = "flow_matching"

    def losses(self, network: "Network", batch: "Batch", dtype: "torch.dtype") -> "dict[str, torch.Tensor]":
        streams = batch.streams
        predicted = self.predict_streams(network, {name: each.noisy for name, each in streams.items()}, batch, dtype)
        errors = {name: (predicted[name] - each.velocity).square() for name, each in streams.items()}
        return {loss_name("velocity", name): self.masked_mean(errors[name], network, batch, name) for name in streams}
