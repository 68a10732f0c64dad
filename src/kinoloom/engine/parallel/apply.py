"""Activation checkpointing, `torch.compile` and FSDP, applied in one place to any family's blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinoloom.engine.memory.checkpointing import Checkpointer, Level
from kinoloom.engine.parallel.world import World
from kinoloom.families.compiling import can_compile
from kinoloom.families.network import Network

_RECOMPILE_LIMIT = 64
"""Graphs for one function: first, middle and last blocks, one sample or several, training or not.

Shapes are dynamic, so a new sequence length adds none.
"""


def parallelize(
    network: Network, world: World, dtype: torch.dtype, checkpointing: Level = "none", *, compile: bool = False
) -> None:
    """Checkpoint, compile and shard a network that is on the meta device. Weights keep their names."""
    network.sequence = world.sequence
    wrap_blocks(network, checkpointing, world.device, compile=compile)
    if world.mesh is not None:
        _shard(network, world, dtype)


def wrap_blocks(network: Network, checkpointing: Level, device: torch.device, *, compile: bool = False) -> None:
    """Wrap each block's `forward` in activation checkpointing and, if asked, `torch.compile`."""
    checkpointer = Checkpointer(checkpointing, device)
    compile = compile and can_compile(device.type, "train.compile is ignored")
    for block in network.blocks():
        block.forward = partial(checkpointer, _compiled(block.forward) if compile else block.forward)


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A block's `forward`, compiled with dynamic shapes. Blocks share code, so one compilation serves them all."""
    from torch.fx.experimental import _config as shapes

    compiled = torch.compile(forward, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Inductor has given wrong gradients for transposed tokens. And sizes that are equal by chance must not be tied.
        args = tuple(each.contiguous() if isinstance(each, Tensor) else each for each in args)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call


def _shard(network: Network, world: World, dtype: torch.dtype) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Blocks are all-gathered in the compute dtype, which halves the traffic. Inputs are left to autocast, since
    # casting them here would round the timesteps and the rotary angles.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in network.blocks():
        fully_shard(block, mesh=world.mesh, mp_policy=policy)
    fully_shard(network, mesh=world.mesh)
