"""Which samples each batch holds, as a function of its number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np

from kinoloom.core import rng
from kinoloom.data.corpus.corpus import Pool
from kinoloom.data.plan.order import Plan
from kinoloom.data.windows.numbering import Window
from kinoloom.loaders.options import Options, Replay

Load = tuple[int, int]
"""The samples that a worker decodes together: a step of the plan, and the first of its slots."""

_ONCE = Replay(copies=1, pool=1)
_FEWEST_SUBSTITUTES, _MOST_SUBSTITUTES = 16, 256


@dataclass(frozen=True)
class Candidate:
    """A window to try in a slot of a batch."""

    pool: Pool
    window: Window
    key: int
    """The seed of the sample's random choices."""


@dataclass(frozen=True)
class Entry:
    """One use of a load. Under replay it has several: it is decoded at the `first` and freed after the `last`."""

    load: Load
    key: int = 0
    first: bool = True
    last: bool = True


class Training:
    """The endless schedule of training. Under replay, a step of the plan fills the pool, which empties shuffled."""

    def __init__(self, pools: Sequence[Pool], options: Options) -> None:
        self.pools, self.options, self.replay = pools, options, options.replay or _ONCE
        self.load_size = options.batch_size // self.replay.join
        self._share = self.load_size * self.replay.pool // self.replay.copies
        self._plan = Plan(pools, self._share * options.world_size, options.seed)
        self._step = lru_cache(1)(self._plan.at)

    def __reduce__(self) -> tuple[object, ...]:
        return Training, (self.pools, self.options)

    def entries(self) -> Iterator[Entry]:
        options, replay = self.options, self.replay
        done, skipped = divmod(options.start_step * replay.join, replay.pool)
        for step in count(done + 1):
            key = rng.key(options.seed, step, options.rank, "replay")
            order = (rng.generator(key).permutation(replay.pool) // replay.copies).tolist()
            for place in range(skipped, replay.pool):
                load = step, options.rank * self._share + order[place] * self.load_size
                first, last = order[place] not in order[skipped:place], order[place] not in order[place + 1 :]
                yield Entry(load, rng.key(key, place), first, last)
            skipped = 0

    def at(self, step: int, slot: int) -> tuple[Pool, Candidate | None]:
        pool, windows = self._step(step)
        return pool, Candidate(pool, windows[slot], rng.key(self.options.seed, step, slot))


class Validation:
    """The schedule of one epoch, size after size. All ranks get as many full batches, so none waits for ever."""

    def __init__(self, pools: Sequence[Pool], options: Options) -> None:
        self.pools, self.options, self.load_size = pools, options, options.batch_size
        self._batch = options.batch_size * options.world_size
        self._firsts = np.cumsum([0, *(-(-len(pool.windows) // self._batch) for pool in pools)])

    def __len__(self) -> int:
        return max(int(self._firsts[-1]) - self.options.start_step, 0)

    def entries(self) -> Iterator[Entry]:
        for step in range(self.options.start_step, self._firsts[-1]):
            yield Entry((step, self.options.rank * self.load_size))

    def at(self, step: int, slot: int) -> tuple[Pool, Candidate | None]:
        """The pool of a step, and the sample of a slot unless the pool has run out."""
        place = int(np.searchsorted(self._firsts, step, side="right")) - 1
        pool, number = self.pools[place], (step - int(self._firsts[place])) * self._batch + slot
        if number >= len(pool.windows):
            return pool, None
        (window,) = pool.windows.at(np.array([number]))
        return pool, Candidate(pool, window, rng.key(self.options.seed, "validation", place, number))


def substitutes(pool: Pool, key: int) -> Iterator[Candidate]:
    """Samples to try for an empty slot. They come in a shuffled order, so that a small pool is tried in full."""
    total = len(pool.windows)
    for attempt in range(min(max(total, _FEWEST_SUBSTITUTES), _MOST_SUBSTITUTES)):
        number = rng.permute(np.array([attempt % total]), np.array([total]), np.array([key]))
        yield Candidate(pool, pool.windows.at(number)[0], rng.key(key, attempt))
