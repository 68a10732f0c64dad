"""The attention call of every family: no dense mask, and Ulysses sequence parallelism.

In a sequence group each rank holds a share of the tokens. For attention the ranks exchange that (an all-to-all) for a
share of the heads, over all tokens, and then exchange back. Tensors are [B, tokens, heads, width].

These calls are never compiled, so a compiled block does not depend on the lengths, the kernel or the ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kinoloom.families.kernels import run_attention

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int] | None = None) -> Tensor:
    """Attention on this rank alone. Sample b has `valid[b]` keys, and padding after them."""
    return run_attention(query, key, value, valid)


class _Trade(torch.autograd.Function):
    """An all-to-all with a gradient: sends `sends[r]` leading rows to rank r, and receives `receives[r]` from it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sends: list[int], receives: list[int], group: dist.ProcessGroup | None) -> Tensor:
        ctx.back = receives, sends, group
        received = x.new_empty(sum(receives), *x.shape[1:])
        if group is not None:  # a forecast has a size but no peers, and needs only the shape
            dist.all_to_all_single(received, x.contiguous(), receives, sends, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Trade.apply(grad, *ctx.back), None, None, None


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share each sample under Ulysses sequence parallelism. By default this rank is alone."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    def shares(self, tokens: int) -> list[int]:
        return [tokens // self.size + (rank < tokens % self.size) for rank in range(self.size)]

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's share of the tokens."""
        return x if self.size == 1 else x.split(self.shares(x.shape[dim]), dim)[self.rank]

    def join(self, x: Tensor, tokens: int) -> Tensor:
        """All `tokens` along axis 1, from each rank's share. Backward sums the ranks' gradients."""
        if self.size == 1:
            return x
        copies = torch.cat([x.transpose(0, 1)] * self.size)
        return _Trade.apply(copies, [x.shape[1]] * self.size, self.shares(tokens), self.group).transpose(0, 1)


@dataclass(frozen=True)
class SelfAttention:
    """Attention over one forward pass's tokens, which may be several streams joined, such as video and then text.

    Call it on this rank's share of each stream, joined in the same order.
    """

    sequence: SequenceGroup
    streams: tuple[int, ...]
    """The whole length of each stream."""
    valid: tuple[int, ...] | None = None
    """Each sample's number of tokens, over all streams. Only the last stream may end in padding."""
    kernel: Kernel | None = None
    """A kernel to use in place of dense attention. It sees all tokens, in order."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.sequence.size == 1:
            return self._attend(query, key, value)
        whole = self._to_heads(torch.stack([query.to(value.dtype), key.to(value.dtype), value], dim=-1))
        return self._to_tokens(self._attend(*(x.contiguous() for x in whole.unbind(-1))))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.kernel(query, key, value) if self.kernel else attend(query, key, value, self.valid)

    @cached_property
    def _pieces(self) -> list[list[int]]:
        """The number of tokens of each stream (rows) on each rank (columns)."""
        return [self.sequence.shares(tokens) for tokens in self.streams]

    def _to_heads(self, x: Tensor) -> Tensor:
        ranks, by_rank = self.sequence.size, list(zip(*self._pieces, strict=True))
        outgoing = x.unflatten(2, (ranks, -1)).movedim((2, 1), (0, 1)).flatten(0, 1)
        received = _Trade.apply(outgoing, [x.shape[1]] * ranks, list(map(sum, by_rank)), self.sequence.group)
        return _regroup(received, by_rank).transpose(0, 1)

    def _to_tokens(self, x: Tensor) -> Tensor:
        ranks, held = self.sequence.size, list(map(sum, zip(*self._pieces, strict=True)))
        own = held[self.sequence.rank]
        received = _Trade.apply(_regroup(x.transpose(0, 1), self._pieces), held, [own] * ranks, self.sequence.group)
        return received.unflatten(0, (ranks, own)).movedim((0, 1), (2, 1)).flatten(2, 3)


def _regroup(x: Tensor, lengths: Sequence[Sequence[int]]) -> Tensor:
    """Reorder `x`, which holds the cells of the table `lengths` row by row, to hold them column by column.

    With `lengths` [[2, 1], [1, 1]], the items a a b c d become a a c b d.
    """
    columns = len(lengths[0])
    if 1 in (columns, len(lengths)):
        return x
    cells = x.split([length for row in lengths for length in row])
    return torch.cat([cell for column in range(columns) for cell in cells[column::columns]])
