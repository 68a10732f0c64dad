"""Overrides of a trained run's recipe. Each command says which keys it reads, and any other gets a warning."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.changes import flatten
from kinoloom.io.console import warn

FINDING_WEIGHTS = ("model", "train.checkpoints", "cache.path")
"""The keys that say where a run's weights are, and where their hashes are remembered."""
GENERATING = (
    *FINDING_WEIGHTS,
    "sampling",
    "parallel",
    *(f"train.{key}" for key in ("precision", "fp8", "nf4", "swap_blocks", "check_memory")),
    *(f"cache.{key}" for key in ("dtype", "vae_dtype", "stream_encoders")),
)
"""The keys that are read to load a run and make videos with it."""


@dataclass(frozen=True)
class KeysRead:
    """The recipe keys that a command reads. A table's name stands for all its keys."""

    command: str
    keys: Collection[str]
    but: Collection[str] = ()
    """Keys of those tables that it does not read, such as one that a flag has replaced."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """For some of the keys that it does not read, the flag to use instead."""

    def honoured(self, overrides: Sequence[str], saved: Recipe, overridden: Recipe) -> list[str]:
        """The overrides to apply. A warning names each of their keys that the command does not read."""
        changed, kept = _changed_keys(saved, overridden), []
        for override in overrides:
            key = re.sub(r"\.\d+|\[\d+\]", "", override.partition("=")[0])
            touched = [each for each in changed if _within(each, [key]) or _within(key, [each])] or [key]
            unread = [each for each in touched if not _within(each, self.keys) or _within(each, self.but)]
            if unread == touched:
                self._warn(key)
                continue
            for each in unread:  # a whole table was given, and only some of it is read
                self._warn(each)
            kept.append(override)
        return kept

    def _warn(self, key: str) -> None:
        remedy = f"use {self.flags[key]}" if key in self.flags else "leave it out"
        warn(f"The override of {key} has no effect on `kinoloom {self.command}`; {remedy}.")


def _within(key: str, tables: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{table}.") for table in tables)


def _changed_keys(then: Recipe, now: Recipe) -> list[str]:
    """The dotted keys in which two recipes differ. One of any `[[data]]` table is `data.KEY`."""
    old, new = dict(_values(then)), dict(_values(now))
    return sorted({key for place, key in {*old, *new} if old.get((place, key)) != new.get((place, key))})


def _values(recipe: Recipe) -> Iterator[tuple[tuple[int, str], Any]]:
    values = recipe.to_dict()
    tables = [{"data": table} for table in values.pop("data")]
    for place, table in enumerate([values, *tables]):
        yield from (((place, key), value) for key, value in flatten(table).items())
