"""What commands share: opening a recipe's model and data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.recipe.idle_keys import idle_key_notes
from kinoloom.app.recipe.staging import notes_of_stages, staged
from kinoloom.app.runs.opening import open_model
from kinoloom.app.runs.rank_facts import recipe_facts
from kinoloom.app.runs.steering import Steering
from kinoloom.core.errors import InputError
from kinoloom.core.files import user_cache
from kinoloom.core.geometry import Geometry
from kinoloom.core.settings import is_url, locate
from kinoloom.core.tasks import TASKS
from kinoloom.core.workers import Ranks, world_size
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.formats.registry import implied_keys, is_config
from kinoloom.data.index.scanner import Listening, Scanner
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
    for step, stage in staged(recipe).items():
        try:
            _check_data(stage, family)
        except InputError as error:
            raise error if step == 1 else InputError(f"In the stage from step {step:,}: {error}") from None
    return family


def _check_data(recipe: Recipe, family: Family) -> None:
    for index, data in enumerate(recipe.data):
        if data.audio and family.geometry.audio is None:
            raise InputError(f"data[{index}].audio is true, but {recipe.model.family} has no sound; leave it out.")
        for frames in data.frames or ():
            family.geometry.check_frames(frames, f"data[{index}].frames")
        if data.resolution and not data.buckets:
            family.geometry.check_size(data.resolution, f"data[{index}].resolution")
        if data.context_frames:
            family.geometry.check_frames(data.context_frames, f"data[{index}].context_frames")
        for task in (task for task, weight in data.tasks.items() if weight):
            family.check(task, views(data))
            if TASKS[task].given and not data.audio:
                raise InputError(f"data[{index}] has the task {task}, which needs sound; set audio = true.")


def scan_recipe(
    recipe: Recipe,
    family: Family,
    ranks: Ranks,
    *,
    deep: bool = False,
    listens: Listening = "never",
    notes: bool = True,
) -> Corpus:
    url = recipe.cache.place("index") if is_url(recipe.cache.path) else None
    scanner = Scanner(recipe.cache.folder / "index", ranks, deep, listens=listens, url=url)
    corpus = Corpus.scan(recipe.data, family.geometry, scanner)
    if notes:
        for note in idle_key_notes(recipe, family, corpus):
            warn(note)
    return corpus


def steering_of(recipe: Recipe, family: Family, ranks: Ranks) -> Steering:
    """What gives a recipe's timeline. It scans the sources of each stage, and warns of keys that none of them reads."""
    steering = Steering(recipe, family, ranks, lambda stage: scan_recipe(stage, family, ranks, notes=False))
    for note in notes_of_stages(steering.recipes, family, steering.corpus):
        warn(note)
    return steering


def draws_of(recipe: Recipe, family: Family, ranks: Ranks) -> Draws:
    """Scan a recipe's sources, and return the `Draws` of its steps, or of the largest of its stages to come."""
    timeline = steering_of(recipe, family, ranks).timeline()
    return timeline.draws_of(timeline.largest)


def note_unknown_exclusions(draws: Draws) -> None:
    for note in draws.exclusion_notes():
        warn(note)


def open_corpus(
    target: RecipeLike, overrides: Sequence[str] = (), ranks: Ranks | None = None, *, deep: bool = False
) -> Corpus:
    """Scan a recipe's sources, or one bare source, with their sound. With no recipe, a clip of any length will do."""
    ranks = ranks or Ranks()
    if is_recipe(target):
        recipe = load_recipe(target, overrides)
        return scan_recipe(recipe, family_of(recipe), ranks, deep=deep, listens="local")
    if overrides:
        raise InputError(
            f"{overrides[0]} overrides a recipe, but {target} is a source; write one with `kinoloom init`."
        )
    source = locate(str(target))
    settings = DataSettings.parse({"source": source, **implied_keys(source)})
    if settings.rig:
        say(f"The folders of {target} are taken for a rig: {', '.join(each.name for each in settings.selected)}")
    return Corpus.scan([settings], Geometry(frames=1), Scanner(user_cache("index"), ranks, deep, listens="local"))


@contextmanager
def ranks_of(recipe: Recipe | None = None, parallel: ParallelSettings | None = None) -> Iterator[Ranks]:
    """Join the other ranks, which must have the same recipe. A single process does not import torch.

    Work that needs no model gives no `parallel`, and takes only the recipe's timeout.
    """
    if world_size() == 1:
        yield Ranks()
        return
    from kinoloom.engine.parallel.world import join

    unshaped = recipe.parallel.replace(sequence=1, shard=None) if recipe else ParallelSettings()
    with join(parallel or unshaped, facts=lambda: recipe_facts(recipe) if recipe else {}) as world:
        yield world
