"""Keeping each block's input tokens in pinned host memory between its forward and its backward pass.

Both copies run beside the computation. An input leaves while its own block runs, and comes back during the backward
pass of the block after it. The last one, which backward needs first, never leaves the GPU.
"""

from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kinoloom.engine.memory.transfer import CopyStream, pages_of


class _Input:
    """One block's input tokens, with their copy on the host."""

    def __init__(self, tokens: Tensor, copier: CopyStream) -> None:
        self._copier, self._shape, self._device = copier, tokens.shape, tokens.device
        self._tokens: Tensor | None = tokens
        self._pages = pages_of(tokens)
        self._host_pages = list(map(copier.pinned_like, self._pages))
        self._copy_done = copier.copy(self._host_pages, self._pages)

    def fetch(self) -> None:
        """Start to copy the tokens back, unless they are on the GPU."""
        if self._tokens is None:
            first, *others = self._host_pages
            like = first.new_empty(self._shape, device="meta") if others else first  # a lone page keeps its strides
            self._tokens = torch.empty_like(like, device=self._device)
            self._copy_done = self._copier.copy(pages_of(self._tokens), self._host_pages)

    def release(self) -> Tensor | None:
        """Give up the tokens on the GPU. Later work waits for their copy, so it may read them or reuse their memory."""
        self._copy_done.wait()
        tokens, self._tokens, self._pages = self._tokens, None, []
        return tokens


class Offloader:
    """Offloads the inputs of one network's blocks."""

    def __init__(self, device: torch.device) -> None:
        self._copier, self._numbers = CopyStream(device), count()
        self._inputs = WeakValueDictionary[int, _Input]()
        """In the order of the forward pass. Autograd owns them, so a block that has no backward pass drops out."""

    def saving(self, tokens: Tensor) -> saved_tensors_hooks:
        """The context of one checkpointed block. Its other inputs are small, or shared by blocks, and stay put."""
        number, identity = next(self._numbers), _identity(tokens)  # autograd keeps the hooks, so they hold no tokens
        if earlier := self._before(number):
            earlier.release()

        def pack(tensor: Tensor) -> Tensor | _Input:
            if _identity(tensor) != identity:
                return tensor.detach()
            return self._inputs.get(number) or self._inputs.setdefault(number, _Input(tensor.detach(), self._copier))

        def unpack(kept: Tensor | _Input) -> Tensor:
            if isinstance(kept, Tensor):
                return kept
            kept.fetch()
            if earlier := self._before(number):
                earlier.fetch()
            tokens = kept.release()
            assert tokens is not None
            return tokens

        return saved_tensors_hooks(pack, unpack)

    def _before(self, number: int) -> _Input | None:
        return self._inputs.get(max((each for each in self._inputs if each < number), default=-1))


def _identity(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape
