"""Which windows a step trains on, computed from the step's number alone."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from kinoloom.core import rng
from kinoloom.core.rng import Ints
from kinoloom.core.tasks import TASKS
from kinoloom.data.corpus.corpus import Pool
from kinoloom.data.windows.numbering import Window

_TRIES_IN_SHAPE = 8


class Plan:
    """Steps are dealt to pools in proportion to their weights, and each pool is an endless row of passes.

    A pass shows every window once. It is cut into steps in order of cost, and the steps are shuffled, so that the
    samples of a step take about equally long. The cheapest windows fill the steps that two passes share.
    """

    def __init__(self, pools: Sequence[Pool], batch: int, seed: int) -> None:
        self.batch, self.seed = batch, seed
        self.pools = pools = sorted(pools, key=lambda pool: (pool.source, TASKS[pool.task].order))
        weights = [Fraction(f"{pool.weight:.12g}") for pool in pools]
        self._shares = [weight / sum(weights[place:]) for place, weight in enumerate(weights)]

    def at(self, step: int) -> tuple[Pool, list[Window]]:
        """The pool of a step, counted from 1, and the window in each slot of its batch."""
        pool, numbers = self._numbers(step)
        return pool, pool.windows.at(numbers)

    def substitute(self, step: int, slot: int, attempt: int) -> Window:
        """A window to take the place of one that cannot be used, at first of the same shape. No other draw moves."""
        pool, numbers = self._numbers(step)
        bounds = pool.windows.shape_bounds
        shape = np.searchsorted(bounds, numbers[slot], side="right") - 1
        low, high = bounds[[shape, shape + 1] if attempt <= _TRIES_IN_SHAPE else [0, -1]]
        return pool.windows.at(rng.generator(self.seed, step, slot, "substitute", attempt).integers(low, high, 1))[0]

    def _turn(self, step: int) -> tuple[Pool, int]:
        """The pool whose turn it is, and how many turns it has had. Each takes its share of what is left to it."""
        place, steps = 0, step - 1
        while True:
            share = self._shares[place]
            before, after = (-(-count * share.numerator // share.denominator) for count in (steps, steps + 1))
            if after > before:
                return self.pools[place], before
            place, steps = place + 1, steps - before

    def _numbers(self, step: int) -> tuple[Pool, Ints]:
        pool, turn = self._turn(step)
        total, batch = len(pool.windows), self.batch
        passes, places = np.divmod(turn * batch + np.arange(batch), total)
        keys = rng.mix(rng.key(self.seed, "order", pool.source, pool.task), passes)

        head = np.minimum(-passes * total % batch, total)  # completes the step that the pass before began
        whole, tail = np.divmod(total - head, batch)
        steps, slots = np.divmod(places - head, batch)
        ranks = np.where(places < head, places, head + slots)
        inside = (places >= head) & (steps < whole)
        shuffled = rng.permute(steps[inside], whole[inside], keys[inside])
        ranks[inside] = (head + tail + slots)[inside] + shuffled * batch

        bounds = pool.windows.shape_bounds  # windows of one shape cost the same, so they are shuffled freely
        shapes = np.searchsorted(bounds, ranks, side="right") - 1
        first = bounds[shapes]
        return pool, first + rng.permute(ranks - first, bounds[shapes + 1] - first, rng.mix(keys, ~shapes))
