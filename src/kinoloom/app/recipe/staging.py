"""A recipe's `[[stages]]`: the recipe in force during each, and which keys a stage or an amendment may change."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kinoloom.app.recipe import Recipe, parse_recipe, plain_copy
from kinoloom.app.recipe.idle_keys import idle_key_notes
from kinoloom.app.recipe.overrides import apply_override
from kinoloom.core.errors import InputError
from kinoloom.core.settings.marks import Mark, Span
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.engine.checkpoint.run import Run
from kinoloom.families.base import Family


def staged(recipe: Recipe, run: Run | None = None) -> dict[int, Recipe]:
    """The recipe in force from step 1 and from the start of each stage, by that step. None of them has stages.

    A stage's changes lie over those of the stages before it. Keys that are not set take the defaults of `run`.
    """
    if not recipe.stages:
        return {1: recipe}
    before = recipe.replace(stages=())
    values, found = plain_copy(before), {1: before}
    for place, stage in enumerate(recipe.stages):
        item = f"stages[{place}], from step {stage.from_step:,}"
        if place and stage.from_step <= (earlier := recipe.stages[place - 1].from_step):
            raise InputError(f"{item}, follows one from step {earlier:,}; list the stages in order, one for a step.")
        for override in stage.set:
            try:
                apply_override(values, override)
            except InputError as error:
                raise InputError(f"{item}: {error}") from None
            _check_key(re.sub(r"\.\d+|\[\d+\]", "", override.partition("=")[0]), recipe, item)
        now = parse_recipe(values, Path.cwd(), item, run)
        if len(now.data) != len(before.data):
            raise InputError(f"{item}, adds or removes a source; list every source in [[data]], and set its weight.")
        for key in _changed_keys(before, now):  # a whole table may have been given
            _check_key(key, recipe, item)
        found[stage.from_step] = before = before.replace(train=now.train, data=now.data)
    return found


def from_step(recipes: dict[int, Recipe], step: int) -> dict[int, Recipe]:
    """Of `staged` recipes, the one in force at a step, as if it began there, and those after it."""
    later = {first: recipe for first, recipe in recipes.items() if first > step}
    return {step: recipes[max(recipes.keys() - later.keys())], **later}


def notes_of_stages(recipes: Mapping[int, Recipe], family: Family, corpus_of: Callable[[Recipe], Corpus]) -> list[str]:
    """A warning for each key that has no effect in any of the `staged` recipes that give it.

    The notes of a recipe name only keys that it gives. So a key has an effect somewhere if its note is missing in a
    stage that gives it.
    """
    notes = {step: list(idle_key_notes(each, family, corpus_of(each))) for step, each in recipes.items()}
    keys = {step: {note.partition(" ")[0] for note in found} for step, found in notes.items()}

    def is_read(key: str) -> bool:
        return any(key not in keys[step] and key in _given(recipe) for step, recipe in recipes.items())

    every = dict.fromkeys(note for found in notes.values() for note in found)
    return [note for note in every if not is_read(note.partition(" ")[0])]


def span_of(key: str, recipe: Recipe) -> Span:
    """For how long a dotted key holds, such as `lora.rank` or `data[0].frames`, by its own mark and its table's."""
    name, _, rest = key.partition(".")
    name, inner = name.partition("[")[0], rest.partition(".")[0]
    if name not in Recipe.model_fields:  # such as the hash of the weights
        return Span.RUN
    table = type(recipe.model) if name == "model" else Recipe.tables().get(name)
    return max(Recipe.span_of(name), table.span_of(inner) if table and inner in table.model_fields else Span.STAGE)


def _check_key(key: str, recipe: Recipe, item: str) -> None:
    name, _, inner = key.partition(".")
    if name == "stages" or (name in Recipe.model_fields and span_of(key, recipe) is not Span.STAGE):
        table = Recipe.tables().get(name) if Recipe.mark_of(name) is Mark.STEP else None
        is_source = name == "data" and table and table.mark_of(inner.partition(".")[0]) is Mark.LOCATION
        remedy = (
            "give each source a [[data]] table, and set their weights"
            if is_source
            else "set it outside [[stages]], or branch a new run at that step"
        )
        raise InputError(f"{item}, sets {key}, which is the same in all of a run's stages; {remedy}.")


def _given(recipe: Recipe) -> set[str]:
    tables = {name: getattr(recipe, name) for name in recipe.tables() if name not in ("data", "stages")}
    tables |= {f"data[{place}]": table for place, table in enumerate(recipe.data)}
    keys = set()
    for name, table in tables.items():
        for key, value in table.non_default().items() if table else ():
            keys |= {
                f"{name}.{key}",
                *(f"{name}.{key}.{inner}" for inner in (value if isinstance(value, dict) else ())),
            }
    return keys


def _changed_keys(then: Recipe, now: Recipe) -> Iterator[str]:
    pairs: list[tuple[str, Any, Any]] = [("train", then.train, now.train)]
    pairs += [("data", old, new) for old, new in zip(then.data, now.data, strict=True)]
    for name, old, new in pairs:
        given, changed = old.explicit(), new.explicit()
        yield from (f"{name}.{key}" for key in sorted({*given, *changed}) if given.get(key) != changed.get(key))
