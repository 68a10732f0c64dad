"""The part of `kinoloom init` that chooses the model: a family or one of its releases, and where its weights are."""

import re
from pathlib import Path

from kinoloom.app.commands.init_translated import placed
from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.draft import Draft
from kinoloom.app.runs.opening import base_model
from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.families import FAMILIES, open_family
from kinoloom.families.base import Family, Release
from kinoloom.families.common.hub import HubError, is_hub_id
from kinoloom.io.console import warn
from kinoloom.tools.compat.trainers.translation import Translation

Model = tuple[type[Family], Release | None]

_PARTS = ("path", "transformer*", "vae", "*_encoder*")
"""The `[model]` keys that name weights."""


def set_model(draft: Draft, job: Translation, name: str | None, path: str | Path | None) -> Model:
    """Set the family and its weights: those at `path`, or else the job's, or else the release's."""
    family, release = _find(name or job.model)
    draft.set("model.family", family.name)
    is_file = bool(family.usual_weights and path and Path(path).is_file())
    if job.origins and not (job.model and _find(job.model)[0] is family):
        job.drop("model.*", f"--model {name} takes its place")
        job.values.pop("lora.targets", None)
    elif path and job.origins:
        for part in ["transformer"] if is_file else _PARTS:
            job.drop(f"model.{part}", "--path takes its place")
    usual, own = release.weights if release else family.usual_weights, job.values.pop("model.path", None)
    if is_file and release and not job.origins:
        draft.set("model.path", usual, "it gives the other parts")
    if weights := path or own or (None if job.origins.get("model.transformer") else usual):
        location = str(weights) if is_hub_id(str(weights)) else placed(Path(weights), draft)
        if family.usual_weights and Path(weights).is_file():
            draft.set("model.transformer", location, "other parts are downloaded, unless their keys name files too")
        else:
            draft.set("model.path", location, "a folder, a Hub id or an earlier run")
    return family, release


def geometry_and_tasks(recipe: Recipe, release: Release | None, *, read: bool) -> tuple[Geometry, tuple[str, ...]]:
    """A model's geometry and tasks: from its config files if `read`, or else the release's or the family's."""
    model = base_model(recipe)
    family = FAMILIES[model.family]
    try:
        if read:
            opened = open_family(model)
            return opened.geometry, opened.tasks
    except HubError as error:  # a recipe may be written on one machine for another
        warn(f"{error}\nThe recipe assumes the usual {model.family} model, so check its tasks, size and frame rate.")
    return (release.geometry or family.geometry, release.tasks) if release else (family.geometry, family.tasks)


def _find(name: str | None) -> Model:
    """The family or release of a name, in any case and with any punctuation, as in `Wan-2.2` or `wan22`."""
    if name and name in FAMILIES:
        return FAMILIES[name], None
    models: dict[str, Model] = {}
    for family in (FAMILIES[each] for each in FAMILIES.names()):
        models |= {family.name: (family, None)} | {each: (family, release) for each, release in family.releases.items()}
    if not name:
        raise InputError(f"The job trains no model that Kinoloom has; choose one with --model: {', '.join(models)}.")
    for known, model in models.items():
        if re.sub(r"[\W_]", "", known) == re.sub(r"[\W_]", "", name.lower()):
            return model
    raise InputError(f"--model {name} is not a family or a release; use one of {', '.join(models)}.")
