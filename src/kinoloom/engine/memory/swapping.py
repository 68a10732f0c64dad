"""Block swapping: some blocks' frozen weights stay off the GPU, and are streamed in just before their turn.

A weight that is used as it is stored stays in its mapped file, and costs no host memory.
One that was converted on loading is held by the host, or where there are too many, by a scratch file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine
from kinoloom.engine.memory.link import Arrival, Link, Staging
from kinoloom.engine.memory.scratch import Scratch
from kinoloom.io.tensors.mapped import is_mapped

VISITING = 2
"""Swapped blocks on the GPU at once: one that runs, and one on its way."""


def frozen_layers(block: nn.Module) -> list[nn.Linear]:
    return [each for each in block.modules() if isinstance(each, nn.Linear) and not each.weight.requires_grad]


def swapped(blocks: Sequence[nn.Module], count: int) -> list[nn.Module]:
    """Spread evenly, so that each copy has the longest time to hide in."""
    if count > len(blocks):
        raise InputError(f"train.swap_blocks is {count}, but the model has {len(blocks)} blocks; use at most that.")
    return [blocks[place * len(blocks) // count] for place in range(count)]


@dataclass(frozen=True)
class Footprint:
    saved_bytes: int
    """On the GPU."""
    host_bytes: int


def footprint(network: Any, swap_blocks: int, machine: Machine, converted: bool) -> Footprint:
    """What swapping saves and costs. `converted` says whether the weights are changed as they load."""
    sizes = sorted(map(_frozen_bytes, swapped(network.blocks(), swap_blocks)))
    if not any(sizes):
        return Footprint(0, 0)
    count, page = Staging.layout(VISITING * sizes[-1])
    held = sum(sizes) if converted and machine.holds_converted(sum(sizes)) else 0
    return Footprint(sum(sizes[:-VISITING]), count * page + held)


def _frozen_bytes(block: nn.Module) -> int:
    return sum(layer.weight.nbytes for layer in frozen_layers(block))


class Swapper:
    """Takes the frozen weights out of blocks that have no storage yet. Give it each one's values, then `start` it."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, scratch: Path | None = None) -> None:
        self.device, self._folder = device, scratch
        self._sizes = list(map(_frozen_bytes, blocks))
        self._layers = {block: frozen_layers(block) for block in blocks}
        self._empty = {layer: layer.weight for layers in self._layers.values() for layer in layers}
        self._homes: dict[nn.Linear, Tensor] = {}
        for layer in self._empty:
            layer.register_parameter("weight", None)

    def __contains__(self, layer: object) -> bool:
        return layer in self._empty

    def keep(self, layer: nn.Linear, values: Tensor) -> None:
        if type(values) is not Tensor or not is_mapped(values):
            values = values.to("cpu", self._empty[layer].dtype, copy=True)
            values = self._scratch.keep(values) if self._scratch else values
        self._homes[layer] = values

    @cached_property
    def _scratch(self) -> Scratch | None:
        size = sum(self._sizes)
        return None if Machine.of(self.device).holds_converted(size) else Scratch(self._folder, size)

    def start(self) -> None:
        """From now on, bring each block's weights when they are needed, in forward and in backward."""
        if not self._empty:
            return
        for layer, empty in self._empty.items():
            layer.weight = nn.Parameter(torch.empty_like(empty, device=self.device), requires_grad=False)
            layer.weight.untyped_storage().resize_(0)
        staging = Staging(Link(self.device), VISITING * max(self._sizes))
        visitors = [
            _Visitor([layer.weight.data for layer in layers], [self._homes[layer] for layer in layers], staging)
            for layers in self._layers.values()
        ]
        for place, block in enumerate(self._layers):
            block.register_forward_pre_hook(partial(_before, visitors, place))
            block.register_forward_hook(partial(_after, visitors, place))


@dataclass(eq=False)
class _Visitor:
    """One block's weights. As in FSDP only their storage comes and goes, so what autograd has saved stays valid."""

    weights: list[Tensor]
    """Aliases of the parameters. Writing to these is no change in autograd's eyes."""
    homes: list[Tensor]
    staging: Staging
    arrival: Arrival | None = None

    def come(self) -> None:
        if self.weights and not self.arrival:
            for weight in self.weights:
                weight.untyped_storage().resize_(weight.nbytes)
            self.arrival = self.staging.send(self.weights, self.homes)

    def wait(self) -> None:
        if self.arrival:
            self.arrival.wait()

    def leave(self) -> None:
        if self.arrival:
            self.wait()  # it may have been sent for and not used
            self.arrival = None
            for weight in self.weights:
                weight.untyped_storage().resize_(0)


def _reach(visitors: Sequence[_Visitor], place: int, direction: int) -> None:
    wanted = [visitors[each] for each in (place, place + direction) if 0 <= each < len(visitors)]
    for visitor in visitors:
        if visitor not in wanted:
            visitor.leave()
    for visitor in wanted:
        visitor.come()
    visitors[place].wait()


def _before(visitors: Sequence[_Visitor], place: int, *_: Any) -> None:
    _reach(visitors, place, 1)


def _after(visitors: Sequence[_Visitor], place: int, block: nn.Module, inputs: Any, outputs: Any) -> None:
    # Autograd takes later operations first, so when a block's gradient arrives, those after it are done.
    for output in outputs if isinstance(outputs, tuple) else (outputs,):
        if output.requires_grad:
            output.register_hook(lambda _: _reach(visitors, place, -1))
