"""The fixed examples that a run is evaluated on."""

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
    """`count` examples, or one for each pool if that is more. Pools take turns, and raising `count` only appends."""
    turns = zip_longest(*(_examples(corpus, pool, count, seed, index / len(pools)) for index, pool in enumerate(pools)))
    return list(islice(filter(None, (example for turn in turns for example in turn)), max(count, len(pools))))


def identity(example: Example) -> list[Any]:
    """Everything that an example's content depends on, for hashing. It leaves out its files' names and locations."""
    spec = example.spec
    conditions = [
        [each.name, each.at, each.weight, [part.identity() for part in each.slices]] for each in spec.conditions
    ]
    shape = spec.size, spec.frames, spec.fps, spec.view_ids
    heard = [each.identity() for each in (example.sound, spec.given_sound, *spec.given_video) if each]
    return [spec.task, shape, spec.captions, conditions, [part.identity() for part in example.targets], *heard]


def _examples(corpus: Corpus, pool: Pool, count: int, seed: int, offset: float) -> Iterator[Example]:
    for index, window in enumerate(_shuffled(pool, count, seed, offset)):
        generator = partial(rng.generator, seed, "eval", pool.source, index)
        yield draw_example(corpus.sources[pool.source], window, pool.task, generator)


def _shuffled(pool: Pool, count: int, seed: int, offset: float) -> list[Window]:
    """A pool's windows, shuffled so that every clip gives one before any gives a second.

    The order starts a fraction `offset` of the way through the clips, so that tasks with the same clips start on
    different ones.
    """
    total = len(pool.windows)
    indices = np.arange(min(total, max(count, _CANDIDATES)))
    keys = np.full_like(indices, rng.key(seed, "eval", pool.source))
    by_clip: dict[int, list[Window]] = {}
    for window in dict.fromkeys(pool.windows.at(rng.permute(indices, np.full_like(indices, total), keys))):
        by_clip.setdefault(window.row, []).append(window)
    clips = deque(by_clip.values())
    clips.rotate(-int(offset * len(clips)))
    return [window for turn in zip_longest(*clips) for window in turn if window]


def held_out_lots(corpus: Corpus) -> np.ndarray:
    """The `lot` of each held-out clip. It comes from a file's content, and so tells it under any name or caption."""
    return np.concatenate([source.index.column("lot")[source.held_out] for source in corpus.sources])
