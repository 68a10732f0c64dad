"""`train.on_change = "ignore"`: going on with the settings that a run last had, whatever its recipe now says."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kinoloom.app.recipe import Recipe, load_recipe, parse_recipe, plain_copy
from kinoloom.app.runs.changes import changed_settings, flatten
from kinoloom.app.runs.history import History
from kinoloom.core.settings import Settings
from kinoloom.core.settings.marks import Mark
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import warn


def ignoring_changes(recipe: Recipe) -> Recipe:
    """The recipe, with its run's own value for each key that changes a step, if it asks for that."""
    run = Run.at(recipe.output)
    if recipe.train.on_change != "ignore" or not run.has_saved():
        return recipe
    item, history = f"The recipe of {run.location}", History.read(run)
    then = parse_recipe(history.recipe, run.folder, item, run) if history else load_recipe(run.recipe, (), run)
    changes = list(changed_settings(_step_values(then), _step_values(recipe)))
    if not changes:
        return recipe
    warn(f'As train.on_change is "ignore", these changes have no effect: {"; ".join(changes)}.')
    values, old = plain_copy(recipe), plain_copy(then)
    for key in _marked(Recipe):
        before, now = getattr(then, key), getattr(recipe, key)
        values.pop(key, None)
        if isinstance(before, Settings) and type(before) is type(now):
            values[key] = _merged(before, old[key], plain_copy(recipe)[key])
        elif key == "data" and len(before) == len(now):
            values[key] = [_merged(a, a.explicit(), b.explicit()) for a, b in zip(before, now, strict=True)]
        elif key in old:
            values[key] = old[key]
    return parse_recipe(values, Path.cwd(), item, run)


def _marked(table: type[Settings]) -> list[str]:
    return [key for key in table.model_fields if table.mark_of(key) is Mark.STEP]


def _merged(table: Settings, then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A table's keys that change a step as they were, and the rest, such as its locations, as they are."""
    kept = _marked(type(table))
    return {key: now[key] for key in now if key not in kept} | {key: then[key] for key in then if key in kept}


def _step_values(recipe: Recipe) -> dict[str, Any]:
    values = recipe.marked(Mark.STEP)
    tables = {f"data[{place}]": table for place, table in enumerate(values.pop("data"))}
    return flatten(values | tables)
