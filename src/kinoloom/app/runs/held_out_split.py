"""Keeping held-out clips held out through a run's stages."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
import pyarrow as pa

from kinoloom.core.errors import InputError
from kinoloom.core.files import digest
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.table import Index
from kinoloom.data.plan.matching import matching_rows
from kinoloom.io.console import count, warn


def split_as_before(corpus: Corpus, before: Corpus) -> Corpus:
    """The corpus, with each clip of `before` on the same side of the split, even if its file has been replaced."""
    by_location = {source.settings.source: source for source in before.sources}
    by_place = dict(zip(corpus.sources, before.sources, strict=False))

    def kept(source: Source) -> Source:
        earlier = by_location.get(source.settings.source) or by_place.get(source)
        return _with_lots_of(earlier, source) if earlier and source.settings.held_out else source

    return Corpus([list(map(kept, parts)) for parts in corpus.parts])


def check_split(earlier: Sequence[Corpus], corpus: Corpus, step: int) -> None:
    """Refuse a stage that would train on clips which earlier ones held out, and warn of the reverse."""
    if not any(source.settings.held_out for each in (*earlier, corpus) for source in each.sources):
        return
    held, trained = (np.concatenate([_lots(each, held_out=side) for each in earlier]) for side in (True, False))
    held = held[~np.isin(held, trained)]
    for source in corpus.sources:
        leaked = source.used & ~source.held_out & np.isin(source.index.column("lot"), held)
        if leaked.any() and not source.settings.rests:
            first = source.index.column("id")[leaked][0]
            raise InputError(
                f"From step {step:,} the run would train on {count(int(leaked.sum()), 'clip')} that it has held out, "
                f"such as {first}; keep held_out as it was, or branch a new run with train.branch_from."
            )
    before = np.concatenate([_lots(each, held_out=True) for each in earlier])
    now = _lots(corpus, held_out=True)
    if seen := int((np.isin(now, trained) & ~np.isin(now, before)).sum()):
        warn(
            f"From step {step:,} the run holds out {count(seen, 'clip')} that it has trained on, and may know by heart."
        )


def _lots(corpus: Corpus, *, held_out: bool) -> np.ndarray:
    sources = (source for source in corpus.sources if not source.settings.rests)
    return np.concatenate([each.index.column("lot")[each.used & (each.held_out == held_out)] for each in sources])


def _with_lots_of(then: Source, now: Source) -> Source:
    """A clip keeps the lot of the earlier one with its video, or else of one with its id whose video has gone.

    A new clip takes the lowest of those in its group, whose name, and so whose own lot, may have changed.
    """
    import pyarrow.compute as pc

    rows = matching_rows(then, now)
    gone = then.used & (rows < 0)
    namesakes = pc.index_in(then.index.table["id"].filter(gone), value_set=now.index.table["id"].combine_chunks())
    replaced = namesakes.fill_null(-1).to_numpy()
    old, own = then.index.column("lot"), now.index.column("lot")
    lots = np.full(len(own), np.nan)
    lots[replaced[replaced >= 0]] = old[gone][replaced >= 0]
    lots[rows[rows >= 0]] = old[rows >= 0]
    _, groups = np.unique(own, return_inverse=True)
    lowest = np.full(len(own), np.nan)
    np.fmin.at(lowest, groups, lots)
    for fallback in lowest[groups], own:
        lots = np.where(np.isnan(lots), fallback, lots)
    if np.array_equal(lots, own):
        return now
    table = now.index.table
    table = table.set_column(table.schema.get_field_index("lot"), "lot", pa.array(lots))
    path = now.index.path.with_name(f"{digest(now.index.path, sha256(lots.tobytes()).hexdigest())}.arrow")
    return Source(now.settings, Index.join(path, [table]), now.geometry)
