"""Counting the bytes that operators allocate, and their FLOPs."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class Moment:
    activations: int
    block_inputs: int
    """The part of `activations` that offloading keeps on the host."""
    gradients: int
    """The number of elements in the weights' gradients so far."""


class MemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moments: list[Moment] = []
        self.live = self.gradients = 0
        self.flops = 0
        """The FLOPs of the operators so far, and of the backward pass that they call for."""
        self.attentions: set[tuple[int, int, int, int]] = set()
        """The queries, keys, heads and width of each attention call."""
        self._inputs: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.prim.device.default or func.is_view:
            return result
        self.flops += _flops(func.overloadpacket, args, result)
        if func.overloadpacket is _ATTENTION:
            _, heads, queries, width = args[0].shape
            self.attentions.add((queries, args[1].shape[2], heads, width))
        inputs = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in inputs:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, key, storage.nbytes())
                offloaded = sum(list(self._inputs.values())[:-1])  # the latest is in use
                self.moments.append(Moment(self.live, offloaded, self.gradients))
        return result

    def note_block_input(self, tokens: Tensor) -> None:
        self._inputs |= {key: storage.nbytes() for key, storage in _storages(tokens).items()}

    def note_gradient(self, weight: Tensor) -> None:
        """Count a weight's gradient apart from activations, since FSDP leaves a rank only its shard."""
        self.gradients += weight.numel()
        weight.grad = None

    def _free(self, key: int, size: int) -> None:
        self.live -= size
        self._inputs.pop(key, None)


def _flops(operator: Any, args: Any, result: Any) -> int:
    """An operator's FLOPs, forward and backward.

    Backward repeats a product for each factor that needs a gradient. No kernel's own recomputation is counted.
    """
    if operator is _ATTENTION:
        query, key, value = (each.requires_grad for each in args[:3])
        return 2 * args[0].numel() * args[1].shape[2] * (2 + query + key + value + (query or key))
    if operator not in flop_registry:
        return 0
    factors = args[1:3] if operator in (torch.ops.aten.addmm, torch.ops.aten.baddbmm) else args[:2]
    return flop_registry[operator](*args, out_val=result) * (1 + sum(each.requires_grad for each in factors))


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    found = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
    return {id(storage): storage for storage in found}
