"""`kinoloom init`"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from kinoloom.app.commands.common import family_of, is_recipe, scan_recipe
from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.draft import Draft
from kinoloom.app.recipe.fitting import fit_adapter, fit_data, fit_trial, prompts_from, with_shorter_windows
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.opening import base_model
from kinoloom.core.errors import InputError
from kinoloom.core.files import write_text
from kinoloom.core.geometry import Geometry
from kinoloom.core.machine import Machine
from kinoloom.core.settings import locate
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.plan.draws import Draws
from kinoloom.families import FAMILIES, open_family
from kinoloom.families.base import Family
from kinoloom.families.common.hub import HubError, is_hub_id
from kinoloom.io.console import quoted, say, warn
from kinoloom.tools.compat.omniweaving_flags import Translation, translate


def init(
    source: str | Path,
    *flags: str,
    model: str | None = None,
    path: str | Path | None = None,
    out: str | Path = "recipe.toml",
    force: bool = False,
    moving_from: Annotated[Literal["omniweaving"] | None, Parameter(name="--from")] = None,
    ranks: int | None = None,
) -> Path:
    """Write a short recipe that fits the data and this machine. Returns its path.

    Args:
        source: A folder of clips, a manifest, a musubi-tuner config, tar shards, or a torch Dataset as module:object.
        flags: After --, the flags of the program that --from names.
        model: The family of the model to train. By default nano, or that of the program.
        path: Its weights: a folder, a Hub id, an earlier run or a transformer's file. By default its usual Hub id.
        out: The recipe to write.
        force: Replace the recipe if it exists.
        moving_from: The program whose command line to translate.
        ranks: How many processes that program ran on, which its batch size depends on.
    """
    out, model = Path(out), model or moving_from or "nano"
    if (flags or ranks is not None) and not moving_from:
        stray = flags[0] if flags else "--ranks"
        raise InputError(f"{stray} is for translating another program's flags; add --from omniweaving, or drop it.")
    if model not in FAMILIES.names():
        raise InputError(f"--model {model} is not a family; use one of {', '.join(FAMILIES.names())}.")
    if out.suffix.lower() != ".toml" or out.is_dir() or locate(str(out)) == locate(str(source)):
        raise InputError(f"--out {out} cannot be the recipe; name a new .toml file.")
    if out.exists() and not force:
        raise InputError(f"{out} exists; name another file with --out, or replace it with --force.")
    if is_recipe(source):
        raise InputError(f"{source} is neither a musubi-tuner config nor any other source of clips; name the data.")

    draft = Draft(Path(locate(str(out))).parent)
    translation = translate(flags, ranks) if moving_from else Translation()
    usual = FAMILIES[model].usual_weights
    draft.set("model.family", model)
    if weights := path or translation.values.get("model.path") or usual:
        location = weights if is_hub_id(str(weights)) else draft.relative(weights)
        if usual and Path(weights).is_file():
            draft.set("model.transformer", location, "other parts are downloaded, unless their keys name files too")
        else:
            draft.set("model.path", location, "a folder, a Hub id or an earlier run")
    draft.set("data.source", draft.relative(source))

    corpus = fit_data(draft, *_geometry_and_tasks(draft.recipe(), read_configs=bool(path) and not moving_from))
    _fit_rig(draft)
    if moving_from:
        _add_translated(draft, translation, corpus)
    else:
        (fit_adapter if usual else fit_trial)(draft, corpus)
    if prompts := prompts_from(corpus):
        draft.suggest("validation.prompts", prompts, "videos written as it trains")

    draft.recipe()
    notes = list(translation.notes)
    try:
        notes += _fit_machine(draft) if usual and translation.ranks == 1 else []
    except InputError as error:  # the model may be on another machine
        notes.append(f"{error}\nSo the recipe is not fitted to this machine; `kinoloom plan` finds settings for any.")
    write_text(out, draft.text())
    for each in corpus.sources:
        say(summary(each))
    for note in notes:
        warn(note)
    launch = f"torchrun --nproc-per-node {translation.ranks} -m " if translation.ranks > 1 else ""
    say(f"Next:\n  kinoloom scan {quoted(out)} --report scan.html   # see what will be trained")
    say(f"  {launch}kinoloom train {quoted(out)}")
    return out


def _geometry_and_tasks(recipe: Recipe, *, read_configs: bool) -> tuple[Geometry, tuple[str, ...]]:
    """A model's geometry and tasks: from its config files if `read_configs`, or else the family's usual ones."""
    model = base_model(recipe)
    family: Family | type[Family] = FAMILIES[model.family]
    try:
        family = open_family(model) if read_configs else family
    except HubError as error:  # a recipe may be written on one machine for another
        warn(f"{error}\nThe recipe assumes the usual {model.family} model, so check its tasks, size and frame rate.")
    return family.geometry, family.tasks


def _fit_machine(draft: Draft) -> list[str]:
    """Add the settings with which every phase fits this machine, and shorten the windows if none do. Returns notes."""
    family = family_of(draft.recipe())

    from kinoloom.engine.forecast.advice import Limits, Proposal, propose
    from kinoloom.engine.forecast.phases import PHASES
    from kinoloom.engine.forecast.refusal import crowded_job
    from kinoloom.engine.parallel.world import default_device

    machine = Machine.of(default_device())
    where = "this GPU" if machine.gpu_bytes else "this machine, which has no GPU"
    for trial in with_shorter_windows(draft, family.geometry):
        recipe = trial.recipe()
        draws = Draws(scan_recipe(recipe, family, Ranks()), recipe.train, recipe.seed, family.experts)
        recipe, tiled = settle(recipe, family, draws, machine)
        forecaster = crowded_job(recipe, tiled, draws, machine, 1, PHASES)
        if found := propose(forecaster, recipe, Limits.of(machine)) if forecaster else Proposal(recipe, {}):
            if trial is not draft:
                draft.set("data.frames", trial.values["data.frames"], f"longer windows do not fit {where}")
            for key, value in found.changes.items():
                draft.set(key, value, f"to fit {where}" + "; it changes the results slightly" * (key in found.lossy))
            return []
    return [f"No settings fit {where}; `kinoloom plan RECIPE --memory GB --host-memory GB` finds them for another."]


def _fit_rig(draft: Draft) -> None:
    """For a camera rig, size the model for its cameras, or select as many as the model takes."""
    recipe = draft.recipe()
    family, cameras = FAMILIES[recipe.model.family], recipe.data[0].whole_rig
    if cameras and (values := family.rig_settings(max(camera.id for camera in cameras) + 1)):
        for key, value in values.items():
            draft.set(f"model.{key}", value, "an embedding for each camera")
    elif len(selected := recipe.data[0].selected) > family.most_views:
        names = [camera.name for camera in selected[: family.most_views]]
        draft.set("data.cameras", names, f"{recipe.model.family} takes no more views")


def _add_translated(draft: Draft, translation: Translation, corpus: Corpus) -> None:
    """Add the settings translated from another program, with a note for each task that no clip here serves."""
    own = FAMILIES[draft.values["model.family"]].settings_type.model_fields
    for key, value in translation.values.items():
        if key.startswith("model.") and key.removeprefix("model.") not in own:
            translation.notes.append(f"{key} is left out, as {draft.values['model.family']} has no such key.")
        elif key != "model.path":
            draft.set(key, draft.relative(value) if isinstance(value, Path) else value)
    for task in translation.values.get("data.tasks", ()):
        asked = (Source(each.settings.replace(tasks={task: 1}), each.index, each.geometry) for each in corpus.sources)
        if not any(each.used.any() for each in asked):
            translation.notes.append(
                f"No clip of this source serves {task}; move that task to a [[data]] table of its own."
            )
