"""What a corpus uses and leaves out, as a few JSON values that both pages show."""

from itertools import pairwise
from typing import Any

import numpy as np

from kinoloom.core.rng import Ints
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.corpus.statistics import Statistics, statistics
from kinoloom.io.storage import redact

_EXAMPLES = 5
_BUCKETS = 12
_SECONDS = (0, 0.5, 1, 2, 3, 5, 10, 20, 60, 300)


def describe(corpus: Corpus, *, windows: bool = True) -> dict[str, Any]:
    """A summary of each source, whose size does not grow with its clips.

    Without `windows`, all that needs a recipe is left out.
    """
    return {"sources": [_source(source, windows) for source in corpus.sources]}


def _source(source: Source, windows: bool) -> dict[str, Any]:
    found, first = statistics(source, windows=windows), next(iter(source.tasks))
    return {
        "source": redact(source.settings.source),
        "used": len(found.used),
        "held_out": len(found.held_out),
        "rejected": _faults(source, found.rejected, first),
        "not_for": {task: _faults(source, groups, task) for task, groups in found.not_serving.items() if groups},
        "notes": [line.strip() for line in summary(source, 0, windows=windows).splitlines()[1:]],
        "buckets": _buckets(found),
        "lengths": _lengths(found),
    }


def _faults(source: Source, groups: dict[str, Ints], task: str) -> list[dict[str, Any]]:
    def examples(rows: Ints) -> list[str]:
        refusals = (source.refusal(row, source.index[row], task) for row in rows[:_EXAMPLES].tolist())
        return [redact(refusal.reason) for refusal in refusals if refusal]

    return [{"fault": fault, "count": len(rows), "examples": examples(rows)} for fault, rows in groups.items()]


def _buckets(found: Statistics) -> dict[str, int]:
    """Windows by shape."""
    buckets = found.footage.buckets if found.footage else []
    bars = {f"{each.size[0]}×{each.size[1]}×{each.frames}": each.windows for each in buckets[:_BUCKETS]}
    rest = buckets[_BUCKETS:]
    return bars | ({f"{len(rest):,} more": sum(each.windows for each in rest)} if rest else {})


def _lengths(found: Statistics) -> dict[str, int]:
    """Clips by length, from the shortest to the longest."""
    labels = [*(f"{low:g}–{high:g} s" for low, high in pairwise(_SECONDS)), f"{_SECONDS[-1]} s or more"]
    counts = np.bincount(np.digitize(found.seconds[found.seconds > 0], _SECONDS) - 1)
    bars = {labels[place]: int(counts[place]) for place in range(len(counts)) if counts[: place + 1].any()}
    return ({"images": len(found.images)} if len(found.images) else {}) | bars
