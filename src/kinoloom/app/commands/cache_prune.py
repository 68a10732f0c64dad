"""`kinoloom cache prune`"""

from collections.abc import Sequence
from pathlib import Path

from kinoloom.app.commands.common import family_of, steering_of
from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.results import PruneCacheResult
from kinoloom.app.runs.cache_users import note_of, noted_recipe, notes_beside, remember
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.ignoring import ignoring_changes
from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.machine import Machine
from kinoloom.core.workers import Ranks
from kinoloom.data.formats.registry import format_of
from kinoloom.engine.cache.keys import CacheKeys
from kinoloom.io import storage
from kinoloom.io.console import byte_size, count


def prune_cache(
    recipe: RecipeLike, *overrides: str, keep: Sequence[RecipeLike] = (), alone: bool = False, dry_run: bool = False
) -> PruneCacheResult:
    """Delete the entries that neither this recipe nor any other that has used its cache needs.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        keep: Another recipe whose entries to keep. It may be repeated.
        alone: Keep entries only for the recipes named here, and forget the others.
        dry_run: Only say what would be deleted.
    """
    named = [load_recipe(recipe, overrides), *map(load_recipe, keep)]
    store, own = named[0].cache.store(), {_name(note_of(each)) for each in named}
    stored = list(store)  # first, so that what a run adds meanwhile is spared
    others = [note for note in notes_beside(named[0]) if _name(note) not in own]
    needed = [(each.output, _needed(each)) for each in named]  # not keyed by output, which two recipes may share
    if not alone:
        needed += map(_needed_by_other, others)
    spared = {key for _, keys in needed for key in keys}
    unneeded = [key for key in stored if key not in spared]
    size = sum(map(store.size, unneeded))
    if not dry_run:
        storage.at_once(store.remove, unneeded)
        for location in (*map(str, store.abandoned()), *(others if alone else ())):
            storage.remove(location)
        remember(named[0])
    return {
        "removed": unneeded,
        "bytes": size,
        "kept": len(stored) - len(unneeded),
        "for": list(dict(needed)),
        "dry_run": dry_run,
    }


def _name(note: str) -> str:
    return Path(note).name


def _needed(recipe: Recipe) -> set[str]:
    """The keys of every entry that a recipe could use, in either precision."""
    from kinoloom.engine.cache.fill import planned_encodes
    from kinoloom.engine.parallel.world import default_device

    recipe = ignoring_changes(recipe)
    family = family_of(recipe)
    timeline = steering_of(recipe, family, Ranks()).timeline()
    draws = timeline.draws_of(timeline.largest)
    # This may not be the machine that trains, so the entries made without a VAE tile are kept too.
    forms = (recipe, family), settle(recipe, family, draws, Machine.of(default_device()))
    every = [CacheKeys.under(each.cache, model, dtype) for each, model in forms for dtype in ("float32", "bfloat16")]
    every = [keys for place, keys in enumerate(every) if keys not in every[:place]]
    planned = (each for stage in timeline.own for each in planned_encodes(timeline.draws_of(stage), family))
    return {keys.of(each.request) for each in planned for keys in every}


def _needed_by_other(note: str) -> tuple[str, set[str]]:
    """The output and needed keys of a recipe that left a copy of itself in the cache."""
    try:
        recipe = noted_recipe(note)
        if any(format_of(data).runs_code for data in recipe.data):
            raise InputError("Its source is Python code, which is run only for a recipe that you name.")
        return recipe.output, _needed(recipe)
    except KinoloomError as error:
        raise InputError(
            f"Nothing was deleted, as the needs of another recipe that used this cache are unknown. {error}\n"
            f"Name that recipe with --keep, or forget it by deleting {note}, or forget all others with --alone."
        ) from error


def show(result: PruneCacheResult) -> str:
    removed = f"{count(len(result['removed']), 'file')} ({byte_size(result['bytes'])})"
    verbs = ("Would remove", "keep") if result["dry_run"] else ("Removed", "kept")
    return "\n  ".join([f"{verbs[0]} {removed}, and {verbs[1]} {result['kept']:,} for:", *result["for"]])
