"""Finding an earlier stage's clips and windows among those of a later one, where they are numbered anew."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from kinoloom.core.rng import Ints
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import TARGET
from kinoloom.data.windows.numbering import Windows


def matching_rows(then: Source, now: Source) -> Ints:
    """For each clip of `then`, its row in `now`, or -1 if it has gone.

    A clip is known by its video and its place in it, so it may be renamed, or get another caption.
    """
    import pyarrow.compute as pc

    if np.array_equal(then.index.column("content"), now.index.column("content")):
        return np.arange(len(then.index))
    (old_rows, old), (new_rows, new) = _identities(then), _identities(now)
    places = pc.index_in(old, value_set=new).fill_null(-1).to_numpy()
    rows = np.full(len(then.index), -1)
    rows[old_rows] = np.append(new_rows, -1)[places]
    return rows


class Renumbering:
    """The numbers that the windows of `then` have in `now`, given the `matching_rows` of their sources.

    A window is the same at another resolution. It is another if its length changes, or the way that its clip is cut.
    """

    def __init__(self, then: Windows, now: Windows, rows: Ints) -> None:
        self._old, self._new = old, new = then.runs, now.runs
        scale = int(max(old.lengths.max(), new.lengths.max())) + 1
        codes, wanted = new.rows * scale + new.lengths, rows[old.rows] * scale + old.lengths
        order = np.argsort(codes)
        found = order[np.minimum(np.searchsorted(codes, wanted, sorter=order), len(order) - 1)]
        self._runs = np.where((codes[found] == wanted) & (new.counts[found] == old.counts), found, -1)
        self.changes_nothing = (
            np.array_equal(self._runs, np.arange(len(codes)))
            and np.array_equal(old.bounds, new.bounds)
            and np.array_equal(then.shape_bounds, now.shape_bounds)
        )

    def __call__(self, pieces: Iterable[Ints]) -> Ints:
        """The new numbers of some windows, ascending. Those that have gone are left out; if all have, none is read."""
        if (self._runs < 0).all():
            return np.arange(0)
        numbers = np.concatenate(list(map(self._moved, pieces)))
        numbers.sort()
        return numbers

    def _moved(self, numbers: Ints) -> Ints:
        old_runs = np.searchsorted(self._old.bounds, numbers, side="right") - 1
        runs, bounds = self._runs[old_runs], self._new.bounds
        moved = bounds[runs] + numbers - self._old.bounds[old_runs]
        return moved[(runs >= 0) & (moved < bounds[runs + 1])]  # `repeats` may have been lowered


def _identities(source: Source) -> tuple[Ints, pa.Array]:
    """The rows of the used clips, and a text that tells each from the others.

    It is made only of what a resume fingerprint covers, so that a run finds the same matches at every start.
    """
    import pyarrow.compute as pc

    index = source.index
    rows, streams = index.streams(TARGET)
    first = (np.diff(rows, prepend=-1) > 0) & source.used[rows]
    rows, streams = rows[first], streams.filter(first)
    videos = pc.if_else(pc.is_null(streams["length"]), streams["digest"], index.table["id"].take(rows))
    times = index.table.select(["start", "end"]).take(rows).flatten().columns
    texts = pc.binary_join_element_wise(
        videos, *(each.cast(pa.string()) for each in times), " ", null_handling="replace"
    ).combine_chunks()
    copies = pa.array(_occurrences(texts.dictionary_encode().indices.to_numpy())).cast(pa.string())
    return rows, pc.binary_join_element_wise(texts, copies, " ")


def _occurrences(values: Ints) -> Ints:
    """How often each value has come before: [5 7 5 5] gives [0 0 1 2]."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - np.searchsorted(values[order], values[order])
    return counts
