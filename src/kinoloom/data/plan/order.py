"""Which windows a step trains on, computed from the step's number alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice

import numpy as np

from kinoloom.core import rng
from kinoloom.core.rng import Ints
from kinoloom.core.tasks import TASKS
from kinoloom.data.corpus.corpus import Pool
from kinoloom.data.windows.numbering import Window

_TRIES_IN_SHAPE = 8
_SAMPLES_AT_ONCE = 1 << 14

PoolKey = tuple[int, str]
"""A pool's source and task."""


@dataclass(frozen=True, eq=False)
class Progress:
    """Where a pool's order stands when a stage takes it over. By default it stands at the start of a run."""

    epoch: int = 0
    """The epoch in which the order began, counted from 0."""
    shown: Ints = field(default_factory=lambda: np.arange(0))
    """The ascending numbers of the windows that this epoch had shown by then, and which the order leaves out of it."""
    turns: int = 0
    """The steps that the order has had since."""

    def unshown(self, ranks: Ints) -> Ints:
        """The numbers of the windows that are left, by their rank: with 1 and 2 shown, ranks [0 1 2] are [0 3 4]."""
        return ranks + np.searchsorted(self._unshown_before, ranks, side="right")

    @cached_property
    def _unshown_before(self) -> Ints:
        return self.shown - np.arange(len(self.shown))


class Plan:
    """The order of training. Steps are dealt to pools in proportion to their weights, and each pool repeats in epochs.

    An epoch of a pool shows each of its windows once. The windows are grouped into steps in order of cost, and the
    steps are shuffled, so that a step's samples take about equally long. The cheapest fill the steps that two epochs
    share.

    The plan of a later stage serves from `first_step` on, and takes up each pool where its `progress` says.
    """

    def __init__(
        self,
        pools: Sequence[Pool],
        batch: int,
        seed: int,
        first_step: int = 1,
        progress: Mapping[PoolKey, Progress] | None = None,
    ) -> None:
        self.batch, self.seed = batch, seed
        self.pools = pools = sorted(pools, key=lambda pool: (pool.source, TASKS[pool.task].order))
        weights = [Fraction(f"{pool.weight:.12g}") for pool in pools]
        self._shares = [weight / sum(weights[place:]) for place, weight in enumerate(weights)]
        self._places = {(pool.source, pool.task): place for place, pool in enumerate(pools)}
        self._progress = [(progress or {}).get((pool.source, pool.task)) or Progress() for pool in pools]
        before = zip(self._progress, self._dealt(first_step - 1), strict=True)
        self._turns_at_zero = [each.turns - dealt for each, dealt in before]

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

    def progress(self, pool: Pool, step: int) -> Progress:
        """How far a pool has come before a step, as another plan with the same windows and batch takes it over."""
        place = self._places[pool.source, pool.task]
        return replace(self._progress[place], turns=self._turns(place, step))

    def epoch_at(self, pool: Pool, step: int) -> tuple[int, int]:
        """A pool's epoch at a step, counted from 0, and how many of its windows that epoch has shown before."""
        progress = self.progress(pool, step)
        later, shown = divmod(len(progress.shown) + progress.turns * self.batch, len(pool.windows))
        return progress.epoch + later, shown

    def shown(self, pool: Pool, step: int) -> Iterator[Ints]:
        """The numbers of the windows that a pool's epoch has shown before a step, some at a time and in no order."""
        progress, (epoch, count) = self.progress(pool, step), self.epoch_at(pool, step)
        inherited = progress.shown if epoch == progress.epoch else progress.shown[:0]
        end = progress.turns * self.batch
        yield from np.array_split(inherited, len(inherited) // _SAMPLES_AT_ONCE + 1)
        for start in range(end - count + len(inherited), end, _SAMPLES_AT_ONCE):
            yield self._order(pool, np.arange(start, min(start + _SAMPLES_AT_ONCE, end)))

    def _dealt(self, steps: int) -> Iterator[int]:
        """How many of so many steps each pool gets.

        The first pool takes its share of all steps, evenly spaced; the second its share of the rest; and so on.
        """
        for share in self._shares:
            yield (taken := -(-steps * share.numerator // share.denominator))
            steps -= taken

    def _turns(self, place: int, step: int) -> int:
        """How many steps a pool has had in its present order before a step."""
        return self._turns_at_zero[place] + next(islice(self._dealt(step - 1), place, None))

    def _numbers(self, step: int) -> tuple[Pool, Ints]:
        """The pool of a step, and the numbers of its windows, [batch]. Windows are numbered from the cheapest."""
        dealt = enumerate(zip(self._dealt(step - 1), self._dealt(step), strict=True))
        place = next(place for place, (before, after) in dealt if after > before)
        pool = self.pools[place]
        return pool, self._order(pool, self._turns(place, step) * self.batch + np.arange(self.batch))

    def _order(self, pool: Pool, samples: Ints) -> Ints:
        """The numbers of the windows that a pool shows as some of its `samples`, [n], which are counted from 0.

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

        An epoch that an earlier stage began is ordered in the same way, as if its unshown windows were all there are.
        """
        progress = self._progress[self._places[pool.source, pool.task]]
        total, batch, skipped = len(pool.windows), self.batch, len(progress.shown)
        epochs, places = np.divmod(samples + skipped, total)
        keys = rng.mix(rng.key(self.seed, "order", pool.source, pool.task), progress.epoch + epochs)
        opening = epochs == 0
        places = places - skipped * opening

        head = np.where(opening, 0, np.minimum((skipped - epochs * total) % batch, total))
        full, tail = np.divmod(total - skipped * opening - head, batch)
        steps, slots = np.divmod(places - head, batch)
        positions = np.where(places < head, places, head + slots)
        inside = (places >= head) & (steps < full)
        shuffled = rng.permute(steps[inside], full[inside], keys[inside])
        positions[inside] = (head + tail + slots)[inside] + shuffled * batch

        bounds = pool.windows.shape_bounds
        if not (skipped and opening.any()):
            return _shuffled_in_shape(positions, bounds, keys)
        left = bounds - np.searchsorted(progress.shown, bounds)
        positions[opening] = progress.unshown(_shuffled_in_shape(positions[opening], left, keys[opening]))
        positions[~opening] = _shuffled_in_shape(positions[~opening], bounds, keys[~opening])
        return positions


def _shuffled_in_shape(positions: Ints, bounds: Ints, keys: Ints) -> Ints:
    """Positions moved within their shapes' `bounds`. Windows of one shape cost the same, so they mix freely."""
    shapes = np.searchsorted(bounds, positions, side="right") - 1
    first = bounds[shapes]
    return first + rng.permute(positions - first, bounds[shapes + 1] - first, rng.mix(keys, ~shapes))
