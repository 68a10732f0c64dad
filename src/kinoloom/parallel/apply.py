"""Activation checkpointing, compiling and sharding, applied once to any family's blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.checkpoint import checkpoint

from kinoloom.families.network import Network
from kinoloom.parallel.world import World

Checkpointing = Literal["none", "attention", "full", "offload"]


def parallelize(network: Network, world: World, dtype: torch.dtype, checkpointing: Checkpointing = "none") -> None:
    """Prepare a network that has no storage yet. Modules are changed in place, so weights keep their names."""
    network.sequence = world.sequence
    if checkpointing != "none":
        for block in network.blocks():
            block.forward = partial(_checkpointed, block.forward)
    if world.mesh is not None:
        _shard(network, world, dtype)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _shard(network: Network, world: World, dtype: torch.dtype) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Blocks are gathered in the compute type, which halves the traffic. Inputs are left to autocast, since casting
    # them here would round the timesteps and the rotary angles.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in network.blocks():
        fully_shard(block, mesh=world.mesh, mp_policy=policy)
    fully_shard(network, mesh=world.mesh)
