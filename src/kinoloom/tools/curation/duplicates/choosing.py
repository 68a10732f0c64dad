"""Keeping the best copy of each shot, and grouping the videos that must be held out together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from kinoloom.core.groups import merged
from kinoloom.io.console import progress
from kinoloom.tools.curation.duplicates.comparing import shared_frames
from kinoloom.tools.curation.duplicates.hashing import candidate_pairs
from kinoloom.tools.curation.duplicates.spool import Spool
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.shots import Shot

_COVERED = 0.7
"""The share of a shot that another must hold, to take its place."""
_WHOLE = 0.95


@dataclass(frozen=True)
class Match:
    """Two shots, by their places in a list, and the share of each that the other holds too."""

    first: int
    second: int
    shares: tuple[float, float]


def find_matches(spool: Spool) -> Iterator[Match]:
    """The shots that have frames in common. Two whole copies of one shot match without being compared."""
    pairs = np.array(list(spool.hashes), np.int64)[candidate_pairs(list(spool.hashes.values()))]
    signatures = lru_cache(2)(spool.signatures)  # the pairs of one shot come together
    originals: dict[int, int] = {}
    with progress("Comparing shots", len(pairs)) as advance:
        for pair in pairs:
            earlier, later = pair.tolist()
            if originals.get(earlier, earlier) == originals.get(later):
                yield Match(earlier, later, (1, 1))
            else:
                b, a = signatures(later), signatures(earlier)
                if shared := shared_frames(a, b):
                    yield Match(earlier, later, (shared / len(a), shared / len(b)))
                    if shared >= _WHOLE * max(len(a), len(b)):
                        originals.setdefault(later, originals.get(earlier, earlier))
            advance()


def without_copies(shots: Sequence[Shot], matches: Sequence[Match]) -> list[Row]:
    """The shots' rows, with those of each worse copy rejected, and each with its group."""
    best = _best_copies(shots, matches)
    groups = merged(_links(shots, matches, best))
    captions = {kept: shots[copy].rows[0].captions for copy, kept in best.items() if shots[copy].rows[0].captions}
    rows = []
    for at, shot in enumerate(shots):
        for place, row in enumerate(shot.rows):
            row = replace(row, group=groups.get(row.group, row.group), captions=row.captions or captions.get(at, ()))
            if at in best and not row.rejected:
                others = [each for each in shots[best[at]].rows if not each.rejected]
                original = others[place * len(others) // len(shot.rows)].id
                row = replace(
                    row.reject("duplicate", f"{original} is a copy that is at least as good."), duplicate_of=original
                )
            rows.append(row)
    return rows


def _best_copies(shots: Sequence[Shot], matches: Sequence[Match]) -> dict[int, int]:
    """For each shot that is to go, the one that is kept in its place: the best, or one that is much longer."""
    holders = defaultdict(list)
    for match in matches:
        for copy, holder, share in zip(
            (match.first, match.second), (match.second, match.first), match.shares, strict=True
        ):
            if share >= _COVERED:
                holders[copy].append(holder)
    quality = {at: (_quality(shots[at]), -at) for copy, found in holders.items() for at in (copy, *found)}
    best: dict[int, int] = {}

    def kept(at: int) -> int:
        while at in best:
            at = best[at]
        return at

    for copy in sorted(holders, key=quality.__getitem__):  # the worst first, so the last of mutual copies stays
        if others := {kept(each) for each in holders[copy]} - {copy}:
            best[copy] = max(others, key=quality.__getitem__)
    return {copy: kept(copy) for copy in best}


def _quality(shot: Shot) -> float:
    """Sharpness counts most. Pixels and bytes settle near ties, as the artefacts of compression look sharp too."""
    row, stream = shot.rows[0], shot.footage.stream
    sharpness = sum(each.scores.get("sharpness", 0) for each in shot.rows) / len(shot.rows)
    path = Path(stream.location)
    frame_bytes = path.stat().st_size / stream.frames if path.is_file() else 1
    return math.log1p(sharpness) + math.log(math.prod(row.size)) / 2 + math.log(frame_bytes) / 4


def _links(shots: Sequence[Shot], matches: Sequence[Match], best: dict[int, int]) -> Iterator[tuple[str, str]]:
    """Pairs of groups to merge: those that both keep part of one shot, and those of which one is mostly a copy.

    A rejected copy alone links nothing, or a series' opening titles would put all its episodes on one side.
    """
    groups = [shot.footage.group for shot in shots]
    for match in matches:
        if (pair := (best.get(match.first, match.first), best.get(match.second, match.second)))[0] != pair[1]:
            yield groups[pair[0]], groups[pair[1]]
    seconds: dict[str, float] = defaultdict(float)
    copied: dict[tuple[str, str], float] = defaultdict(float)
    for at, shot in enumerate(shots):
        length = sum(float(row.seconds) or 1 for row in shot.rows if not row.rejected)
        seconds[groups[at]] += length
        if at in best:
            copied[groups[at], groups[best[at]]] += length
    yield from (pair for pair, length in copied.items() if 2 * length >= min(seconds[pair[0]], seconds[pair[1]]))
