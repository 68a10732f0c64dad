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
    """The order of training. Steps are dealt to pools in proportion to their weights, and each pool repeats in epochs.

    An epoch of a pool shows each of its windows once. The windows are grouped into steps in order of cost, and the
    steps are shuffled, so that a step's samples take about equally long. The cheapest fill the steps that two epochs
    share.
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
        """The pool of a step, and how many steps it has had before.

        The first pool takes its share of all steps, evenly spaced; the second its share of the rest; and so on.
        """
        place, steps = 0, step - 1
        while True:
            share = self._shares[place]
            before, after = (-(-count * share.numerator // share.denominator) for count in (steps, steps + 1))
            if after > before:
                return self.pools[place], before
            place, steps = place + 1, steps - before

    def _numbers(self, step: int) -> tuple[Pool, Ints]:
        """The pool of a step, and the numbers of its windows, [batch]. Windows are numbered from the cheapest.

        Each slot first gets a position in the order of cost. An epoch has a `head`, which completes the step that the
        epoch before began; then `full` steps; then a `tail`, which begins a step. The head and the tail take the
        cheapest positions. Take one pool of 10 windows, and a batch of 4:

            step   epoch   part   positions
            1, 2   0       full   [2 3 4 5] and [6 7 8 9], in shuffled order
            3      0       tail   [0 1
                   1       head        0 1]
            4, 5   1       full   [2 3 4 5] and [6 7 8 9], shuffled anew

        Each epoch then shuffles the windows within each shape. If windows 0 to 5 have one shape and 6 to 9 another,
        positions [2 3 4 5] become some four of windows 0 to 5, and positions [0 1] the other two.
        """
        pool, turn = self._turn(step)
        total, batch = len(pool.windows), self.batch
        epochs, places = np.divmod(turn * batch + np.arange(batch), total)
        keys = rng.mix(rng.key(self.seed, "order", pool.source, pool.task), epochs)

        head = np.minimum(-epochs * total % batch, total)
        full, tail = np.divmod(total - head, batch)
        steps, slots = np.divmod(places - head, batch)
        positions = np.where(places < head, places, head + slots)
        inside = (places >= head) & (steps < full)
        shuffled = rng.permute(steps[inside], full[inside], keys[inside])
        positions[inside] = (head + tail + slots)[inside] + shuffled * batch

        bounds = pool.windows.shape_bounds  # windows of one shape cost the same, so they are shuffled freely
        shapes = np.searchsorted(bounds, positions, side="right") - 1
        first = bounds[shapes]
        return pool, first + rng.permute(positions - first, bounds[shapes + 1] - first, rng.mix(keys, ~shapes))
