"""Leaving clips out by their scores, as `min_scores` and `max_scores` ask."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kinoloom.data.index.clip import Clip
from kinoloom.data.index.refusals import Check
from kinoloom.data.index.table import Index
from kinoloom.data.settings import DataSettings


def score_checks(index: Index, settings: DataSettings) -> Iterator[Check]:
    """For each limit, the clips that are beyond it, and those that lack its score."""
    if not (settings.min_scores or settings.max_scores):
        return
    import pyarrow.compute as pc

    rows, scores = index.items("scores")
    for key, side, beyond in (("min_scores", "low", np.less), ("max_scores", "high", np.greater)):
        for name, limit in getattr(settings, key).items():
            own, values = pc.equal(scores["name"], name).to_numpy(), np.full(len(index), np.nan)
            values[rows[own]] = scores["value"].to_numpy()[own]
            yield Check(f"no {name} score", np.isnan(values), partial(_lacks, key, name))
            yield Check(f"{side} {name}", beyond(values, limit), partial(_beyond, key, name, limit))


def _lacks(key: str, name: str, clip: Clip) -> str:
    others = ", ".join(dict(clip.scores))
    remedy = f"choose from {others}" if others else "score it with `kinoloom curate`"
    return f"{clip.id} has no {name} score, which {key} needs; {remedy}."


def _beyond(key: str, name: str, limit: float, clip: Clip) -> str:
    score = dict(clip.scores)[name]
    return f"{clip.id} scores {score:g} for {name}, and {key}.{name} is {limit:g}; change that to use it."
