"""The way that a forward pass's video tokens take through the blocks, with token routing or without."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from kinoloom.families.attention import SequenceGroup

Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Selection:
    """The tokens that some blocks see. Tokens lie along the axes of a `grid`, whose last the ranks share."""

    sequence: SequenceGroup
    grid: tuple[int, ...]
    kept: Tensor | None = None
    """Places in the flattened grid, as many from each of its rows. None selects every token."""

    @property
    def tokens(self) -> int:
        """How many are selected in each row, over all ranks."""
        return self.grid[-1] if self.kept is None else len(self.kept) // math.prod(self.grid[:-1])

    def select(self, x: Tensor, dim: int = 1) -> Tensor:
        """The selected tokens of `x`, which has the whole grid from axis `dim` on."""
        if self.kept is None:
            return x
        flat = x.flatten(dim, dim + len(self.grid) - 1)
        return flat.index_select(dim, self.kept).unflatten(dim, (*self.grid[:-1], self.tokens))

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's share of `select`."""
        return self.sequence.take(self.select(x, dim), dim + len(self.grid) - 1)

    def join(self, own: Tensor) -> Tensor:
        """All the selected tokens, from each rank's share [B, ..., tokens, width]."""
        return self.sequence.join(own.flatten(0, -3), self.tokens).unflatten(0, own.shape[:-2])


class Route(Generic[Inputs]):
    """Gives each block its tokens, and the other inputs that `inputs_for` makes for them, such as rotary angles.

    The blocks in `skipped` see only the tokens of `some`. The rest wait as they are, and rejoin for the next block.
    """

    def __init__(
        self, inputs_for: Callable[[Selection], Inputs], every: Selection, some: Selection, skipped: range
    ) -> None:
        self.every, self.some, self.skipped = every, some, skipped
        self._for_every = inputs_for(every)
        self._for_some = inputs_for(some) if skipped else self._for_every
        self._waiting: list[Tensor] = []

    def enter(self, block: int, own: Tensor) -> tuple[Tensor, Inputs]:
        """What block number `block` takes, given this rank's tokens as the block before left them."""
        if block in self.skipped[:1]:
            self._waiting.append(self.every.join(own))
            own = self.some.take(self._waiting[0]).contiguous()
        elif block - 1 in self.skipped[-1:]:
            assert self.some.kept is not None
            whole, passed = self._waiting.pop(), self.some.join(own).flatten(1, -2)
            rejoined = whole.flatten(1, -2).to(passed.dtype).index_copy(1, self.some.kept, passed)
            own = self.every.take(rejoined.view(whole.shape)).contiguous()
        return own, self._for_some if block in self.skipped else self._for_every

    def narrow(self, block: int, own: Tensor) -> Tensor:
        """This rank's share of a value for every token, as one for the tokens that block number `block` sees."""
        return self.some.take(self.every.join(own)) if block in self.skipped else own
