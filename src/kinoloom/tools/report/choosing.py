"""Choosing what a page shows, of more than it has room for."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")


def varying(tables: Sequence[dict[str, Any]]) -> list[str]:
    """The keys on which some of the tables differ."""
    return [name for name in keys_of(tables) if any(table.get(name) != tables[0].get(name) for table in tables)]


def keys_of(tables: Iterable[Iterable[str]]) -> list[str]:
    """The keys of all the tables, in the order in which they first appear."""
    return list({name: None for table in tables for name in table})


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """At most so many items, evenly spaced from the first to the last. If only one, the last."""
    places = np.linspace(len(items) - 1, 0, min(most, len(items))).round().astype(int)
    return [items[place] for place in places[::-1]]


def highest(values: NDArray[np.float64], most: int) -> NDArray[np.intp]:
    """The rows of the largest values, largest first."""
    rows = np.flatnonzero(np.isfinite(values))
    return rows[np.argsort(-values[rows], kind="stable")[:most]]
