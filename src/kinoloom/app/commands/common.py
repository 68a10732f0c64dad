"""What commands share: opening a recipe's model and data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.recipe.idle_keys import idle_key_notes
from kinoloom.app.runs.kept_index import as_trained
from kinoloom.app.runs.opening import open_model
from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import locate
from kinoloom.core.workers import Ranks, world_size
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.formats.registry import implied_keys, is_config
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.plan.draws import Draws
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.rigs import views
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.families.base import Family
from kinoloom.io.console import say, warn
from kinoloom.io.storage.redaction import redact

Dtype = Literal["float32", "bfloat16", "float16"]


def is_recipe(target: RecipeLike) -> bool:
    """Whether an argument is a recipe, rather than a source of clips. musubi-tuner's TOML configs are sources."""
    if isinstance(target, Recipe | Mapping):
        return True
    return os.fspath(target).lower().endswith(".toml") and not is_config(os.fspath(target))


def name_of(target: RecipeLike) -> str:
    """How a message names a recipe or a source: by its location, if it has one."""
    return "the recipe" if isinstance(target, Recipe | Mapping) else redact(os.fspath(target))


def family_of(recipe: Recipe) -> Family:
    """Open the recipe's model family, and check that it supports the recipe's sizes, lengths and tasks."""
    family = open_model(recipe)
    for index, data in enumerate(recipe.data):
        for frames in data.frames or ():
            family.geometry.check_frames(frames, f"data[{index}].frames")
        if data.resolution and not data.buckets:
            family.geometry.check_size(data.resolution, f"data[{index}].resolution")
        if data.context_frames:
            family.geometry.check_frames(data.context_frames, f"data[{index}].context_frames")
        for task in (task for task, weight in data.tasks.items() if weight):
            family.check(task, views(data))
    return family


def scan_recipe(recipe: Recipe, family: Family, ranks: Ranks, *, deep: bool = False) -> Corpus:
    corpus = Corpus.scan(recipe.data, family.geometry, Scanner(Path(recipe.cache.path, "index"), ranks, deep))
    for note in idle_key_notes(recipe, family, corpus):
        warn(note)
    return corpus


def draws_of(recipe: Recipe, family: Family, ranks: Ranks) -> Draws:
    """Scan a recipe's sources, and return the `Draws` that decide each step's samples."""
    recipe.train.check_sigmas(family.experts)
    corpus = as_trained(scan_recipe(recipe, family, ranks), recipe)
    return Draws(corpus, recipe.train, recipe.seed, family.experts)


def note_unknown_exclusions(draws: Draws) -> None:
    for note in draws.exclusion_notes():
        warn(note)


def open_corpus(
    target: RecipeLike, overrides: Sequence[str] = (), ranks: Ranks | None = None, *, deep: bool = False
) -> Corpus:
    """Scan a recipe's sources, or one bare source. With no recipe, a clip of any length will do."""
    ranks = ranks or Ranks()
    if is_recipe(target):
        recipe = load_recipe(target, overrides)
        return scan_recipe(recipe, family_of(recipe), ranks, deep=deep)
    if overrides:
        raise InputError(
            f"{overrides[0]} overrides a recipe, but {target} is a source; write one with `kinoloom init`."
        )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kinoloom", "index")
    source = locate(str(target))
    settings = DataSettings.parse({"source": source, **implied_keys(source)})
    if settings.rig:
        say(f"The folders of {target} are taken for a rig: {', '.join(each.name for each in settings.selected)}")
    return Corpus.scan([settings], Geometry(frames=1), Scanner(folder, ranks, deep))


@contextmanager
def ranks_of(parallel: ParallelSettings | None = None) -> Iterator[Ranks]:
    """Join the other ranks, for work that needs no model. A single process does not import torch."""
    if world_size() == 1:
        yield Ranks()
        return
    from kinoloom.engine.parallel.world import join

    with join(parallel or ParallelSettings()) as world:
        yield world
