"""A forward and backward pass on tensors that have shapes but no storage, counting bytes and FLOPs.

It runs the family's own code through the CPU's operators, whatever device the run is for.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from kinoloom.engine.cache.cache import collate
from kinoloom.engine.forecast.tracker import MemoryTracker, Moment
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.memory.checkpointing import Level
from kinoloom.engine.parallel.apply import wrap_blocks
from kinoloom.engine.training.objectives.base import total_loss
from kinoloom.engine.weights.building import trainable_network
from kinoloom.families.attention import SequenceGroup
from kinoloom.families.batch import Batch, LatentStream
from kinoloom.families.network import Network

Latents = TypeVar("Latents", Batch, LatentStream)


@dataclass(frozen=True)
class Trace:
    moments: list[Moment]
    """The memory in use after each new allocation."""
    flops: int
    forward_bytes: int
    """The peak of the forward pass, less the blocks' inputs.

    Under full checkpointing, it is the peak of generating a video.
    """
    block_inputs: list[int]
    """The bytes of each block's input, which offloading keeps on the host."""
    attention: tuple[int, int, int, int]
    """The queries, keys, heads and width of the costliest attention call."""


def trace(
    workload: Workload,
    dtype: torch.dtype,
    level: Level,
    samples: int = 1,
    sequence: int = 1,
    *,
    sharded: bool = False,
    network: Network | None = None,
) -> Trace:
    """Trace one micro-batch. A `network` with nothing quantized saves building one, and is left as it was."""
    network = network or trainable_network(workload.family, workload.tasks, workload.lora, dtype, stored={})
    batch = collate([workload.sample(network)] * samples)
    mode, tracker, blocks = FakeTensorMode(allow_non_fake_inputs=True), MemoryTracker(), network.blocks()
    inside = {module for block in blocks for module in block.modules()}
    lasts = {each[-1] for each in network.modules() if isinstance(each, nn.ModuleList) and each}
    with ExitStack() as undo:

        def fake(modules: Iterable[nn.Module], gathered: torch.dtype | None = None) -> None:
            for module in modules:
                for name, weight in list(module.named_parameters(recurse=False)):
                    with _disable_current_modes(), mode:  # weights are not counted as activations
                        empty = torch.empty(weight.shape, dtype=gathered or weight.dtype)
                    undo.callback(setattr, module, name, weight)
                    setattr(module, name, stand_in := nn.Parameter(empty, weight.requires_grad))
                    if stand_in.requires_grad:
                        stand_in.register_post_accumulate_grad_hook(tracker.note_gradient)

        fake(module for module in network.modules() if module not in inside)
        undo.callback(setattr, network, "sequence", network.sequence)
        network.sequence = SequenceGroup(size=sequence)
        undo.callback(network.use_routing, network.routing)
        network.use_routing(workload.routing)
        undo.callback(network.keep_less, False)
        network.keep_less(level == "offload")
        wrap_blocks(network, "full" if level == "offload" else level, torch.device("cpu"))
        repeats = _Repeats(tracker, lambda block: fake(block.modules(), dtype if sharded else None))
        for block in blocks:
            undo.callback(delattr, block, "forward")
            block.forward = partial(repeats.call, block, block.forward, block in lasts)
        # The mode is not entered: what follows from neither weights nor latents stays real, for a network to branch on.
        others = {name: _without_values(stream, mode) for name, stream in batch.others.items()}
        batch = replace(_without_values(batch, mode), others=others)
        with tracker, torch.enable_grad(), torch.random.fork_rng(devices=[]):
            loss = total_loss(workload.objective(network.train(), batch, dtype)).sum()
            flops, forward = tracker.flops, max(at.activations - at.block_inputs for at in tracker.moments)
            loss.backward()
    attention = max(tracker.attentions, key=math.prod, default=(1, 1, 1, 8))
    return Trace(tracker.moments, flops, forward, repeats.inputs, attention)


def _without_values(held: Latents, mode: FakeTensorMode) -> Latents:
    return replace(held, latents=mode.from_tensor(held.latents), noise=mode.from_tensor(held.noise))


@dataclass(frozen=True)
class _Cost:
    """The outputs, memory and FLOPs of a block's forward pass."""

    outputs: list[tuple[torch.Size, torch.dtype]]
    kept: int
    """The bytes that it keeps for the backward pass, besides its outputs."""
    flops: int


class _Repeats:
    """Skips the tracing of repeated blocks, which takes a second each.

    Of 30 like blocks, 1, 2 and 30 are traced, and 3 to 29 are charged what block 2 cost.
    """

    def __init__(self, tracker: MemoryTracker, prepare: Callable[[nn.Module], None]) -> None:
        self.tracker, self.prepare = tracker, prepare
        self.inputs: list[int] = []
        self._kind: object = None
        self._costs: list[_Cost] = []

    def call(self, block: nn.Module, forward: Callable[..., Any], last: bool, *args: Any, **kwargs: Any) -> Any:
        tracker = self.tracker
        kind = args[0].shape, [(weight.shape, weight.requires_grad) for weight in block.parameters()]
        tracker.note_block_input(args[0])
        self.inputs.append(args[0].nbytes)
        if kind != self._kind:
            self._kind, self._costs = kind, []
        if len(self._costs) >= 2 and not last:
            trained = sum(weight.numel() for weight in block.parameters() if weight.requires_grad)
            result = _StandIn.apply(tracker, self._costs[1], trained, *(x for x in args if isinstance(x, Tensor)))
            return result if len(result) > 1 else result[0]
        self.prepare(block)
        live, flops = tracker.live, tracker.flops
        result = forward(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        kept = max(tracker.live - live - sum(each.nbytes for each in outputs), 0)
        self._costs.append(_Cost([(each.shape, each.dtype) for each in outputs], kept, tracker.flops - flops))
        self._kind = None if last else kind
        return result


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tracker: MemoryTracker, cost: _Cost, trained: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tracker, ctx.trained = tracker, trained
        ctx.save_for_backward(inputs[0].new_empty(cost.kept, dtype=torch.uint8), *inputs)
        tracker.flops += cost.flops
        return tuple(inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in cost.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.tracker.gradients += ctx.trained
        return None, None, None, *(torch.empty_like(x) if x.requires_grad else None for x in ctx.saved_tensors[1:])
