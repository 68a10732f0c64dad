"""Random values as pure functions of what they are for, such as `(seed, step, slot, "noise")`.

A purpose such as "noise" is a stored name: it is written out where it is used, and rewording it changes every run.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def key(*parts: int | str) -> int:
    """A 63-bit hash of `parts`. They are never added, so that seed 1 does not repeat the second epoch of seed 0."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()) >> 1


def generator(*parts: int | str) -> np.random.Generator:
    """The generator that `parts` name. The same parts always give the same values."""
    return np.random.Generator(np.random.PCG64(key(*parts)))


def normal(shape: tuple[int, ...], *parts: int | str) -> NDArray[np.float32]:
    """Standard normal noise of a shape. It is drawn on the CPU, so that it is the same for every device."""
    return generator(*parts).standard_normal(shape, np.float32)


def mix(keys: Ints | int, values: Ints | int) -> Ints:
    """Hash pairs of integers, elementwise, to 63 bits (SplitMix64's finaliser)."""
    x = np.array(values, np.int64, ndmin=1).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = x + np.array(keys, np.int64, ndmin=1).view(np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(1)).view(np.int64)


def permute(positions: Ints, counts: Ints, keys: Ints) -> Ints:
    """Where each position lands in the shuffle of `range(count)` that its key names, without building the shuffle.

    All arguments are [n]. A Feistel network permutes the range up to the next square number, and is applied again to
    the few values that land outside `count`.
    """
    sides = np.maximum(np.sqrt(counts).astype(np.int64) + 1, 3)
    round_keys = mix(keys[None], np.arange(8)[:, None])
    landed = positions.copy()
    outside = np.flatnonzero(counts > 1)
    while outside.size:
        side = sides[outside]
        left, right = np.divmod(landed[outside], side)
        for round_key in round_keys[:, outside]:
            left, right = right, (left + mix(round_key, right) % side) % side
        landed[outside] = left * side + right
        outside = outside[landed[outside] >= counts[outside]]
    return landed
