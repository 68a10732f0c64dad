"""Block swapping: some blocks' frozen weights stay off the GPU, and are prefetched just before they are used.

A weight that is used as it is stored stays in its memory-mapped file, and costs no host memory. One that was cast or
quantized on loading is kept in host memory or, if there are too many, in a scratch file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine, trim_heap
from kinoloom.engine.memory.scratch import Scratch
from kinoloom.engine.memory.transfer import CopyEvent, CopyStream, PinnedRing
from kinoloom.io.tensors.mapped import is_mapped

_RESIDENT_BLOCKS = 2
"""Swapped blocks on the GPU at once: one that is running, and one being prefetched."""


def frozen_layers(block: nn.Module) -> list[nn.Linear]:
    return [each for each in block.modules() if isinstance(each, nn.Linear) and not each.weight.requires_grad]


def swapped(blocks: Sequence[nn.Module], count: int) -> list[nn.Module]:
    """The `count` blocks to swap, spread evenly so that each copy overlaps with as much computation as possible."""
    if count > len(blocks):
        raise InputError(f"train.swap_blocks is {count}, but the model has {len(blocks)} blocks; use at most that.")
    return [blocks[index * len(blocks) // count] for index in range(count)]


@dataclass(frozen=True)
class Footprint:
    """The GPU memory that swapping saves, and the host memory that it costs."""

    saved_bytes: int
    host_bytes: int


def footprint(network: Any, swap_blocks: int, machine: Machine, converted: bool) -> Footprint:
    """What swapping saves and costs. `converted` says whether the weights are cast or quantized as they load."""
    sizes = sorted(map(_frozen_bytes, swapped(network.blocks(), swap_blocks)))
    if not any(sizes):
        return Footprint(0, 0)
    count, page = PinnedRing.layout(_RESIDENT_BLOCKS * sizes[-1])
    held = sum(sizes) if converted and machine.holds_converted(sum(sizes)) else 0
    return Footprint(sum(sizes[:-_RESIDENT_BLOCKS]), count * page + held)


def _frozen_bytes(block: nn.Module) -> int:
    return sum(layer.weight.nbytes for layer in frozen_layers(block))


class Swapper:
    """Swaps the frozen linear weights of some blocks.

    Make it while the blocks are on the meta device, so that those weights are never allocated. Then `keep` each one's
    values, and `start` it.
    """

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, scratch: Path | None = None) -> None:
        self.device, self._folder = device, scratch
        self._sizes = list(map(_frozen_bytes, blocks))
        self._layers = {block: frozen_layers(block) for block in blocks}
        self._empty = {layer: layer.weight for layers in self._layers.values() for layer in layers}
        self._host_weights: dict[nn.Linear, Tensor] = {}
        for layer in self._empty:
            layer.register_parameter("weight", None)

    def __contains__(self, layer: object) -> bool:
        return layer in self._empty

    def keep(self, layer: nn.Linear, values: Tensor) -> None:
        """Hold a layer's weight off the GPU: where it is if it is memory-mapped, or else in a copy."""
        if type(values) is not Tensor or not is_mapped(values):
            values = values.to("cpu", self._empty[layer].dtype, copy=True)
            values = self._scratch.keep(values) if self._scratch else values
        self._host_weights[layer] = values

    @cached_property
    def _scratch(self) -> Scratch | None:
        size = sum(self._sizes)
        return None if Machine.of(self.device).holds_converted(size) else Scratch(self._folder, size)

    def start(self) -> None:
        """Register the hooks that bring each block's weights to the GPU, in forward and in backward."""
        if not self._empty:
            return
        for layer, empty in self._empty.items():
            layer.weight = nn.Parameter(torch.empty_like(empty, device=self.device), requires_grad=False)
            layer.weight.untyped_storage().resize_(0)
        ring = PinnedRing(CopyStream(self.device), _RESIDENT_BLOCKS * max(self._sizes))
        blocks = [
            _SwappedBlock(
                [layer.weight.data for layer in layers], [self._host_weights[layer] for layer in layers], ring
            )
            for layers in self._layers.values()
        ]
        for index, block in enumerate(self._layers):
            block.register_forward_pre_hook(partial(_before_forward, blocks, index))
            block.register_forward_hook(partial(_after_forward, blocks, index))


@dataclass(eq=False)
class _SwappedBlock:
    """One block's swapped weights. As in FSDP only their storage is freed, so what autograd has saved stays valid."""

    weights: list[Tensor]
    """Aliases of the parameters, so that writing to them does not bump autograd's version counters."""
    host_weights: list[Tensor]
    ring: PinnedRing
    copy_done: CopyEvent | None = None

    def prefetch(self) -> None:
        if self.weights and not self.copy_done:
            for weight in self.weights:
                weight.untyped_storage().resize_(weight.nbytes)
            self.copy_done = self.ring.send(self.weights, self.host_weights)

    def wait(self) -> None:
        if self.copy_done:
            self.copy_done.wait()

    def evict(self) -> None:
        if self.copy_done:
            self.wait()  # a prefetch that was never used may still be writing
            self.copy_done = None
            for weight in self.weights:
                weight.untyped_storage().resize_(0)
            if self.weights[0].is_cpu:
                trim_heap()


def _make_resident(blocks: Sequence[_SwappedBlock], index: int, following: int) -> None:
    """Have block `index` on the GPU, prefetch the one that is needed after it, and evict the rest."""
    wanted = [blocks[index], blocks[following % len(blocks)]]
    for block in blocks:
        if block not in wanted:
            block.evict()
    for block in wanted:
        block.prefetch()
    blocks[index].wait()


def _before_forward(blocks: Sequence[_SwappedBlock], index: int, *_: Any) -> None:
    """After the last block, training turns back to the one before it, and sampling begins again at the first."""
    turns = index == len(blocks) - 1 and torch.is_grad_enabled()
    _make_resident(blocks, index, index - 1 if turns else index + 1)


def _after_forward(blocks: Sequence[_SwappedBlock], index: int, block: nn.Module, inputs: Any, outputs: Any) -> None:
    # Autograd takes later operations first, so when a block's gradient arrives, those after it are done.
    following = index - 1 if index else 1  # after the first block, the next forward pass needs the second
    for output in outputs if isinstance(outputs, tuple) else (outputs,):
        if output.requires_grad:
            output.register_hook(lambda _: _make_resident(blocks, index, following))
