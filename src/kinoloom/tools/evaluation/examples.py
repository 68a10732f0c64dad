"""The fixed examples that a run is judged on."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from kinoloom.core import rng
from kinoloom.data.corpus.corpus import Corpus, Pool
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.specs import Example
from kinoloom.data.windows.numbering import Window

_CANDIDATES = 4096


def fixed_examples(corpus: Corpus, pools: Sequence[Pool], count: int, seed: int) -> list[Example]:
    """`count` windows, or one for each pool if that is more. Pools take turns, and a larger count only adds."""
    turns = zip_longest(*(_examples(corpus, pool, count, seed, place / len(pools)) for place, pool in enumerate(pools)))
    return list(islice(filter(None, (example for turn in turns for example in turn)), max(count, len(pools))))


def identity(example: Example) -> list[Any]:
    """All that an example's content depends on. The names and places of its files are no part of it."""
    spec = example.spec
    conditions = [
        [each.name, each.at, each.weight, [frame_slice.identity() for frame_slice in each.slices]]
        for each in spec.conditions
    ]
    shape = spec.size, spec.frames, spec.fps, spec.view_ids
    return [spec.task, shape, spec.captions, conditions, [frame_slice.identity() for frame_slice in example.targets]]


def _examples(corpus: Corpus, pool: Pool, count: int, seed: int, lead: float) -> Iterator[Example]:
    for place, window in enumerate(_shuffled(pool, count, seed, lead)):
        chance = partial(rng.generator, seed, "eval", pool.source, place)
        yield draw_example(corpus.sources[pool.source], window, pool.task, chance)


def _shuffled(pool: Pool, count: int, seed: int, lead: float) -> list[Window]:
    """Distinct windows. No clip gives a second until each has given one, since its windows say much the same.

    They begin a share `lead` of the way through the clips, so that tasks with the same clips start on different ones.
    """
    total = len(pool.windows)
    places = np.arange(min(total, max(count, _CANDIDATES)))
    keys = np.full_like(places, rng.key(seed, "eval", pool.source))
    by_clip: dict[int, list[Window]] = {}
    for window in dict.fromkeys(pool.windows.at(rng.permute(places, np.full_like(places, total), keys))):
        by_clip.setdefault(window.row, []).append(window)
    clips = deque(by_clip.values())
    clips.rotate(-int(lead * len(clips)))
    return [window for turn in zip_longest(*clips) for window in turn if window]
