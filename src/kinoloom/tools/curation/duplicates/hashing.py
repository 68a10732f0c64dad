"""Proposing pairs of shots that may be copies, by locality-sensitive hashing, at a cost that grows as n log n."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kinoloom.core import rng
from kinoloom.tools.curation.tracks import MICROSECONDS, Tracks

_PICTURE_BANDS, _CHANGE_BANDS, _BITS = 12, 4, 24
_KEPT = 3
"""Of each band's hashes in each `_SECTION_SECONDS`, the smallest few are kept. A trimmed copy has some of the same."""
_SECTION_SECONDS = 4
_CHANGE_SECONDS = 0.4
_BUCKET_NEIGHBOURS = 4
"""A shot is paired with only this many others of the same hash, or a fixed camera's shots would pair all with all."""
_MOST_PAIRS = 8
_BLOCK_SHOTS = 1024
"""How many shots look for their pairs at once, which bounds the memory that it takes."""
_PLACES = 1 << 32


def hashes_of(tracks: Tracks) -> NDArray[np.uint32]:
    """A shot's hashes. Each is a band's number, and the signs of some projections of one frame.

    Some bands are of the picture. The rest are of how it changes, which tells apart the shots of a fixed camera.
    """
    found = []
    sections = (tracks.time - tracks.time[0]) // (_SECTION_SECONDS * MICROSECONDS)
    later = np.searchsorted(tracks.time, tracks.time + int((_CHANGE_SECONDS - 0.005) * MICROSECONDS))
    for frames in np.split(np.arange(len(tracks)), np.flatnonzero(np.diff(sections)) + 1):
        pictures, changing = tracks.signature[frames].astype(np.float32), later[frames] < len(tracks)
        changes = tracks.signature[later[frames][changing]] - pictures[changing]
        for band, projection in enumerate(_projections()):
            signs = (pictures if band < _PICTURE_BANDS else changes) @ projection > 0
            # Multiplying by an odd number shuffles the hashes, so that the smallest are a random few.
            shuffled = signs @ (1 << np.arange(_BITS)) * 0x9E3779 % (1 << _BITS)
            found.append(np.unique(shuffled[shuffled > 0])[:_KEPT] | band << _BITS)
    return np.unique(np.concatenate(found)).astype(np.uint32)


@cache
def _projections() -> NDArray[np.float32]:
    """Random directions, [bands, 144, bits], blind to the mean level and to a smooth slope of light."""
    noise = rng.generator("shot hashes").standard_normal((_PICTURE_BANDS + _CHANGE_BANDS, 9 * 16, _BITS))
    y, x = (np.cos(np.pi * (np.arange(side) + 0.5)[:, None] * np.arange(2) / side) for side in (9, 16))
    smooth, _ = np.linalg.qr(np.kron(y, x))
    return (noise - smooth @ (smooth.T @ noise)).astype(np.float32)


def candidate_pairs(hashes: Sequence[NDArray[np.uint32]]) -> NDArray[np.int64]:
    """Pairs of places in `hashes`, [pairs, 2]: for each shot, a few earlier ones that share its rarest hashes."""
    blocks = [range(len(hashes))[at : at + _BLOCK_SHOTS] for at in range(0, len(hashes), _BLOCK_SHOTS)]
    if not blocks:
        return np.empty((0, 2), np.int64)
    table = np.concatenate([_entries(hashes, block) for block in blocks])
    table.sort()
    return np.concatenate([_pairs_of(np.sort(_entries(hashes, block)), table) for block in blocks])


def _entries(hashes: Sequence[NDArray[np.uint32]], shots: range) -> NDArray[np.int64]:
    """Each hash of some shots with its shot's place in the low bits, so that they sort by hash and then by shot."""
    return np.concatenate([hashes[shot].astype(np.int64) * _PLACES + shot for shot in shots])


def _pairs_of(entries: NDArray[np.int64], table: NDArray[np.int64]) -> NDArray[np.int64]:
    """The (earlier, later) pairs whose later shots have these entries, given the sorted entries of all shots."""
    shots = entries % _PLACES
    first, own, stop = (np.searchsorted(table, each) for each in (entries - shots, entries, entries - shots + _PLACES))
    found, distance = np.nonzero((own - first)[:, None] > np.arange(_BUCKET_NEIGHBOURS))
    pairs, which = np.unique(shots[found] * _PLACES + table[own[found] - distance - 1] % _PLACES, return_inverse=True)
    rarity = np.bincount(which, 1 / (stop - first)[found], len(pairs))
    later, earlier = np.divmod(pairs[np.lexsort((-rarity, pairs // _PLACES))], _PLACES)
    chosen = np.arange(len(later)) - np.searchsorted(later, later) < _MOST_PAIRS
    return np.stack([earlier[chosen], later[chosen]], axis=1)
