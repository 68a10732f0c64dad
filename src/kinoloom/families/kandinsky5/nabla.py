"""NABLA: attention between only those blocks of tokens that are near each other, or likely to matter.

Tokens come in blocks of 8×8 of one frame. Each head estimates its attention from the blocks' means, and keeps the
fewest blocks that hold a set share of it.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from kinoloom.families.compiling import can_compile

SIDE = 8
BLOCK = SIDE * SIDE

_MASK_ELEMENTS = 1 << 27
"""The most pairs of tokens in one strip's mask. A whole mask would take 4 GB for each head of a 5-second video."""


def neighbours(grid: tuple[int, ...], window: tuple[int, ...], device: torch.device) -> Tensor:
    """A mask [blocks, blocks] of whether two blocks of a grid share a window, along each of time, height and width."""
    places = torch.cartesian_prod(*(torch.arange(length, device=device) for length in grid)).unbind(1)
    near = [(place[:, None] - place).abs() <= span // 2 for place, span in zip(places, window, strict=True)]
    return near[0] & near[1] & near[2]


@dataclass(frozen=True)
class Nabla:
    """NABLA as a `Kernel`.

    Each head chooses its own blocks, so the result is the same however heads are shared among ranks.
    """

    near: Tensor
    keep: float

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2).to(value.dtype).contiguous() for x in (query, key, value))
        chosen = self.choose(query, key)
        if not query.is_cuda:  # flex attention has no backward on a CPU
            result = masked(query, key, value, chosen)
        elif can_compile("cuda", "NABLA masks dense attention, which gives the same result more slowly"):
            result = _flex()(query, key, value, block_mask=block_mask(chosen))
        else:
            result = masked_in_strips(query, key, value, chosen, _MASK_ELEMENTS)
        return result.transpose(1, 2)

    @torch.no_grad()
    def choose(self, query: Tensor, key: Tensor) -> Tensor:
        """The blocks to attend to, [B, heads, blocks, blocks], from queries and keys [B, heads, tokens, width]."""
        with torch.autocast(query.device.type, enabled=False):
            query, key = (x.unflatten(2, (-1, BLOCK)).mean(3, dtype=torch.float32) for x in (query, key))
            shares, order = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1).sort(-1)
        kept = shares.cumsum(-1) >= 1 - self.keep
        return torch.zeros_like(kept).scatter(-1, order, kept) | self.near


def masked(query: Tensor, key: Tensor, value: Tensor, chosen: Tensor) -> Tensor:
    """Dense attention, with all but the chosen blocks masked out."""
    mask = chosen.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
    return F.scaled_dot_product_attention(query, key, value, mask)


def masked_in_strips(query: Tensor, key: Tensor, value: Tensor, chosen: Tensor, mask_elements: int) -> Tensor:
    """`masked`, for a strip of queries at a time. Each strip's mask is made again for the backward pass."""
    blocks = max(mask_elements // (chosen[:, :, 0].numel() * BLOCK * BLOCK), 1)
    strips = zip(query.split(blocks * BLOCK, 2), chosen.split(blocks, 2), strict=True)
    return torch.cat([checkpoint(masked, part, key, value, rows, use_reentrant=False) for part, rows in strips], 2)


def block_mask(chosen: Tensor) -> BlockMask:
    """The mask for flex attention. Every chosen block is whole, so the kernel tests no single token."""
    counts, order = chosen.sum(-1, dtype=torch.int32), chosen.byte().argsort(dim=-1, descending=True).int()
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), order, counts, order, BLOCK_SIZE=BLOCK)


@cache
def _flex() -> Any:
    """Flex attention, compiled: run eagerly it would attend to every block.

    Tuning finds tiles that fit blocks as small as these.
    """
    return torch.compile(flex_attention, dynamic=True, fullgraph=True, mode="max-autotune-no-cudagraphs")
