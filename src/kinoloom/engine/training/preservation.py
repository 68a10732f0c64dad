"""Output preservation: without the trigger, a LoRA's prediction is held to the base model's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.training.objectives.base import Objective, loss_name
from kinoloom.families.batch import Batch
from kinoloom.families.network import Network


class Preservation(Objective):
    """The mean squared difference between the network's predictions with its adapter and without.

    It is trained beside the recipe's objective, in a pass of its own, so that their activations are never held at once.
    """

    name = "preservation"

    def losses(self, network: Network, batch: Batch, dtype: torch.dtype) -> dict[str, Tensor]:
        noisy = {name: stream.noisy for name, stream in batch.streams.items()}
        with torch.no_grad(), _adapter_off(network):
            base = self.predict_streams(network, noisy, batch, dtype)
        return {
            loss_name(self.name, name): self.masked_mean((each - base[name]).square(), network, batch, name)
            for name, each in self.predict_streams(network, noisy, batch, dtype).items()
        }


def untriggered(samples: Sequence[Sample]) -> list[Sample]:
    """The samples that have a trigger to preserve the output without, each conditioned on its prompt without it."""
    return [replace(sample, conditioning=sample.untriggered) for sample in samples if sample.untriggered]


@contextmanager
def _adapter_off(network: Network) -> Iterator[None]:
    """Run the base model. peft's `enable_adapters` would also freeze the adapter, which FSDP would remember."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [layer for layer in network.modules() if isinstance(layer, BaseTunerLayer)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
