"""Activation checkpointing, `torch.compile` and FSDP, applied in one place to any family's blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.engine.memory.checkpointing import Checkpointer, Level, keeping_attention_in_graph, levels_of
from kinoloom.engine.parallel.world import World
from kinoloom.families.compiling import can_compile
from kinoloom.families.network import Network

_RECOMPILE_LIMIT = 64
"""Graphs for one function: first, middle and last blocks, one sample or several, training or not.

Shapes are dynamic, so a new sequence length adds none.
"""
_CACHEABLE = {f"torch.nn.attention.{name}": "1" for name in ("_backend_from_string", "_sdpa_kernel")}
"""The calls that `sdpa_kernel` leaves in a graph, for which torch would trace its backward pass again in every run."""


def parallelize(
    network: Network,
    world: World,
    dtype: torch.dtype,
    checkpointing: Level = "none",
    *,
    faster_blocks: int = 0,
    compile: bool = False,
) -> None:
    """Checkpoint, compile and shard a network that is on the meta device. Weights keep their names."""
    network.sequence = world.sequence
    network.keep_less(checkpointing == "offload")
    wrap_blocks(network, checkpointing, world.device, faster_blocks=faster_blocks, compile=compile)
    if world.mesh is not None:
        shard(network, world, dtype)


def wrap_blocks(
    network: Network, checkpointing: Level, device: torch.device, *, faster_blocks: int = 0, compile: bool = False
) -> None:
    """Wrap each block's `forward` in activation checkpointing and, if asked, `torch.compile`."""
    blocks = network.blocks()
    if faster_blocks > len(blocks):
        raise InputError(
            f"train.faster_blocks is {faster_blocks}, but the model has {len(blocks)} blocks; use at most that."
        )
    levels = levels_of(len(blocks), checkpointing, faster_blocks)
    checkpointers = {level: Checkpointer(level, device) for level in set(levels)}
    compile = compile and can_compile(device.type, "train.compile is ignored")
    one_graph = compile and not network.sparse_attention and network.sequence.size == 1
    for block, level in zip(blocks, levels, strict=True):
        if one_graph and level == "attention":
            block.forward = partial(_compiled(keeping_attention_in_graph), block.forward)
        else:
            block.forward = partial(checkpointers[level], _compiled(block.forward) if compile else block.forward)


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A block's `forward`, compiled with dynamic shapes. Blocks share code, so one compilation serves them all."""
    from torch._inductor.config import unsafe_marked_cacheable_functions
    from torch.fx.experimental import _config as shapes

    unsafe_marked_cacheable_functions.update(_CACHEABLE)
    compiled = torch.compile(forward, dynamic=True)
    # Several graphs may accept one input, and a recomputation must take the graph that the forward pass took.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]

    def call(*args: Any, **kwargs: Any) -> Any:
        args = tuple(_plain(each) if isinstance(each, Tensor) else each for each in args)
        # Sizes that are equal by chance must not be tied.
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call


def _plain(x: Tensor) -> Tensor:
    """`x` as a contiguous tensor that is no view, copied only if it must be.

    Inductor has given wrong gradients for transposed tokens. And a graph that is traced on a view takes only views,
    which an input no longer is when it comes back from being offloaded.
    """
    x = x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()
    return torch.ops.aten._unsafe_view(x, x.shape)


def shard(network: Network, world: World, dtype: torch.dtype | None = None) -> None:
    """Apply FSDP to each block of a network on the meta device, and to the rest. No `dtype` keeps each weight's own."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Blocks are all-gathered in the compute dtype, which halves the traffic. Inputs are left to autocast, since
    # casting them here would round the timesteps and the rotary angles.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in network.blocks():
        fully_shard(block, mesh=world.mesh, mp_policy=policy)
    fully_shard(network, mesh=world.mesh)
    for blocks in _blocks_by_expert(network):
        blocks[-1].register_forward_pre_hook(_keep_for_backward)


def announce_pass(network: Any, *, last: bool) -> None:
    """Tell a sharded network whether its next forward and backward pass is the step's last.

    Until then HSDP's replicas need not agree, and the weights that one pass ends with and the next begins with stay
    gathered: nothing could hide their all-gather.
    """
    network.set_requires_all_reduce(last)
    for module in (network, *(blocks[0] for blocks in _blocks_by_expert(network))):
        module.set_reshard_after_backward(last, recurse=False)


def _keep_for_backward(block: Any, inputs: object) -> None:
    """Leave the last block gathered if a backward pass follows, which needs it at once."""
    block.set_reshard_after_forward(not torch.is_grad_enabled(), recurse=False)


def _blocks_by_expert(network: Network) -> list[list[Any]]:
    """The blocks of each expert, or all of them if the network has no experts."""
    experts = [set(network.get_submodule(name).modules()) for name in network.experts]
    return [[block for block in network.blocks() if block in modules] for modules in experts] or [network.blocks()]
