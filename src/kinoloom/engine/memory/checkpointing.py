"""Activation checkpointing: what a block keeps from its forward pass, and what it computes again in backward."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from kinoloom.engine.memory.link import Link, pages_of
from kinoloom.families.kernels import around_attention

Level = Literal["none", "attention", "full", "offload"]
Manager = AbstractContextManager[Any]


class Checkpointer:
    """Calls the blocks of one network."""

    def __init__(self, level: Level, device: torch.device) -> None:
        self.level, self.device = level, device
        self._link = Link(device) if level == "offload" else None

    def __call__(self, forward: Callable[..., Any], tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.level == "none" or not torch.is_grad_enabled():
            return forward(tokens, *args, **kwargs)
        contexts = _keeping_attention if self.level == "attention" else noop_context_fn
        run = partial(checkpoint, forward, tokens, *args, use_reentrant=False, context_fn=contexts, **kwargs)
        result = self._offloading(self._link, run, tokens.shape) if self._link else run()
        torch.clear_autocast_cache()  # or it holds a half-precision copy of every trainable weight
        return result

    def _offloading(self, link: Link, run: Callable[[], Any], shape: torch.Size) -> Any:
        """The block's tokens go to the host while it runs. Its other inputs are small, or shared with other blocks."""
        copies = []

        def pack(tensor: Tensor) -> Tensor | list[Tensor]:
            if tensor.shape != shape:
                return tensor.detach()
            pages = pages_of(tensor.detach())
            homes = list(map(link.host_like, pages))
            copies.append((link.copy(homes, pages), pages))
            return homes

        def unpack(kept: Tensor | list[Tensor]) -> Tensor:
            if not isinstance(kept, list):
                return kept
            if len(kept) == 1:
                return kept[0].to(self.device, non_blocking=True)
            tokens = torch.empty(shape, dtype=kept[0].dtype, device=self.device)
            for page, home in zip(pages_of(tokens), kept, strict=True):
                page.copy_(home, non_blocking=True)
            return tokens

        with saved_tensors_hooks(pack, unpack):
            result = run()
        while copies:  # before the tokens' memory can be used again
            copies.pop()[0].wait()
        return result


def _keeping_attention() -> tuple[Manager, Manager]:
    """Selective checkpointing around each attention call alone, so the rest of the block can be compiled."""
    replays: deque[Manager] = deque()

    def record() -> Manager:
        recording, replay = create_selective_checkpoint_contexts(_is_attention)
        replays.append(replay)
        return recording

    return _around(record), _around(replays.popleft)


def _is_attention(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
    return "scaled_dot_product" in operator.name() or "varlen_attn" in operator.name()


@contextmanager
def _around(manager: Callable[[], Manager]) -> Iterator[None]:
    token = around_attention.set(manager)
    try:
        yield
    finally:
        around_attention.reset(token)
