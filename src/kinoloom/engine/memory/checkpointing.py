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

from kinoloom.engine.memory.transfer import CopyStream, pages_of
from kinoloom.families.kernels import around_attention

Level = Literal["none", "attention", "full", "offload"]
Manager = AbstractContextManager[Any]


class Checkpointer:
    """Calls a network's blocks under one level of activation checkpointing."""

    def __init__(self, level: Level, device: torch.device) -> None:
        self.level, self.device = level, device
        self._copier = CopyStream(device) if level == "offload" else None

    def __call__(self, forward: Callable[..., Any], tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.level == "none" or not torch.is_grad_enabled():
            return forward(tokens, *args, **kwargs)
        contexts = _keeping_attention if self.level == "attention" else noop_context_fn
        run = partial(checkpoint, forward, tokens, *args, use_reentrant=False, context_fn=contexts, **kwargs)
        result = self._offloading(self._copier, run, tokens.shape) if self._copier else run()
        torch.clear_autocast_cache()  # or it holds a half-precision copy of every trainable weight
        return result

    def _offloading(self, copier: CopyStream, run: Callable[[], Any], shape: torch.Size) -> Any:
        """Run a block, copying its saved input tokens to pinned memory meanwhile.

        They are told by their `shape`. The other inputs are small, or shared with other blocks, and stay on the GPU.
        """
        copies = []

        def pack(tensor: Tensor) -> Tensor | list[Tensor]:
            if tensor.shape != shape:
                return tensor.detach()
            pages = pages_of(tensor.detach())
            host_pages = list(map(copier.pinned_like, pages))
            copies.append((copier.copy(host_pages, pages), pages))
            return host_pages

        def unpack(kept: Tensor | list[Tensor]) -> Tensor:
            if not isinstance(kept, list):
                return kept
            if len(kept) == 1:
                return kept[0].to(self.device, non_blocking=True)
            tokens = torch.empty(shape, dtype=kept[0].dtype, device=self.device)
            for page, host_page in zip(pages_of(tokens), kept, strict=True):
                page.copy_(host_page, non_blocking=True)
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
