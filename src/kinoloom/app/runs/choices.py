"""What is chosen for the machine when a run begins: the VAE's tile, and the precision of each encoder.

They are in the cache key, so they are chosen once. A run stores them, and they then serve as its defaults. Before it
begins, `kinoloom cache` may choose for it, and notes them in the cache, where training finds them on any machine.
"""

import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.defaults import Defaults, begun_run, defaults_of
from kinoloom.app.runs.opening import open_model
from kinoloom.core.errors import InputError
from kinoloom.core.files import digest
from kinoloom.core.geometry import Size
from kinoloom.core.machine import Machine
from kinoloom.core.settings import Settings
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.families.base import Family
from kinoloom.families.tiling import Precision, choose_tile, owner_dtype
from kinoloom.io import storage
from kinoloom.io.console import say

_TABLES = {"vae_tile": "model", "vae_dtype": "cache", "dtype": "cache"}
"""The keys that are chosen, and their tables."""


class _Noted(Settings):
    """The choices in a cache's note."""

    vae_tile: Annotated[int, Field(ge=0, multiple_of=64)] | None = None
    vae_dtype: Precision | None = None
    dtype: Precision | None = None


def settle(
    recipe: Recipe,
    family: Family,
    draws: Draws,
    machine: Machine,
    ranks: Ranks | None = None,
    *,
    note: bool = False,
    only: str | None = None,
) -> tuple[Recipe, Family]:
    """The recipe and its family, with a value for each key that the recipe leaves to be chosen.

    A run that has begun has its own already. In a `ranks` the first rank chooses for all. With `note` the choices bind
    later commands that use this cache for the same shapes. `only` limits them to the encoders of `latents` or `text`.
    """
    if begun_run(recipe):
        return recipe, family
    shapes, wanted = _shapes(recipe, draws), _open_keys(recipe, family, only)
    path = recipe.cache.place("choices", f"{digest(recipe.model.family, family.geometry.spatial, shapes)}.json")

    def decide() -> dict[str, Any]:
        noted, own = _read(path), {key: _choose(key, recipe, family, shapes, machine) for key in wanted}
        if other := [f"{_TABLES[key]}.{key} = {noted[key]}" for key in own if noted.get(key, own[key]) != own[key]]:
            say(f"The cache was filled with {', '.join(other)}, so that is kept; delete {path} to choose afresh.")
        if note and own.keys() - noted.keys():
            with suppress(OSError, storage.DeniedError):  # a cache that cannot be written gains no entries to agree on
                storage.put_text(path, json.dumps(own | noted))
        return {key: noted.get(key, value) for key, value in own.items()}

    chosen = (ranks or Ranks()).on_rank0(decide)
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
        "vae_tile": only != "text" and recipe.model.tiles_vae and family.settings.tile is None,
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


def _read(path: str) -> dict[str, Any]:
    try:
        return _Noted.model_validate_json(storage.read_bytes(path)).to_dict()
    except (storage.MissingError, storage.DeniedError):
        return {}
    except ValueError:
        raise InputError(f"{path} is damaged; delete it, and its values are chosen afresh.") from None


def _by_table(values: dict[str, Any]) -> Defaults:
    return {table: {key: values[key] for key in values if _TABLES[key] == table} for table in _TABLES.values()}
