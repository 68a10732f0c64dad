"""Which checkpoints a resumed run keeps. Pruning cannot be undone, so only an override makes a run keep fewer."""

import json
import math
from collections.abc import Sequence

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.recipe.defaults import begun_run
from kinoloom.io.console import warn

_KEYS = (("train", "keep"), ("eval", "keep_best"))


def keeping_as_before(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    """The recipe, with the run's last `train.keep` and `eval.keep_best` where those keep more and are not overridden.

    A recipe that keeps fewer cannot be told from a command that forgot an earlier override.
    """
    run = begun_run(recipe)
    if not run or not run.recipe.exists():
        return recipe
    saved, overridden = load_recipe(run.recipe, (), run), {each.partition("=")[0].strip() for each in overrides}
    for table, key in _KEYS:
        then, now = (getattr(getattr(each, table), key) for each in (saved, recipe))
        if _amount(now) >= _amount(then):
            continue
        before, after = (f"{table}.{key}={json.dumps(value)}".replace('"', "") for value in (then, now))
        if overridden & {table, f"{table}.{key}"}:
            warn(f"{after} takes the place of {before}, so the next save deletes the checkpoints that only that kept.")
        else:
            warn(f"The run goes on with {before}, as it last had; to delete what that keeps, add {after} this once.")
            recipe = recipe.replace(**{table: getattr(recipe, table).replace(**{key: then})})
    return recipe


def _amount(kept: int | str) -> float:
    return math.inf if kept == "all" else int(kept)
