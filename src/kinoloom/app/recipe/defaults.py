"""The defaults of a recipe. A run keeps those that it began with, so a better default reaches new runs only.

From the weakest to the strongest they are: today's, the first release's, those that the run stored, and what it chose
for its machine (`runs.choices`). A new run has only today's.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kinoloom.app.recipe.first_defaults import ADDED, RELEASED
from kinoloom.engine.checkpoint.run import Run
from kinoloom.families import FAMILIES
from kinoloom.families.base import Family, Tables

if TYPE_CHECKING:
    from kinoloom.app.recipe import Recipe

Defaults = dict[str, Any]
"""Plain values by table and key. `data` serves every source, and `geometry` the keys that a source leaves empty."""

_GEOMETRY = ("resolution", "frames", "fps")


def defaults_of(recipe: "Recipe", run: Run | None, family: Family | None = None, *, chosen: bool = True) -> Defaults:
    """The defaults of `recipe` in a `run` that has begun, or in a new one.

    Some need the opened `family`. Without `chosen`, what the run chose for its machine is left out.
    """
    found = _todays(recipe, family)
    if run:
        found = merged(found, _kept(recipe, run), run.record.get("choices", {}) if chosen else {})
    elif origin := model_origin(recipe):  # its weights fit the model that it had
        found = merged(found, {"model": _kept(recipe, origin).get("model", {})})
    shared = recipe.sampling.model_fields_set & found["validation"].keys()
    return merged(found, {"validation": dict.fromkeys(shared)})  # no default overrides what [sampling] says


def begun_run(recipe: "Recipe") -> Run | None:
    """The recipe's own run, if it has a step to go on from. Checkpoints kept elsewhere are not looked for."""
    run = _of_family(Run.at(recipe.output), recipe)
    elsewhere = run and (run.record.get("checkpoints") or recipe.train.checkpoints)
    return run if run and (elsewhere or run.has_saved()) else None


def model_origin(recipe: "Recipe") -> Run | None:
    """The run whose base model a new run takes over: that of `model.path`, or else of `train.branch_from`."""
    own, trunk = Run.at(recipe.output), recipe.train.branch_from
    earlier = Run.holding(recipe.model.path) or (own if own.lost_parent(recipe.model.path) else None)
    return _of_family(earlier or Run.holding(trunk), recipe)


def merged(*layers: Mapping[str, Any]) -> Defaults:
    """Each layer's keys over those of the layers before it. A key's value is replaced whole."""
    found: Defaults = {}
    for layer in layers:
        for table, values in layer.items():
            found[table] = {**found.get(table, {}), **values} if isinstance(values, Mapping) else values
    return found


def _todays(recipe: "Recipe", family: Family | None) -> Defaults:
    kind = FAMILIES[recipe.model.family]
    tables = {name: table.default_values() for name, table in recipe.tables().items()}
    del tables["cache"]["path"]  # it is relative to the recipe, which may move
    tables |= {"seed": recipe.default_values()["seed"], "model": kind.settings_type.default_values()}
    found = merged(tables, _suiting(recipe, kind.defaults, kind.lora_defaults))
    if recipe.train.optimizer == "prodigy":  # it finds its own rate, which this one multiplies
        found = merged(found, {"train": {"learning_rate": 1.0}})
    if family:
        geometry = {name: getattr(family.geometry, name) for name in _GEOMETRY}
        return merged(found, {"sampling": family.sampling_defaults(), "geometry": geometry})
    return found


def _kept(recipe: "Recipe", run: Run) -> Defaults:
    kind = FAMILIES[recipe.model.family]
    own = _suiting(recipe, kind.first_defaults, kind.first_lora_defaults)
    return merged(RELEASED, ADDED, own, run.record.get("defaults", {}))


def _suiting(recipe: "Recipe", tables: Tables, lora: Mapping[str, Any]) -> Defaults:
    """A family's defaults, with those for training an adapter in place if the recipe trains one."""
    return merged(tables, {"train": lora} if recipe.lora else {})


def _of_family(run: Run | None, recipe: "Recipe") -> Run | None:
    return run if run and run.record.get("model", {}).get("family") == recipe.model.family else None
