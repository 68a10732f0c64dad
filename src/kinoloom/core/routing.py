"""Token routing (TREAD, Krause et al. 2025): in training, some of the video's tokens skip the middle blocks."""

from dataclasses import dataclass

import numpy as np

from kinoloom.core import rng
from kinoloom.core.errors import InputError

_USUAL_ENDS = 2, 3


@dataclass(frozen=True)
class Routing:
    """Which tokens skip which blocks. One draw serves a whole step, so it depends on no rank or micro-batch."""

    share: float
    """The share of the tokens that skip."""
    ends: tuple[int, int] | None = None
    """How many of the first blocks, and of the last, see every token."""
    seed: int = 0

    def blocks(self, depth: int) -> range:
        """The blocks that are skipped, among `depth`. At least one follows them, in which the tokens meet again."""
        first, last = self.ends or (min(_USUAL_ENDS[0], depth // 3), min(_USUAL_ENDS[1], max(depth // 3, 1)))
        if first + last >= depth:
            raise InputError(
                f"train.token_routing has no block to skip, as the first {first} and the last {last} of the model's "
                f"{depth} see every token; lower train.unrouted_blocks, or leave both keys out."
            )
        return range(first, depth - last)

    def kept(self, rows: int, length: int, *, together: int = 1, spared: int = 0) -> rng.Ints:
        """The places of the tokens that do not skip, in order, in each of `rows` rows of `length`: [rows, kept].

        Runs of `together` tokens share their fate, and a row's last `spared` tokens never skip.
        """
        runs = (length - spared) // together
        order = rng.generator(self.seed, "routing").permuted(np.tile(np.arange(runs), (rows, 1)), axis=1)
        starts = together * np.sort(order[:, int(self.share * runs) :], axis=1)
        drawn = (starts[..., None] + np.arange(together)).reshape(rows, -1)
        return np.hstack([drawn, np.tile(np.arange(length - spared, length), (rows, 1))])
