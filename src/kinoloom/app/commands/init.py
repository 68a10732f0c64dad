"""`kinoloom init`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from kinoloom.app.commands.common import family_of, is_recipe, scan_recipe
from kinoloom.app.commands.init_model import geometry_and_tasks, set_model
from kinoloom.app.commands.init_translated import add_job, add_values, note_unserved_tasks
from kinoloom.app.recipe import refuse_other_trainers
from kinoloom.app.recipe.draft import Draft
from kinoloom.app.recipe.fitting import fit_adapter, fit_data, fit_trial, prompts_from, with_shorter_windows
from kinoloom.app.runs.choices import settle
from kinoloom.core.errors import InputError
from kinoloom.core.files import write_text
from kinoloom.core.machine import Machine
from kinoloom.core.settings import locate
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.index.captions import with_trigger
from kinoloom.data.plan.draws import Draws
from kinoloom.families import FAMILIES
from kinoloom.io.console import printable, quoted, say, warn
from kinoloom.tools.compat import omniweaving_flags, trainers
from kinoloom.tools.compat.trainers.translation import Translation

Program = Literal["omniweaving", "musubi", "ai-toolkit", "diffusion-pipe"]


def init(
    source: str | Path,
    *flags: str,
    model: str | None = None,
    path: str | Path | None = None,
    trigger: str | None = None,
    out: str | Path = "recipe.toml",
    force: bool = False,
    moving_from: Annotated[Program | None, Parameter(name="--from")] = None,
    ranks: int | None = None,
) -> Path:
    """Write a short recipe that fits the data and this machine. Returns its path.

    Args:
        source: A folder of clips, a manifest, a musubi-tuner config, tar shards, or a torch Dataset as module:object.
            With --from, it may be that trainer's config, or a file that holds its command.
        flags: After --, the command line of the program that --from names.
        model: A family, or a release such as wan2.2, wan2.2-i2v or wan2.2-5b. By default nano, or the program's.
        path: Its weights: a folder, a Hub id, an earlier run or a transformer's file. By default its usual Hub id.
        trigger: A word for the subject, which is put before every caption that lacks it.
        out: The recipe to write.
        force: Replace the recipe if it exists.
        moving_from: The program whose command line or config to translate.
        ranks: How many processes that program ran on, which its batch size depends on.
    """
    out, arguments = Path(out), [str(source), *map(str, flags)]
    if out.suffix.lower() != ".toml" or out.is_dir() or locate(str(out)) in map(locate, arguments):
        raise InputError(f"--out {out} cannot be the recipe; name a new .toml file.")
    if out.exists() and not force:
        raise InputError(f"{out} exists; name another file with --out, or replace it with --force.")

    job, draft = _translate(arguments, moving_from, ranks), Draft(Path(locate(str(out))).parent)
    family, release = set_model(draft, job, model, path)
    draft.set("data.source", draft.relative(job.values.get("data.source", source)))
    geometry, tasks = geometry_and_tasks(draft.recipe(), release, read=bool(path) and not moving_from)
    if names_its_data := moving_from in trainers.TRAINERS:
        corpus = add_job(draft, job, geometry, tasks)
    else:
        corpus = fit_data(draft, geometry, tasks)
        _fit_rig(draft)
        if moving_from:
            add_values(draft, job)
            note_unserved_tasks(job, corpus)
        else:
            (fit_adapter if family.usual_weights else fit_trial)(draft, corpus)
    for table in draft.sources():
        if trigger and not draft.values.get(f"{table}.regularisation"):
            draft.set(f"{table}.trigger", trigger, "put before every caption that lacks it")
    if corpus and not names_its_data and (prompts := prompts_from(corpus)):
        prompts = [with_trigger(prompt, draft.recipe().data[0]) for prompt in prompts]
        draft.suggest("validation.prompts", prompts, "videos written as it trains")

    draft.recipe()
    try:
        job.notes += _fit_machine(draft) if corpus and family.usual_weights and job.ranks == 1 else []
    except InputError as error:  # the model may be on another machine
        job.notes.append(
            f"{error}\nSo the recipe is not fitted to this machine; `kinoloom plan` finds settings for any."
        )
    left = job.left_out()
    write_text(out, draft.text() + "\n" * bool(left) + "".join(f"# {printable(line)}\n" for line in left))
    for line in [*map(summary, corpus.sources if corpus else ()), *left]:
        say(line)
    for note in dict.fromkeys(job.notes):
        warn(note)
    launch = f"torchrun --nproc-per-node {job.ranks} -m " if job.ranks > 1 else ""
    say(f"Next:\n  kinoloom scan {quoted(out)} --report scan.html   # see what will be trained")
    say(f"  {launch}kinoloom train {quoted(out)}")
    return out


def _translate(arguments: list[str], program: str | None, ranks: int | None) -> Translation:
    """The job that `program` would run, which is empty without one."""
    if program and program in trainers.TRAINERS:
        return trainers.translate(program, arguments, ranks)
    source, *flags = arguments
    if (flags or ranks is not None) and not program:
        raise InputError(
            f"{flags[0] if flags else '--ranks'} is for translating another program's flags; add --from omniweaving, "
            f"{', '.join(trainers.TRAINERS)}, or drop it."
        )
    refuse_other_trainers(Path(source))
    if is_recipe(source):
        raise InputError(f"{source} is neither a musubi-tuner config nor any other source of clips; name the data.")
    return replace(omniweaving_flags.translate(flags, ranks), model=program) if program else Translation(model="nano")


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
            left_open = ("train.checkpointing", "train.faster_blocks") * (recipe.train.checkpointing == "auto")
            for key, value in (each for each in found.changes.items() if each[0] not in left_open):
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
