"""What is chosen for the machine when a run begins: the VAE's tile, and the precision of each encoder.

They are in the cache key, so they are chosen once. The first command that encodes notes them in the cache, where the
next finds them on any machine. A run then stores them, and they serve as its defaults.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from kinoloom.data.draws import Draws
from kinoloom.families.base import Family
from kinoloom.families.tiling import choose_tile, owner_dtype
from kinoloom.files import digest, write_text
from kinoloom.geometry import Size
from kinoloom.machine import Machine
from kinoloom.recipe import Recipe
from kinoloom.recipe.defaults import Defaults, begun_run, defaults_of
from kinoloom.runs.opening import open_model
from kinoloom.workers import Team

_TABLES = {"vae_tile": "model", "vae_dtype": "cache", "dtype": "cache"}
"""The keys that are chosen, and their tables."""


def settle(
    recipe: Recipe,
    family: Family,
    draws: Draws,
    machine: Machine | None,
    team: Team | None = None,
    only: str | None = None,
) -> tuple[Recipe, Family]:
    """The recipe and its family, with a value for each key that the recipe leaves to be chosen.

    A run that has begun has its own already. With no `machine`, only what the cache has noted is filled in. A command
    that encodes gives its `team`, whose first rank chooses for all and notes it; `only` is as in `kinoloom cache`.
    """
    if begun_run(recipe):
        return recipe, family
    shapes, wanted = _shapes(recipe, draws), _open_keys(recipe, family, only)
    note = Path(recipe.cache.path, "choices", f"{digest(recipe.model.family, family.geometry.spatial, shapes)}.json")

    def decide() -> dict[str, Any]:
        noted = _read(note)
        lacking = [key for key in wanted if key not in noted]
        fresh = {key: _choose(key, recipe, family, shapes, machine) for key in lacking} if machine else {}
        if team and fresh:
            with suppress(OSError):  # a cache that cannot be written gains no entries to agree on
                write_text(note, json.dumps(noted | fresh))
        return {key: value for key, value in (noted | fresh).items() if key in wanted}

    chosen = team.first(decide) if team else decide()
    settled = recipe.with_defaults(_by_table(chosen))
    return settled, open_model(settled) if chosen.get("vae_tile") else family


def kept_values(recipe: Recipe, family: Family) -> dict[str, Any]:
    """What the run of a settled recipe stores so that it goes on alike in any release, on any machine."""
    unset = {table: getattr(recipe, table).unset() for table in _TABLES.values()}
    values = {key: unset[table].get(key) for key, table in _TABLES.items()}
    run = begun_run(recipe)
    choices = _by_table({key: value for key, value in values.items() if value not in (None, "auto")})
    return {
        "defaults": defaults_of(recipe, run, family, chosen=False),
        "choices": run.record.get("choices", {}) if run else choices,
        "sources": family.sources,
    }


def _open_keys(recipe: Recipe, family: Family, only: str | None) -> list[str]:
    """The keys that are left to be chosen. A `cache.dtype` that is set serves the VAE too."""
    automatic = recipe.cache.dtype == "auto"
    is_open = {
        "vae_tile": only != "text" and getattr(family.settings, "vae_tile", 0) is None,
        "vae_dtype": only != "text" and automatic and recipe.cache.vae_dtype == "auto",
        "dtype": only != "latents" and automatic,
    }
    return [key for key in _TABLES if is_open[key]]


def _choose(key: str, recipe: Recipe, family: Family, shapes: list[tuple[Size, int]], machine: Machine) -> int | str:
    if key == "dtype":
        return "bfloat16" if machine.gpu_bytes else "float32"
    if key == "vae_dtype":
        return owner_dtype(family, machine)
    given = (dtype for dtype in (recipe.cache.vae_dtype, recipe.cache.dtype) if dtype != "auto")
    return choose_tile(family, shapes, machine, next(given, None))


def _shapes(recipe: Recipe, draws: Draws) -> list[tuple[Size, int]]:
    """The size and length of every window, and of validation's videos where those are set apart."""
    trained = {shape for pool in draws.plan.pools for shape in pool.windows.shapes}
    validation = recipe.validation
    return sorted(trained | {(validation.size or size, validation.frames or frames) for size, frames in trained})


def _read(note: Path) -> dict[str, Any]:
    """Nothing, where the note is missing or damaged."""
    try:
        return dict(json.loads(note.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _by_table(values: dict[str, Any]) -> Defaults:
    return {table: {key: values[key] for key in values if _TABLES[key] == table} for table in _TABLES.values()}
