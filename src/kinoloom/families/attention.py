"""The attention call of every family: no dense mask, and Ulysses sequence parallelism.

In a sequence group each rank holds a share of the tokens. For attention the ranks exchange that (an all-to-all) for a
share of the heads, over all tokens, and then exchange back. Tensors are [B, tokens, heads, width].

On one rank a compiled block holds these calls in its one graph, so they branch on no length and keep no state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kinoloom.families.kernels import run_attention

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
Arrival = Callable[[], Tensor]
"""Waits for a tensor that is on its way from other ranks. It is called once."""


def attend(query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int] | None = None) -> Tensor:
    """Attention on this rank alone. Sample b has `valid[b]` keys, and padding after them."""
    return run_attention(query, key, value, valid)


@dataclass
class _Trade:
    """An all-to-all, of which the start and the finish are apart so that work can be done between them."""

    sequence: "SequenceGroup"
    sends: list[int]
    receives: list[int]

    def start(self, x: Tensor, *, back: bool = False) -> Tensor:
        """Returns an empty receipt, which ties the finish to the start in autograd's graph."""
        sends, receives = (self.receives, self.sends) if back else (self.sends, self.receives)
        group, overlaps = self.sequence.group, self.sequence.head_groups > 1
        self._received, self._work = x.new_empty(sum(receives), *x.shape[1:]), None
        if group is not None:  # a forecast has a size but no peers, and needs only the shape
            self._work = dist.all_to_all_single(self._received, x.contiguous(), receives, sends, group, overlaps)
        return x.new_empty(0)

    def finish(self) -> Tensor:
        received, work = self._received, self._work
        del self._received, self._work
        if work is not None:
            work.wait()
        return received


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trade: _Trade, x: Tensor) -> Tensor:
        ctx.trade = trade
        return trade.start(x)

    @staticmethod
    def backward(ctx: Any, receipt: Tensor) -> tuple[None, Tensor]:
        return None, ctx.trade.finish()


class _Finish(torch.autograd.Function):
    """Its backward starts the way back, and that of `_Start` finishes it. So backward overlaps what forward did."""

    @staticmethod
    def forward(ctx: Any, trade: _Trade, receipt: Tensor) -> Tensor:
        ctx.trade = trade
        return trade.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.trade.start(grad, back=True)


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share each sample under Ulysses sequence parallelism. By default this rank is alone."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1
    head_groups: int = 1
    """How many groups of heads attention exchanges in turn, each while it works on another."""

    def trade(self, x: Tensor, sends: list[int], receives: list[int]) -> Arrival:
        """Start an all-to-all with a gradient: `sends[r]` leading rows go to rank r, and `receives[r]` come from it."""
        trade = _Trade(self, sends, receives)
        return partial(_Finish.apply, trade, _Start.apply(trade, x))

    def shares(self, tokens: int) -> list[int]:
        return [(tokens + self.size - 1 - rank) // self.size for rank in range(self.size)]

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's share of the tokens."""
        return x if self.size == 1 else x.split(self.shares(x.shape[dim]), dim)[self.rank]

    def join(self, x: Tensor, tokens: int) -> Tensor:
        """All `tokens` along axis 1, from each rank's share. Backward sums the ranks' gradients."""
        if self.size == 1:
            return x
        copies = torch.cat([x.transpose(0, 1)] * self.size)
        return self.trade(copies, [x.shape[1]] * self.size, self.shares(tokens))().transpose(0, 1)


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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.sequence.size == 1:
            return self._attend(query, key, value)
        return self._across_ranks(query, key, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _across_ranks(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """It stays out of a compiled graph, as every rank's symbolic share of every stream takes minutes to trace."""
        arriving = list(map(self._to_heads, self._head_groups(query, key, value)))
        leaving = [self._to_tokens(self._attend(*(x.contiguous() for x in each().unbind(-1)))) for each in arriving]
        return leaving[0]() if len(leaving) == 1 else torch.cat([each() for each in leaving], dim=2)

    def _head_groups(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """The three, stacked on a last axis, in groups of heads that each divide among the ranks."""
        x = torch.stack([query.to(value.dtype), key.to(value.dtype), value], dim=-1)
        ranks, own = self.sequence.size, x.shape[2] // self.sequence.size
        groups = min(self.sequence.head_groups, own)
        return [x] if groups == 1 else x.split([(own + place) // groups * ranks for place in range(groups)], dim=2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.kernel(query, key, value) if self.kernel else attend(query, key, value, self.valid)

    @property
    def _pieces(self) -> list[list[int]]:
        """The number of tokens of each stream (rows) on each rank (columns)."""
        return [self.sequence.shares(tokens) for tokens in self.streams]

    def _to_heads(self, x: Tensor) -> Arrival:
        ranks, by_rank = self.sequence.size, list(zip(*self._pieces, strict=True))
        outgoing = x.unflatten(2, (ranks, -1)).movedim((2, 1), (0, 1)).flatten(0, 1)
        received = self.sequence.trade(outgoing, [x.shape[1]] * ranks, list(map(sum, by_rank)))
        return lambda: _regroup(received(), by_rank).transpose(0, 1)

    def _to_tokens(self, x: Tensor) -> Arrival:
        ranks, held = self.sequence.size, list(map(sum, zip(*self._pieces, strict=True)))
        own = held[self.sequence.rank]
        received = self.sequence.trade(_regroup(x.transpose(0, 1), self._pieces), held, [own] * ranks)
        return lambda: received().unflatten(0, (ranks, own)).movedim((0, 1), (2, 1)).flatten(2, 3)


def _regroup(x: Tensor, lengths: Sequence[Sequence[int]]) -> Tensor:
    """Reorder `x`, which holds the cells of the table `lengths` row by row, to hold them column by column.

    With `lengths` [[2, 1], [1, 1]], the items a a b c d become a a c b d.
    """
    columns = len(lengths[0])
    if 1 in (columns, len(lengths)):
        return x
    cells = x.split([length for row in lengths for length in row])
    return torch.cat([cell for column in range(columns) for cell in cells[column::columns]])
