"""One optimizer step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kinoloom.core import flow, rng
from kinoloom.engine.cache.cache import Sample, collate, micro_batches
from kinoloom.engine.parallel.apply import announce_pass
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.max_norm import limit_norms
from kinoloom.engine.training.objectives.base import Objective, stream_of, total_loss
from kinoloom.engine.training.optimizer import Optimizer
from kinoloom.engine.training.preservation import Preservation, untriggered
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.adapter import fused_weights, tied_weights
from kinoloom.engine.weights.deltas import UP
from kinoloom.engine.weights.dropout import draw_dropout
from kinoloom.engine.weights.loading import local_shard, named_weights
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.batch import move
from kinoloom.families.network import Network
from kinoloom.io.tensors.distributed import CheckpointTensors


@dataclass(frozen=True)
class RankBatch:
    """This rank's part of a step."""

    samples: Sequence[Sample]
    filler: Sample
    """A sample that runs with zero weight if this rank has fewer micro-batches than another.

    FSDP needs all to run as many.
    """
    micro_batches: int
    """The gradient accumulation steps that every rank runs."""


@dataclass(frozen=True)
class StepOutcome:
    """The figures of one step."""

    loss: float
    grad_norm: float
    learning_rate: float
    by_slot: dict[int, float]
    """The losses of this rank's samples."""
    named_losses: dict[str, float]
    """The batch's mean of each loss, where the objective has several. They sum to `loss`."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """Takes optimizer steps on a network, with gradient accumulation, and keeps its EMA."""

    def __init__(
        self,
        network: Network,
        objective: Objective,
        settings: TrainSettings,
        world: World,
        dtype: torch.dtype,
        seed: int,
        lora: LoraSettings | None = None,
    ) -> None:
        self.objective, self.lora = objective, lora
        self.network, self.settings, self.world, self.dtype, self.seed = network, settings, world, dtype, seed
        self.weights = {name: weight for name, weight in named_weights(network).items() if weight.requires_grad}
        fused = fused_weights(network, self.weights, ".weight", UP)
        plus_ratio = lora.plus_ratio if lora else 1.0
        self.optimizer = Optimizer(self.weights, settings, world.mesh, plus_ratio, fused, network.experts)
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items()} if settings.ema else {}

    def adopt(self, settings: TrainSettings) -> None:
        """Take the later steps with the settings of their stage."""
        self.settings = settings
        self.optimizer.adopt(settings)

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint holds: trainable weights, optimizer state and EMA.

        Frozen weights are left out.
        """
        parts = {"model": dict[str, Tensor](self.weights), "optimizer": self.optimizer.state, "ema": self.average}
        return {f"{part}/{name}": tensor.detach() for part in parts for name, tensor in parts[part].items()}

    def restore(self, stored: CheckpointTensors) -> None:
        """Load a checkpoint's state. If it kept no EMA, this run's begins at its weights.

        A convolution that had AdamW beside Muon there, and has Muon here, takes its first moment as the momentum.
        """
        state = self.state()
        had_muon = any(name.startswith("optimizer/momentum/") for name in stored)
        for name, weight in self.weights.items():
            momentum = f"optimizer/momentum/{name}"
            if had_muon and weight.ndim > 2 and momentum in state and momentum not in stored:
                state[f"optimizer/mean/{name}"] = state.pop(momentum)
        stored.load_into({name: state[name] for name in state if name in stored or not name.startswith("ema/")})
        for name in self.average:
            if f"ema/{name}" not in stored:
                state[f"ema/{name}"].copy_(state[f"model/{name}"])

    def step(self, step: int, rank_batch: RankBatch) -> StepOutcome:
        """Take an optimizer step on a batch. If the loss or the gradient is not finite, nothing changes."""
        slots, named = self.backward(step, rank_batch)
        losses, parts = total_loss(named), named if len(named) > 1 else {}
        self._pool_tied_gradients()
        grads = [local_shard(weight.grad) for weight in self.weights.values() if weight.grad is not None]
        if self.settings.nonfinite_gradients == "zero":
            for grad in grads:
                grad.nan_to_num_(0, 0, 0)
        replicas = self.world.mesh.size(0) if self.world.mesh else 1
        squares = torch.stack(torch._foreach_norm(grads)).square().sum() / replicas
        mean, *means = (
            each.sum() / self.world.sequence.size / self.settings.batch for each in (losses, *parts.values())
        )
        totals = self.world.sum(torch.stack([mean, squares, *means]))
        loss, square, *rest = torch.cat([totals, losses]).tolist()  # the step's one wait for the device
        by_name = dict(zip(parts, rest[: len(parts)], strict=True))
        by_slot = dict(zip(slots, rest[len(parts) :], strict=True))
        outcome = StepOutcome(loss, math.sqrt(square), self.settings.learning_rate_at(step), by_slot, by_name)
        if outcome.finite:
            if outcome.grad_norm > self.settings.max_grad_norm > 0:
                torch._foreach_mul_(grads, self.settings.max_grad_norm / outcome.grad_norm)
            outcome = replace(outcome, learning_rate=self.optimizer.step(outcome.learning_rate))
            if self.lora and self.lora.max_norm:
                limit_norms(self.weights, self.lora.max_norm / self.lora.scale)
            self._copy_tied_weights()
            self._update_average(step)
        self.network.zero_grad()
        return outcome

    def backward(self, step: int, rank_batch: RankBatch) -> tuple[list[int], dict[str, Tensor]]:
        """Accumulate the gradient of the whole batch's mean loss. Returns this rank's slots and their named losses."""
        world, routing = self.world, self.settings.routing
        self.network.train().use_routing(routing and replace(routing, seed=rng.key(self.seed, step)))
        groups = list(micro_batches(rank_batch.samples, self.settings.micro_batch))
        losses: dict[str, list[Tensor]] = {}
        for place in range(rank_batch.micro_batches):
            real = place < len(groups)
            samples = groups[place] if real else [rank_batch.filler]
            torch.manual_seed(rng.key(self.seed, step, world.data_rank, place))  # for dropout that is per token
            passes = [(self.objective, samples, 1.0)]
            if preserved := untriggered(samples):  # a step has one source, so all ranks agree on this
                passes.append((Preservation(), preserved, self.settings.output_preservation))
            for number, each in enumerate(passes, start=1):
                if world.mesh is not None:
                    announce_pass(self.network, last=place == rank_batch.micro_batches - 1 and number == len(passes))
                if self.lora and self.lora.drops:
                    draw_dropout(self.network, self.seed, step, [sample.slot for sample in each[1]], world.device)
                named = self._weighted_losses(*each)
                # FSDP averages over all ranks, and a sequence group counts its samples once for each member.
                (total_loss(named).sum() * (real * world.data_size / self.settings.batch)).backward()
                for name, loss in named.items():
                    losses.setdefault(name, []).append(loss.detach() if real else loss.detach()[:0])
        slots = [sample.slot for group in groups for sample in group]
        return slots, {name: torch.cat(each) for name, each in losses.items()}

    def _weighted_losses(self, objective: Objective, samples: Sequence[Sample], scale: float) -> dict[str, Tensor]:
        """A micro-batch's named losses, each [B], weighted by `scale`, by noise level and by source."""
        settings, device = self.settings, self.world.device
        batch = collate(samples).to(device)
        batch = replace(batch, timestep_offset=settings.timestep_offset, averages_all=settings.loss_divisor == "all")
        weight = move(torch.tensor([scale * sample.loss_weight for sample in samples]), device)
        weights = {
            name: weight * flow.loss_weight(settings.loss_weighting, batch.told(stream))
            for name, stream in batch.streams.items()
        }
        losses = objective(self.network, batch, self.dtype)
        return {name: weights[stream_of(name, weights)] * each for name, each in losses.items()}

    @cached_property
    def _tied(self) -> list[list[torch.nn.Parameter]]:
        """The groups of LoRA matrices that train as one, unless they began apart."""
        groups = [[self.weights[name] for name in names] for names in tied_weights(self.network, self.weights)]
        return [
            group
            for group in groups
            if all(self.world.gather(all(local_shard(each).equal(local_shard(group[0])) for each in group)))
        ]

    @torch.no_grad()
    def _pool_tied_gradients(self) -> None:
        for first, *others in self._tied:
            for other in others:
                if other.grad is not None:  # an expert that the step did not use has none
                    first.grad, other.grad = other.grad if first.grad is None else first.grad + other.grad, None

    @torch.no_grad()
    def _copy_tied_weights(self) -> None:
        for first, *others in self._tied:
            for other in others:
                local_shard(other).copy_(local_shard(first))

    def weights_are_finite(self) -> bool:
        tensors = [local_shard(tensor) for tensor in self.state().values()]
        return all(self.world.gather(bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())))

    @contextmanager
    def evaluating(self, *, ema: bool) -> Iterator[Network]:
        """The network for inference, with the EMA weights in place if asked. Training is not disturbed."""
        self._swap(ema)
        try:
            yield self.network.eval()
        finally:
            for module in self.network.modules():  # with no backward pass, a sharded module stays gathered
                getattr(module, "reshard", lambda: None)()
            self._swap(ema)

    @torch.no_grad()
    def _swap(self, ema: bool) -> None:
        if not ema:
            return
        for name in self.average:
            weight, average = local_shard(self.weights[name]), local_shard(self.average[name])
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        if self.settings.ema:
            averages, weights = ([local_shard(x) for x in group.values()] for group in (self.average, self.weights))
            torch._foreach_lerp_(averages, weights, 1 - self.settings.ema_decay_at(step))
