"""The part of `kinoloom init --from` that puts another trainer's job into a draft."""

from pathlib import Path, PureWindowsPath
from typing import Any

from kinoloom.app.recipe.draft import Draft
from kinoloom.app.recipe.fitting import fit_data
from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.scanner import Scanner
from kinoloom.families import FAMILIES
from kinoloom.tools.compat.trainers.translation import Epochs, Translation


def add_job(draft: Draft, job: Translation, geometry: Geometry, tasks: tuple[str, ...]) -> Corpus | None:
    """Add a job that names its own data. Returns that data, or None if it cannot be read on this machine."""
    if not (job.values.get("validation.prompts") or job.values.get("validation.prompts_file")):
        for table in ("validation", "sampling"):
            job.drop(f"{table}.*", "the job has no prompts to sample")
    _round_shapes(job, geometry)
    add_values(draft, job)
    draft.recipe()
    corpus = None
    try:
        if "data.resolution" in job.values:
            recipe = draft.recipe()
            found = Corpus.scan(recipe.data, geometry, Scanner(recipe.cache.folder / "index"))
            found.pools()
            corpus = found
        else:
            corpus = fit_data(draft, geometry, tasks)
    except InputError as error:  # a recipe may be written on one machine for another
        job.notes.append(f"{error}\nThe recipe is written all the same; `kinoloom scan` checks its data again.")
    for key, value in list(job.values.items()):
        if isinstance(value, Epochs) and corpus:
            steps = corpus.epoch_steps(draft.recipe().train.batch)
            draft.set(key, max(int(value.count * steps), 1), f"{job.origins[key]}, at {steps} steps an epoch")
        elif isinstance(value, Epochs):
            job.drop(key, "its steps cannot be counted without the data")
    return corpus


def add_values(draft: Draft, job: Translation) -> None:
    """Set the translated keys that the draft's family has, but those that are yet to be counted in steps."""
    family = draft.values["model.family"]
    own = FAMILIES[family].settings_type.model_fields
    for key, value in list(job.values.items()):
        if key.startswith("model.") and key.removeprefix("model.") not in own:
            job.drop(key, f"{family} has no such key")
        elif not isinstance(value, Epochs):
            draft.set(key, placed(value, draft), job.origins.get(key, ""))


def note_unserved_tasks(job: Translation, corpus: Corpus) -> None:
    for task in job.values.get("data.tasks", ()):
        asked = (Source(each.settings.replace(tasks={task: 1}), each.index, each.geometry) for each in corpus.sources)
        if not any(each.used.any() for each in asked):
            job.notes.append(f"No clip of this source serves {task}; move that task to a [[data]] table of its own.")


def placed(value: Any, draft: Draft) -> Any:
    """A value with each of its paths made relative to the recipe. One on a Windows drive stays as it is elsewhere."""
    if isinstance(value, Path):
        return value.as_posix() if PureWindowsPath(value).drive and not value.drive else draft.relative(value)
    if isinstance(value, dict):
        return {name: placed(each, draft) for name, each in value.items()}
    return [placed(each, draft) for each in value] if isinstance(value, list) else value


def _round_shapes(job: Translation, geometry: Geometry) -> None:
    """Round lengths and exact sizes down to what the model takes, as the other trainers do unasked."""
    for key, value in job.values.items():
        table, _, name = key.rpartition(".")
        if key == "validation.frames":
            rounded: Any = geometry.round_frames(max(value, 1))
        elif name == "frames":
            rounded = sorted({geometry.round_frames(max(each, 1)) for each in value})
        elif key == "validation.size" or (name == "resolution" and job.values.get(f"{table}.buckets") is False):
            rounded = [max(side // geometry.multiple, 1) * geometry.multiple for side in value]
        else:
            continue
        if rounded != value:
            job.set(key, rounded, f"{job.origins[key]}, rounded from {value}")
