"""A rank's memory for the network: weights and optimizer state by their shapes, and activations by a trace."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import nn

from kinoloom.core.machine import Machine, host_limit
from kinoloom.engine.forecast.trace import Trace, trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.memory.checkpointing import Level, faster, levels_of
from kinoloom.engine.memory.quantization import Quantization, QuantizedLinear
from kinoloom.engine.memory.swapping import footprint
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.optimizer import Optimizer
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.building import check_savings, inference_network, stored_schemes, trainable_network
from kinoloom.families.network import Network

CONVERTING_BYTES = 16
"""The bytes for each element of a weight that is being merged, quantized or compared: four copies in float32."""


@dataclass(frozen=True)
class Peak:
    """Bytes of tensors at the fullest moment of a step."""

    weights: int
    optimizer: int
    """The optimizer's state, with the EMA."""
    gradients: int
    activations: int
    """The activations, or the optimizer's working memory where that is more."""

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gradients + self.activations


@dataclass(frozen=True)
class Weights:
    """Bytes of a rank's weights, trained and frozen."""

    device: int
    host: int
    """The host memory of swapped blocks, besides mapped pages."""
    widened: int
    """The memory for dequantizing one layer's weight while it runs."""
    converting: int
    """The memory for quantizing or merging one layer while it loads."""


@dataclass(frozen=True)
class TrainedState:
    """Bytes of a rank's share of what is trained."""

    weights: int
    optimizer: int
    """The optimizer's state, with the EMA."""
    working: int
    """The optimizer's working memory during its step."""


