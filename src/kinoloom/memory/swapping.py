"""Block swapping: some blocks' frozen weights live on the host, and visit the device in time for their turn."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kinoloom.errors import InputError
from kinoloom.memory.link import Link

VISITING = 2
"""Swapped blocks on the device at once: one that runs, and one on its way."""


def frozen_layers(block: nn.Module) -> list[nn.Linear]:
    return [each for each in block.modules() if isinstance(each, nn.Linear) and not each.weight.requires_grad]


def swapped(blocks: Sequence[nn.Module], count: int) -> list[nn.Module]:
    """Spread evenly, so that each copy has the longest time to hide in."""
    if count > len(blocks):
        raise InputError(f"train.swap_blocks is {count}, but the model has {len(blocks)} blocks; use at most that.")
    return [blocks[place * len(blocks) // count] for place in range(count)]


def swap_blocks(blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Take the frozen weights of these blocks, which are still on the host, and from now on bring them when needed."""
    link = Link(device)
    visitors = [_Visitor(layers, device, link) for layers in map(frozen_layers, blocks)]

    def reach(place: int, direction: int) -> None:
        wanted = [visitors[each] for each in (place, place + direction) if 0 <= each < len(visitors)]
        for visitor in visitors:
            if visitor not in wanted:
                visitor.leave()
        for visitor in wanted:
            visitor.come()
        visitors[place].wait()

    def before(place: int, *_: Any) -> None:
        reach(place, 1)

    def after(place: int, block: nn.Module, inputs: Any, outputs: Tensor | tuple[Tensor, ...]) -> None:
        # Autograd takes later operations first, so when a block's gradient arrives, those after it are done.
        for output in outputs if isinstance(outputs, tuple) else (outputs,):
            if output.requires_grad:
                output.register_hook(lambda _: reach(place, -1))

    for place, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(before, place))
        block.register_forward_hook(partial(after, place))


class _Visitor:
    """One block's weights. As in FSDP only their storage comes and goes, so what autograd has saved stays valid."""

    def __init__(self, layers: Sequence[nn.Linear], device: torch.device, link: Link) -> None:
        self.link = link
        self.homes: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.arrival: Callable[[], object] | None = None
        for layer in layers:
            self.homes.append(link.host_like(layer.weight).copy_(layer.weight))
            layer.weight = nn.Parameter(torch.empty_like(layer.weight, device=device), requires_grad=False)
            self.weights.append(layer.weight.data)  # writing to this alias is no change in autograd's eyes
            layer.weight.untyped_storage().resize_(0)

    def come(self) -> None:
        if self.weights and not self.arrival:
            for weight in self.weights:
                weight.untyped_storage().resize_(weight.nbytes)
            self.arrival = self.link.copy(self.weights, self.homes)

    def wait(self) -> None:
        if self.arrival:
            self.arrival()

    def leave(self) -> None:
        if self.arrival:
            self.wait()  # it may have been sent for and not used
            self.arrival = None
            for weight in self.weights:
                weight.untyped_storage().resize_(0)
