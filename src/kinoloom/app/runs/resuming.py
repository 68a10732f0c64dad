"""Whether a recipe may carry on from a run's checkpoints. Nothing here needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.defaults import begun_run, defaults_of
from kinoloom.app.recipe.first_defaults import RELEASED
from kinoloom.app.runs.changes import changed_clips, changed_settings, describe_clips, flatten
from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint, CheckpointStore
from kinoloom.families.base import Family

_ACCESS = {"anonymous", "timeout_seconds", "retries", "disk_cache_gb"}
"""Keys of `[[data]]` that say how clips are fetched, not what they are."""


def newest_checkpoint(recipe: Recipe, checkpoints: CheckpointStore, ranks: Ranks) -> Checkpoint | None:
    """The checkpoint to resume from. One of another run is refused, and so is a start that would forget this one's."""
    run, found = Run(Path(recipe.output)), checkpoints.newest(ranks)
    if found and found.manifest["run"] != run.record.get("id"):
        branch = f"; to carry on from these, also set train.branch_from={found.location}"
        raise InputError(
            f"{checkpoints.location} holds checkpoints, but not those of {run.folder}. Give each run its own "
            f"train.checkpoints{'' if recipe.train.branch_from else branch}."
        )
    if not found and run.checkpoints != checkpoints and ranks.on_rank0(run.checkpoints.steps):
        raise InputError(
            f"{run.folder} keeps its checkpoints in {run.checkpoints.location}, and {checkpoints.location} has none; "
            "set train.checkpoints as before, or copy them there first."
        )
    return found


def as_trained(corpus: Corpus, recipe: Recipe) -> Corpus:
    """Where the only clips that have changed are damaged or excluded ones, a run keeps the index that it began with."""
    run = Run(Path(recipe.output))
    forgiven = {entry["clip"] for entry in run.damage.read()} | {each.clip for each in recipe.train.exclude}
    if not forgiven or not run.checkpoints.steps():
        return corpus
    kept = {source: run.index(place) for place, source in enumerate(corpus.sources)}

    def restored(source: Source) -> Source:
        changes = changed_clips(Index(kept[source]), source.index) if kept[source].exists() else {}
        changed = {name for names in changes.values() for name in names}
        return (
            Source(source.settings, Index(kept[source]), source.geometry) if changed and changed <= forgiven else source
        )

    return Corpus([list(map(restored, parts)) for parts in corpus.parts])


def resume_fingerprint(recipe: Recipe, family: Family, corpus: Corpus, step: int, **more: Any) -> dict[str, Any]:
    """What the steps up to `step` depend on, by dotted key. Files count by their content, so they may move.

    A key at the run's own default is left out, so adding one blocks no resume. The first release's keys of `[train]`
    and `[lora]` are the exception: its checkpoints list them all.
    """
    defaults = defaults_of(recipe, begun_run(recipe))

    def listed(table: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: each for key, each in values.items() if key in RELEASED[table] or each != defaults[table][key]}

    cache = recipe.cache.chosen(defaults["cache"])
    values = {
        "seed": recipe.seed,
        "model": family.settings.chosen(defaults["model"]) | {"path": None},
        "train": listed("train", recipe.train.resume_fingerprint(step)),
        "lora": listed("lora", recipe.lora.to_dict() if recipe.lora else {}),
        "cache": {name: cache.get(name) for name in ("dtype", "vae_dtype")},
        **more,
    }
    for place, source in enumerate(corpus.sources):
        chosen = source.settings.chosen(defaults["data"])
        settings = {name: value for name, value in chosen.items() if name not in _ACCESS}
        values[f"data[{place}]"] = settings | {"clips": source.index.fingerprint(source.used)}
    return {name: value for name, value in flatten(values).items() if value is not None and not _is_place(value)}


def check_fingerprint(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    """Refuse to resume if `now` differs from what the checkpoint was trained with. The weights may come later."""
    run = Run(Path(recipe.output))
    defaults = flatten({"train": defaults_of(recipe, run)["train"]})
    then = {name: value for name, value in defaults.items() if name in now and value is not None}
    then |= checkpoint.manifest["past"]  # a key that it does not list had its default
    then = {name: value for name, value in then.items() if name != "weights" or name in now}
    changes = [change for change in changed_settings(then, now) if ".clips: " not in change]
    for place, source in enumerate(corpus.sources):
        key, kept = f"data[{place}].clips", run.index(place)
        if then.get(key) != now[key]:
            found = list(describe_clips(changed_clips(Index(kept), source.index))) if kept.exists() else []
            changes += [f"data[{place}] {change}" for change in found or ["has other clips, or another order"]]
    if not changes:
        return
    train = recipe.train
    new = f"output={run.folder}-2" + (f" train.checkpoints={train.checkpoints}-2" if train.checkpoints else "")
    lines = [
        f"{run.folder} has trained {checkpoint.step} steps, and these changes would alter them:",
        *(f"  {change}" for change in changes),
        f"Undo them to resume; a clip that is lost or damaged may go in train.exclude, with from_step = "
        f"{checkpoint.step + 1}. Or start a new run from its weights, by adding",
        f"  {new} model.path={run.folder}" + (" train.branch_from=" if train.branch_from else ""),
        "or, to keep its optimizer and step as well,",
        f"  {new} train.branch_from={checkpoint.location}",
    ]
    raise InputError("\n".join(lines))


def _is_place(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_place, value))
    return isinstance(value, str) and (is_url(value) or Path(value).is_absolute())
