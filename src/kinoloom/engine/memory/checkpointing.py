"""Activation checkpointing: what a block keeps from its forward pass, and what it computes again in backward."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from kinoloom.engine.memory.offloading import Offloader
from kinoloom.families.kernels import around_attention

Level = Literal["none", "attention", "full", "offload"]
LEVELS: tuple[Level, ...] = get_args(Level)
"""From the fastest to the smallest."""
Manager = AbstractContextManager[Any]


def faster(level: Level) -> Level:
    return LEVELS[max(LEVELS.index(level) - 1, 0)]


def levels_of(blocks: int, level: Level, faster_blocks: int) -> list[Level]:
    """Each block's level, where `faster_blocks` of them take the next faster one.

    They are spread evenly from the last, so each expert and each kind of block has its share: 2 of 6 are the third and
    the sixth.
    """
    chosen = {blocks - 1 - place * blocks // faster_blocks for place in range(faster_blocks)}
    return [faster(level) if block in chosen else level for block in range(blocks)]


def keeping_attention_in_graph(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The level `attention`, as a function to compile: the compiler then recomputes all but attention."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=_selective, **kwargs)


class Checkpointer:
    """Calls a network's blocks under one level of activation checkpointing."""

    def __init__(self, level: Level, device: torch.device) -> None:
        self.level = level
        self._offloader = Offloader(device) if level == "offload" else None

    def __call__(self, forward: Callable[..., Any], tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.level == "none" or not torch.is_grad_enabled():
            return forward(tokens, *args, **kwargs)
        contexts = _keeping_attention if self.level == "attention" else noop_context_fn
        with self._offloader.saving(tokens) if self._offloader else nullcontext():
            result = checkpoint(forward, tokens, *args, use_reentrant=False, context_fn=contexts, **kwargs)
        torch.clear_autocast_cache()  # or it holds a half-precision copy of every trainable weight
        return result


def _keeping_attention() -> tuple[Manager, Manager]:
    """Selective checkpointing around each attention call alone, which spares other operators its cost in Python."""
    replays: deque[Manager] = deque()

    def record() -> Manager:
        recording, replay = _selective()
        replays.append(replay)
        return recording

    return _around(record), _around(replays.popleft)


def _selective() -> tuple[Manager, Manager]:
    return create_selective_checkpoint_contexts(_is_attention)


_selective.cache_hash = "attention"  # type: ignore[attr-defined]  # without it torch keeps no graph that uses it


def _is_attention(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
    return "scaled_dot_product" in operator.name() or "varlen_attn" in operator.name()


@contextmanager
def _around(manager: Callable[[], Manager]) -> Iterator[None]:
    token = around_attention.set(manager)
    try:
        yield
    finally:
        around_attention.reset(token)
