"""A rank's peak memory in a step: weights and optimizer state by their shapes, and activations by a trace."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from kinoloom.families.network import Network
from kinoloom.forecast.trace import trace
from kinoloom.forecast.workload import Workload
from kinoloom.memory.swapping import VISITING, frozen_layers, swapped
from kinoloom.parallel.settings import ParallelSettings
from kinoloom.training.optimizer import Optimizer
from kinoloom.training.settings import TrainSettings
from kinoloom.weights.building import check_savings, trainable_network


@dataclass(frozen=True)
class Peak:
    """Bytes of tensors at the fullest moment of a step."""

    weights: int
    optimizer: int
    """With the moving average."""
    gradients: int
    activations: int
    """Or the optimizer's working memory, where that is more."""

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.activations


class Forecaster:
    def __init__(self, workload: Workload, dtype: torch.dtype, ranks: int) -> None:
        self.workload, self.dtype, self.ranks = workload, dtype, ranks
        self._trace, self.network = cache(trace), cache(self._network)

    def peak(self, train: TrainSettings, parallel: ParallelSettings) -> Peak:
        shards = parallel.shard or self.ranks
        weights, state, gradients, working = self._fixed(train, shards)
        samples, passes = train.micro_batches(self.ranks // parallel.sequence)
        offload = train.checkpointing == "offload"
        level = "full" if offload else train.checkpointing
        traced = self._trace(self.workload, self.dtype, level, samples, parallel.sequence, sharded=self.ranks > 1)
        moments = [
            (gradients if passes > 1 else 4 * at.gradients // shards, at.activations - offload * at.block_inputs)
            for at in traced.moments
        ]
        return Peak(weights, state, *max([*moments, (gradients, working)], key=sum))

    def floor(self, train: TrainSettings, parallel: ParallelSettings) -> int:
        """What the peak cannot be below, known without a trace."""
        return sum(self._fixed(train, parallel.shard or self.ranks))

    def _network(self, fp8: bool) -> Network:
        workload = self.workload
        return trainable_network(
            workload.family, workload.tasks, workload.lora, self.dtype, quantization="fp8" if fp8 else None
        )

    def _fixed(self, train: TrainSettings, shards: int) -> tuple[int, int, int, int]:
        """Weights, optimizer state, gradients and the optimizer's working memory."""
        network = self.network(train.fp8)
        check_savings(network, train)
        trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        optimizer = Optimizer(trained, train, None)
        gradients = sum(weight.nbytes for weight in trained.values())
        state = sum(each.nbytes for each in optimizer.state.values()) + (gradients if train.ema else 0)
        away = sorted(map(_frozen_bytes, swapped(network.blocks(), train.swap_blocks)))[:-VISITING]
        weights = (_bytes(network) - sum(away)) // shards + sum(each.nbytes for each in network.buffers())
        if self.ranks > 1:
            weights += self._gathered(network)
        return weights, state // shards, gradients // shards, optimizer.working_bytes(self.dtype, self.ranks // shards)

    def _gathered(self, network: Network) -> int:
        """What lies outside the blocks, one block in use and two buffers of the next, and a block's gradients twice."""
        blocks = network.blocks()
        widest = max(sum(weight.numel() for weight in block.parameters()) for block in blocks)
        trained = max(sum(each.nbytes for each in block.parameters() if each.requires_grad) for block in blocks)
        return _bytes(network) - sum(map(_bytes, blocks)) + 3 * widest * self.dtype.itemsize + 2 * trained


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _frozen_bytes(block: nn.Module) -> int:
    return sum(layer.weight.nbytes for layer in frozen_layers(block))
