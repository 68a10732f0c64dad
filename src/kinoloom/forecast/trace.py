"""A forward and backward pass on tensors that have shapes but no storage, counting bytes and arithmetic.

It runs the family's own code through the CPU's operators, whatever device the run is for.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from kinoloom.cache.cache import collate
from kinoloom.families.attention import SequenceGroup
from kinoloom.forecast.workload import Workload
from kinoloom.memory.checkpointing import Level
from kinoloom.parallel.apply import wrap_blocks
from kinoloom.training.objective import sample_losses
from kinoloom.weights.building import trainable_network

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class Moment:
    activations: int
    block_inputs: int
    """The part of `activations` that offloading keeps on the host."""
    gradients: int
    """Elements of the weights' gradients so far."""


@dataclass(frozen=True)
class Trace:
    moments: list[Moment]
    """One for each new allocation."""
    flops: int


def trace(
    workload: Workload, dtype: torch.dtype, level: Level, samples: int = 1, sequence: int = 1, *, sharded: bool = False
) -> Trace:
    network = trainable_network(workload.family, workload.tasks, workload.lora, dtype)
    network.sequence = SequenceGroup(size=sequence)
    batch = collate([workload.sample(network)] * samples)
    mode, tally = FakeTensorMode(allow_non_fake_inputs=True), _Tally()
    gathered = {module for block in network.blocks() for module in block.modules()} if sharded else set()
    for module, name, weight in list(_parameters(network)):
        with mode:
            empty = torch.empty(weight.shape, dtype=dtype if module in gathered else weight.dtype)
        setattr(module, name, fake := nn.Parameter(empty, weight.requires_grad))
        if fake.requires_grad:
            fake.register_post_accumulate_grad_hook(tally.note_gradient)
    wrap_blocks(network, level, torch.device("cpu"))
    for block in network.blocks():
        block.register_forward_hook(tally.note_block)
    # The mode is not entered: what follows from neither weights nor latents stays real, so a network can branch on it.
    batch = replace(batch, latents=mode.from_tensor(batch.latents), noise=mode.from_tensor(batch.noise))
    with tally, torch.enable_grad(), torch.random.fork_rng(devices=[]):
        sample_losses(network.train(), batch, dtype).sum().backward()
    return Trace(tally.moments, tally.flops)


def _parameters(network: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    for module in network.modules():
        yield from ((module, name, weight) for name, weight in module.named_parameters(recurse=False))


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moments: list[Moment] = []
        self.flops = self._live = self._gradients = 0
        self._inputs: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.prim.device.default or func.is_view:
            return result
        if func.overloadpacket is _ATTENTION:
            self.flops += _attention_flops(*args[:3])
        elif func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, key, storage.nbytes())
                offloaded = sum(list(self._inputs.values())[:-1])  # the latest is in use
                self.moments.append(Moment(self._live, offloaded, self._gradients))
        return result

    def note_block(self, block: nn.Module, inputs: tuple[Tensor, ...], outputs: Any) -> None:
        self._inputs |= {key: storage.nbytes() for key, storage in _storages(inputs[0]).items()}

    def note_gradient(self, weight: Tensor) -> None:
        """Counted apart, since sharding leaves a rank only its share."""
        self._gradients += weight.numel()
        weight.grad = None

    def _free(self, key: int, size: int) -> None:
        self._live -= size
        self._inputs.pop(key, None)


def _attention_flops(query: Tensor, key: Tensor, value: Tensor) -> int:
    """Two products forward, and those of backward's four that are needed. The kernel's own recomputing is left out."""
    backward = query.requires_grad, key.requires_grad, value.requires_grad, query.requires_grad or key.requires_grad
    return 2 * query.numel() * key.shape[2] * (2 + sum(backward))


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    found = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
    return {id(storage): storage for storage in found}