class Forecaster:
    """Forecasts one network under any settings. It builds and traces once, so that a search is quick."""

    def __init__(
        self, workload: Workload, dtype: torch.dtype, ranks: int, machine: Machine | None = None, merged: bool = False
    ) -> None:
        """`merged` says that an earlier run's weights are merged into the model's own as they load."""
        self.workload, self.dtype, self.ranks, self.merged = workload, dtype, ranks, merged
        self.machine = machine or Machine(host_limit())
        self._trainable, self._frozen = cache(self._build_trainable), cache(self._build_frozen)
        self._survey = cache(_survey)
        self._trace, self._weights, self._trained = cache(self._run), cache(self._weigh), cache(self._weigh_trained)

    @cached_property
    def network(self) -> Network:
        """The network on the meta device, as it trains but with nothing quantized."""
        workload = self.workload
        return trainable_network(workload.family, workload.tasks, workload.lora, self.dtype, stored={})

    @cached_property
    def sizes(self) -> list[int]:
        """The number of elements in each weight."""
        return [weight.numel() for weight in self.network.parameters()]

    def peak(self, train: TrainSettings, parallel: ParallelSettings) -> Peak:
        """The device's memory in a training step.

        With `faster_blocks` it lies between those of the two levels. One block more is charged, for the recomputation
        that the slower blocks still do. Under token routing, each is charged as if it saw every token.
        """
        if train.faster_blocks:
            plain = train.replace(faster_blocks=0)
            gap, unrouted = (self._cost_of_faster(each, parallel) for each in (plain, plain.replace(token_routing=0.0)))
            low, share = self.peak(plain, parallel), (train.faster_blocks + 1) / len(self.network.blocks())
            return replace(low, activations=low.activations + min(round(share * unrouted), gap))
        shards = parallel.shard or self.ranks
        weights, trained = self.weights(train, shards), self.trained(train, shards)
        _, micro_batches = train.micro_batches(self.ranks // parallel.sequence)
        offload = train.level == "offload"
        passes = [(self.workload, micro_batches > 1)]  # each with whether it begins with all gradients in memory
        if self.workload.preserves:
            passes.append((self.workload.preservation, True))
        fetched = max(self.offloaded(train, parallel), default=0)  # an input comes back a block ahead
        moments = [
            (
                trained.weights if accumulates else 4 * at.gradients // shards,
                at.activations - offload * max(at.block_inputs - fetched, 0) + weights.widened,
            )
            for workload, accumulates in passes
            for at in self._step(workload, train, parallel).moments
        ]
        return Peak(weights.device, trained.optimizer, *max([*moments, (trained.weights, trained.working)], key=sum))

    def floor(self, train: TrainSettings, parallel: ParallelSettings) -> int:
        """A lower bound on the peak, known without a trace."""
        shards = parallel.shard or self.ranks
        trained = self.trained(train, shards)
        return self.weights(train, shards).device + trained.weights + trained.optimizer + trained.working

    def offloaded(self, train: TrainSettings, parallel: ParallelSettings) -> list[int]:
        """The bytes of each activation that waits on the host for the backward pass."""
        if train.level != "offload":
            return []
        inputs = self._step(self.workload, train, parallel).block_inputs
        levels = levels_of(len(inputs), "offload", train.faster_blocks * len(inputs) // len(self.network.blocks()))
        return [size for size, level in zip(inputs, levels, strict=True) if level == "offload"]

    def generating(self, video: Workload, sequence: int) -> int:
        """The bytes of activations in one denoising step."""
        return self._trace(video, "full", 1, sequence).forward_bytes

    def weights(self, train: TrainSettings, shards: int) -> Weights:
        """The memory of the weights in training."""
        if not self.workload.lora:
            check_savings(self.network, train)
        network = self._trainable(train.quantization)
        whole = self._weights(network, train.swap_blocks)
        return replace(whole, device=whole.device // shards + self._gathered(network)) if self.ranks > 1 else whole

    def frozen_weights(self, train: TrainSettings, shards: int = 1) -> Weights:
        """The weights in `sample` and `eval`: a copy or a shard, with any adapter beside it in the compute type."""
        if shards > 1:
            network = self._frozen(train.quantization)
            whole = self._weights(network, 0)
            adapter = self.trained(train, 1).weights // 4 * self.dtype.itemsize if self.workload.lora else 0
            return replace(whole, device=whole.device // shards + self._gathered(network) + adapter)
        if not self.workload.lora:
            return self._weights(self._frozen(train.quantization), train.swap_blocks)
        whole = self._weights(self._trainable(train.quantization), train.swap_blocks)
        return replace(whole, device=whole.device - self.trained(train, 1).weights // 4 * (4 - self.dtype.itemsize))

    def trained(self, train: TrainSettings, shards: int) -> TrainedState:
        return self._trained(train.optimizer, bool(train.ema), shards)

    def _cost_of_faster(self, train: TrainSettings, parallel: ParallelSettings) -> int:
        """The bytes that the next faster level of activation checkpointing adds to the peak."""
        low, high = (self.peak(each, parallel) for each in (train, train.replace(checkpointing=faster(train.level))))
        return max(high.total - low.total, 0)

    def _step(self, workload: Workload, train: TrainSettings, parallel: ParallelSettings) -> Trace:
        samples, _ = train.micro_batches(self.ranks // parallel.sequence)
        return self._trace(replace(workload, routing=train.routing), train.level, samples, parallel.sequence)

    def _build_trainable(self, quantization: Quantization | None) -> Network:
        family, tasks, lora = self.workload.family, self.workload.tasks, self.workload.lora
        if quantization or (family.weights_on_disk and stored_schemes(family)):
            return trainable_network(family, tasks, lora, self.dtype, quantization=quantization)
        return self.network

    def _build_frozen(self, quantization: Quantization | None) -> Network:
        return inference_network(self.workload.family, self.dtype, quantization=quantization)

    def _run(self, workload: Workload, level: Level, samples: int, sequence: int) -> Trace:
        return trace(workload, self.dtype, level, samples, sequence, sharded=self.ranks > 1, network=self.network)

    def _weigh(self, network: Network, swap_blocks: int) -> Weights:
        quantized, widest, whole = self._survey(network)
        converted = self.merged or not all(layer.as_stored for layer in quantized)
        away = footprint(network, swap_blocks, self.machine, converted)
        device = whole - away.saved_bytes
        widened = 2 * widest * self.dtype.itemsize * bool(quantized)
        return Weights(device, away.host_bytes, widened, CONVERTING_BYTES * widest * converted)

    def _weigh_trained(self, kind: str, averaged: bool, shards: int) -> TrainedState:
        trained = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        optimizer = Optimizer(trained, TrainSettings().replace(optimizer=kind), None)
        weights = sum(weight.nbytes for weight in trained.values())
        state = sum(each.nbytes for each in optimizer.state.values()) + averaged * weights
        working = optimizer.working_bytes(self.dtype, self.ranks // shards)
        return TrainedState(weights // shards, state // shards, working)

    def _gathered(self, network: Network) -> int:
        """The bytes that FSDP holds unsharded.

        They are the weights outside the blocks, one block in use, two buffers of the next, and a block's gradients
        twice.
        """
        blocks = network.blocks()
        widest = max(sum(weight.numel() for weight in block.parameters()) for block in blocks)
        trained = max(sum(each.nbytes for each in block.parameters() if each.requires_grad) for block in blocks)
        return _bytes(network) - sum(map(_bytes, blocks)) + 3 * widest * self.dtype.itemsize + 2 * trained


def _survey(network: Network) -> tuple[list[QuantizedLinear], int, int]:
    """A network's quantized layers, the elements of its blocks' largest layer, and the bytes of all its tensors."""
    layers = [layer for block in network.blocks() for layer in block.modules() if isinstance(layer, nn.Linear)]
    widest = max(layer.in_features * layer.out_features for layer in layers)
    whole = _bytes(network) + sum(each.nbytes for each in network.buffers())
    return [layer for layer in layers if isinstance(layer, QuantizedLinear)], widest, whole


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
