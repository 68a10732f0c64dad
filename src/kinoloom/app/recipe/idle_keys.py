"""The keys that a recipe sets but that cannot apply to it. Each gets a warning, and none is refused."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.defaults import begun_run, defaults_of
from kinoloom.core.settings import is_url
from kinoloom.core.settings.faults import nearest
from kinoloom.core.tasks import Kind
from kinoloom.data.corpus.corpus import ONE_GROUP, Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.registry import format_of, unread_keys
from kinoloom.data.plan.draws import DrawSettings
from kinoloom.data.settings import DataSettings
from kinoloom.families.base import Family

Causes = dict[str, str]
"""For each key of a table, dotted in a nested one, why it has no effect, as in "without a `rig`"."""

_OF_STORES = ("credentials", "endpoint", "anonymous", "timeout_seconds", "retries", "disk_cache", "disk_cache_gb")


def idle_key_notes(recipe: Recipe, family: Family, corpus: Corpus) -> Iterator[str]:
    """A warning for each key that is not at its default and has no effect, and for each style that no caption has."""
    defaults = defaults_of(recipe, begun_run(recipe))
    for place, (table, parts) in enumerate(zip(recipe.data, corpus.parts, strict=True)):
        causes = _of_data(table, parts) | ({"weight": "as there is one source"} if len(recipe.data) == 1 else {})
        yield from _notes(f"data[{place}]", table.non_default(defaults["data"]), causes)
        yield from _unknown_styles(f"data[{place}]", table, parts)
        if table.held_out and all(part.is_one_group and not part.held_out.any() for part in parts):
            yield f"data[{place}].held_out has no effect, {ONE_GROUP}."
    others, audio = _of_others(recipe, corpus), family.geometry.audio
    if not (audio and (audio.native or any(table.audio for table in recipe.data))):
        for name in ("sampling", "validation"):
            others[name] = {"audio_guidance": "as the samples have no sound"} | others.get(name, {})
    for name, causes in ({"model": family.unread_keys()} | others).items():
        yield from _notes(name, getattr(recipe, name).non_default(defaults[name]), causes)


def has_controls(corpus: Corpus) -> bool:
    """Whether any source gives the control task a share of the steps."""
    return any(source.settings.tasks.get("control") for source in corpus.sources)


def never_dropped(corpus: Corpus, train: DrawSettings) -> set[str]:
    """The keys of `train.condition_dropout` for the kinds of condition that no task gives."""
    sources = [source.settings for source in corpus.sources]
    kinds = {condition.kind for source in sources for condition in source.conditions}
    if any(source.control.image_context for source in sources):
        kinds.add("reference")
    if train.opens_controls and has_controls(corpus):
        kinds.add("frames")
    return {f"condition_dropout.{kind}" for kind in get_args(Kind) if kind not in kinds}


def _notes(table: str, given: Mapping[str, Any], causes: Causes) -> Iterator[str]:
    for key, value in given.items():
        if key in causes and value != {}:
            yield f"{table}.{key} has no effect{',' * causes[key].startswith('as ')} {causes[key]}; remove the key."
        elif isinstance(value, Mapping):
            within = {name.removeprefix(f"{key}."): why for name, why in causes.items() if name.startswith(f"{key}.")}
            yield from _notes(f"{table}.{key}", value, within)


def _of_data(table: DataSettings, parts: Sequence[Source]) -> Causes:
    """The keys of a `[[data]]` table that none of its data sets reads."""
    first, *others = (
        dict.fromkeys(part.settings.unread_window_keys(), f'with windows = "{part.settings.windows}"')
        | part.settings.unread_keys()
        for part in parts
    )
    of_format = f"as {table.source} is in the {format_of(table).name} format, which does not read it"
    shared = {key: cause for key, cause in first.items() if all(key in each for each in others)}
    if not table.disk_cache:
        shared["disk_cache_gb"] = "without `disk_cache`"
    if table.model_fields_set.intersection(_OF_STORES) and _is_local(table, parts):
        shared |= dict.fromkeys(_OF_STORES, "as no file of the source is at a URL")
    return shared | dict.fromkeys(unread_keys(table), of_format)


def _is_local(table: DataSettings, parts: Sequence[Source]) -> bool:
    import pyarrow.compute as pc

    places = (pc.struct_field(pc.list_flatten(part.index.table["streams"]), "location") for part in parts)
    return not is_url(table.source) and not any(pc.any(pc.match_substring(each, "://")).as_py() for each in places)


def _uses_a_store(recipe: Recipe, corpus: Corpus) -> bool:
    train = recipe.train
    places = recipe.output, recipe.cache.path, recipe.model.path, train.checkpoints, train.branch_from
    return any(map(is_url, filter(None, places))) or not all(map(_is_local, recipe.data, corpus.parts))


def _of_others(recipe: Recipe, corpus: Corpus) -> dict[str, Causes]:
    train = recipe.train
    causes = {
        "train": train.unread_causes()  # the sampler reports its own
        | dict.fromkeys(never_dropped(corpus, train), "as no task has such a condition")
    }
    if not has_controls(corpus):
        causes["train"] |= dict.fromkeys(("clean_frames", "all_clean"), "without the task control")
    elif not train.opens_controls:
        causes["train"]["all_clean"] = "without `clean_frames`"
    if all(table.caption_dropout is not None for table in recipe.data):
        causes["train"]["caption_dropout"] = "as every source sets its own"
    if train.profile and train.profile > (steps := train.in_steps(corpus.epoch_steps(train.batch)).steps):
        causes["train"]["profile"] = f"as the run ends at step {steps}"
    if recipe.parallel.sequence == 1:
        causes["parallel"] = {"head_groups": "without parallel.sequence"}
    if recipe.cache.mode == "off":
        causes["cache"] = dict.fromkeys(("imported", "disk_gb"), 'with mode = "off"')
    elif not is_url(recipe.cache.path):
        causes["cache"] = {"disk_gb": "as cache.path is not a URL"}
    if "outage_minutes" in train.model_fields_set and not _uses_a_store(recipe, corpus):
        causes["train"]["outage_minutes"] = "as nothing that the run reads or writes is at a URL"
    if not recipe.validation.has_prompts:
        causes["validation"] = dict.fromkeys(type(recipe.validation).model_fields, "without validation.prompts")
    if not any(table.held_out for table in recipe.data):
        causes["eval"] = dict.fromkeys(("every", "keep_best", "drift_windows"), "as no source sets `held_out`")
    elif not (recipe.lora and any(table.trigger for table in recipe.data)):
        causes["eval"] = {"drift_windows": "without a [lora] table and a `trigger`"}
    elif recipe.eval.drift_windows:
        causes["train"].pop("preservation_class", None)  # drift is measured with it in the trigger's place
    if recipe.lora and not recipe.lora.export:
        causes["lora"] = {"export_dtype": "without lora.export"}
    if recipe.lora and not recipe.lora.dropout:
        causes.setdefault("lora", {})["dropout_per"] = "without lora.dropout"
    return causes


def _unknown_styles(name: str, table: DataSettings, parts: Sequence[Source]) -> Iterator[str]:
    if not table.caption_styles:
        return
    held = sorted({style for part in parts for style in part.captions()[1]["style"].unique().to_pylist() if style})
    for style in (style for style, weight in table.caption_styles.items() if weight and style not in held):
        remedy = nearest(style, held) or (f"; choose from {', '.join(held)}." if held else "; remove the key.")
        yield f"{name}.caption_styles.{style} has no effect, as no caption has that style{remedy}"
