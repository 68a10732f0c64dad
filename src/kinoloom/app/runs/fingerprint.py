"""The resume fingerprint: every setting and every clip that a run's steps so far depend on, by dotted key.

Which settings those are follows from their marks. A checkpoint stores the fingerprint in its manifest, as `past`.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.recipe.defaults import Defaults, begun_run, defaults_of
from kinoloom.app.recipe.first_defaults import RELEASED
from kinoloom.app.recipe.idle_keys import never_dropped
from kinoloom.app.recipe.staging import from_step, staged
from kinoloom.app.runs.changes import changed_settings, flatten
from kinoloom.core.settings import Settings
from kinoloom.core.settings.marks import Mark
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.formats.registry import unread_keys
from kinoloom.data.settings import DataSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.families.base import Family
from kinoloom.io.storage import redact

Fingerprint = dict[str, Any]
"""Plain values by dotted key, such as `train.batch` and `data[0].clips`."""

VERSION = 2
"""Stored in a checkpoint as `past_version`. The first release stored none; see `_left_out_by_first_release`."""


def resume_fingerprint(recipe: Recipe, family: Family, corpus: Corpus, step: int, **more: Any) -> Fingerprint:
    """The fingerprint of a stage's steps up to `step`. Files count by their content, so they may move.

    `more` holds what the recipe cannot tell, such as the hashes of the weights and encoders.
    """
    defaults, sources = defaults_of(recipe, begun_run(recipe)), corpus.sources
    settings = _step_values(recipe.replace(model=family.settings), [each.settings for each in sources], defaults, step)
    clips = {f"data[{place}].clips": source.index.fingerprint(source.used) for place, source in enumerate(sources)}
    return settings | clips | {key: value for key, value in flatten(more).items() if value is not None}


def stored_fingerprint(
    past: Fingerprint, checkpoint: Checkpoint, run: Run, recipe: Recipe, corpus: Corpus, now: Mapping[str, Any]
) -> Fingerprint:
    """A fingerprint that a checkpoint holds, with the keys filled in that it must have to be compared with `now`."""
    defaults = flatten({"train": defaults_of(recipe, run)["train"]})
    then = {key: value for key, value in defaults.items() if key in now and value is not None}
    if "past_version" not in checkpoint.manifest:
        saved = _saved_values(run, corpus, checkpoint.step) if run.recipe.exists() else now
        for key, value in saved.items():
            if _left_out_by_first_release(key, value):
                then[key] = now[key] if _redacted(now.get(key)) == value else value
    return then | past


def differences(then: Mapping[str, Any], now: Mapping[str, Any], recipe: Recipe, corpus: Corpus) -> list[str]:
    """A line for each key in which two fingerprints differ, unless it has no effect on the steps of `recipe`.

    With `windows = "chunk"`, for example, `data[0].window_stride` may differ. That is safe, as `windows` may not.
    """
    if then == now:
        return []
    prefixes = tuple(f"{table}.{key}." for table, keys in _idle_keys(recipe, corpus).items() for key in keys)
    then, now = ({key: side[key] for key in side if not f"{key}.".startswith(prefixes)} for side in (then, now))
    return list(changed_settings(then, now))


def trained_alike(recipe: Recipe, run: Run, corpus: Corpus, step: int) -> bool:
    """Whether a run's saved recipe agrees with that of a step's stage in every setting that the step depends on."""
    if not run.recipe.exists():
        return False
    then = _saved_values(run, corpus, step)
    now = _step_values(recipe, _by_source(recipe, corpus), defaults_of(recipe, run), step)
    if "train.decay_steps" not in now:  # a run fills it in when it begins
        then.pop("train.decay_steps", None)
    return not differences(then, _redacted(now), recipe, corpus)


def _step_values(recipe: Recipe, sources: Sequence[DataSettings], defaults: Defaults, step: int) -> Fingerprint:
    """The settings that are marked as changing a step.

    A key at the run's own default is left out, so that adding one to Kinoloom blocks no resume. The first release's
    keys of `[train]` and `[lora]` are the exception: its checkpoints list them all.
    """
    values = recipe.marked(Mark.STEP)
    del values["stages"]  # each has a fingerprint of its own
    del values["data"]  # a fingerprint has a table for each source, and one `[[data]]` table may hold several
    for name in values.keys() & recipe.tables().keys():
        table, default = getattr(recipe, name), defaults[name]
        if name in ("train", "lora"):
            listed = values[name].items()
            values[name] = {key: each for key, each in listed if key in RELEASED[name] or each != default[key]}
        else:
            values[name] = table.marked(Mark.STEP, among=table.non_default(default))
    values["model"].pop("path", None)  # even as a Hub id it may change, since the weights under it are hashed
    exclusions = (each for each in recipe.train.exclude if each.from_step <= step)
    values["train"]["exclude"] = sorted(list(each.to_dict().values()) for each in exclusions)
    for place, table in enumerate(sources):
        values[f"data[{place}]"] = table.marked(Mark.STEP, among=table.non_default(defaults["data"]))
        if len(recipe.data) == 1 and table.weight == 1:  # which a lone table has whether or not it says so
            values[f"data[{place}]"].pop("weight", None)
    return flatten(values)


def _saved_values(run: Run, corpus: Corpus, step: int) -> Fingerprint:
    """`_step_values` of the recipe in a run's folder, whose URLs are redacted, in the stage of a step."""
    saved = from_step(staged(load_recipe(run.recipe, (), run), run), step)[step]
    return _step_values(saved, _by_source(saved, corpus), defaults_of(saved, run), step)


def _by_source(recipe: Recipe, corpus: Corpus) -> list[DataSettings]:
    """Each `[[data]]` table once for each source that it holds, so that they are numbered as the corpus's are."""
    counts = chain(map(len, corpus.parts), repeat(1))
    return [table for table, count in zip(recipe.data, counts, strict=False) for _ in range(count)]


def _idle_keys(recipe: Recipe, corpus: Corpus) -> dict[str, set[str]]:
    """By table, the keys that the schedule, tasks, formats and window modes do not read, or that change no step."""
    sources = [source.settings for source in corpus.sources]
    idle = {
        "model": _free_keys(recipe.model),
        "train": recipe.train.unread_keys() | never_dropped(corpus, recipe.train),
    }
    for place, (table, source) in enumerate(zip(_by_source(recipe, corpus), sources, strict=True)):
        idle[f"data[{place}]"] = (
            _free_keys(table) | unread_keys(table) | source.unread_window_keys() | source.unread_keys().keys()
        )
    return idle


def _free_keys(table: Settings) -> set[str]:
    """The keys that never change a step. The first release's fingerprints list a few of them."""
    return {key for key in type(table).model_fields if table.mark_of(key) in (Mark.NEUTRAL, Mark.LOCATION)}


def _left_out_by_first_release(key: str, value: Any) -> bool:
    """Whether a fingerprint without a version lacks this setting, so that the run's saved recipe must supply it.

    That release left out `cache.imported`, and any text that began with `/` or held `://`, a trigger word included.
    """
    texts = value if isinstance(value, list) and value else [value]
    return key == "cache.imported" or all(
        isinstance(each, str) and (each[:1] == "/" or "://" in each) for each in texts
    )


def _redacted(value: Any) -> Any:
    """A plain value as it is written to a run's saved recipe."""
    return json.loads(redact(json.dumps(value, ensure_ascii=False)))
