"""`kinoloom plan`"""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.checkpoint.run import Run
from kinoloom.commands.common import draws_of, family_of, note_unknown_exclusions
from kinoloom.console import byte_size, count, say
from kinoloom.data.decode import decode
from kinoloom.data.draws import Draw, Draws, DrawSettings, replaced_attempts
from kinoloom.errors import InputError
from kinoloom.families.base import Family
from kinoloom.media import write_video
from kinoloom.recipe import Recipe, load_recipe
from kinoloom.workers import Team

_LAST_STEP = 10**15


def plan(
    recipe: str | Path,
    *overrides: str,
    ranks: int = 1,
    memory: float | None = None,
    step: int | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Forecast the peak memory of the largest bucket, or show what a step draws. No weights are loaded.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        ranks: How many ranks the forecast is for.
        memory: A GPU's size in GB as it is sold, such as 24. The fastest settings that fit it are proposed.
        step: Show the draws of this step, counted from 1, and no forecast.
        out: A folder to write the step's samples and their inputs to, as videos.
    """
    settings = load_recipe(recipe, overrides)
    _check(ranks, memory, step, out)
    family = family_of(settings)
    draws = draws_of(settings, family, Team())
    if step is None:
        return _forecast(settings, family, draws, ranks, memory)
    run = Run(Path(settings.output))
    note_unknown_exclusions(draws)
    attempts = replaced_attempts(run.damage.read())
    drawn = [draws.at(step, slot, attempts.get((step, slot), 0)) for slot in range(settings.train.batch)]
    clips = [draw.example.clip for draw in drawn]
    logged = next((line for line in run.metrics.read() if line["step"] == step), {})
    if logged and logged["samples"] != clips:
        say(f"Step {step} was trained on other clips than these: the data or the recipe has changed since.")
        logged = {}
    losses = dict(enumerate(logged.get("sample_losses", ()) if _draws_alike(settings, run) else ()))
    if out:
        for slot, draw in enumerate(drawn):
            _write(draw, Path(out), f"{slot:04d}")
    samples = [{"slot": slot, **_describe(draw), "loss": losses.get(slot)} for slot, draw in enumerate(drawn)]
    return {"step": step, "task": drawn[0].example.scene.task, "samples": samples}


def show(result: dict[str, Any]) -> str:
    if "step" not in result:
        return _show_forecast(result)
    return "\n".join([f"Step {result['step']}: {result['task']}", *map(_show_sample, result["samples"])])


def _show_sample(sample: dict[str, Any]) -> str:
    line = "{slot:>4}  {id}  frames {start}+{frames} at {width}×{height}  sigma {sigma:.3f}".format(**sample)
    loss = "" if sample["loss"] is None else f"  loss {sample['loss']:.4g}"
    return f"{line}{loss}  {sample['caption']!r}" + "  (a substitute)" * sample["substitute"]


def _draws_alike(recipe: Recipe, run: Run) -> bool:
    """Whether the run drew its windows and noise as this recipe does."""

    def deciding(each: Recipe) -> list[Any]:
        train = each.train.model_dump(include={*DrawSettings.model_fields} - {"exclude"})
        return [each.seed, train, *(table.model_dump(exclude={"source"}) for table in each.data)]

    return run.recipe.exists() and deciding(load_recipe(run.recipe)) == deciding(recipe)


def _check(ranks: int, memory: float | None, step: int | None, out: str | Path | None) -> None:
    if step is not None and not 1 <= step <= _LAST_STEP:
        raise InputError(f"--step is {step}, but steps are counted from 1 to {_LAST_STEP:,}.")
    if ranks < 1:
        raise InputError(f"--ranks is {ranks}, but a run needs at least 1.")
    if memory is not None and not 0 < memory < math.inf:
        raise InputError(f"--memory is {memory:g}, which is no card's size; give it in GB, such as 24.")
    if step is None and out:
        raise InputError("--out writes the samples of one step; say which with --step.")
    if step is not None and memory:
        raise InputError("--step shows a step's draws and --memory asks for a forecast; give one of them.")


def _forecast(recipe: Recipe, family: Family, draws: Draws, ranks: int, memory: float | None) -> dict[str, Any]:
    recipe.parallel.check(ranks, family.heads)
    recipe.train.check(ranks)

    import torch

    from kinoloom.forecast.advice import propose, room
    from kinoloom.forecast.peak import Forecaster
    from kinoloom.forecast.workload import Workload
    from kinoloom.parallel.world import default_device
    from kinoloom.weights.building import compute_dtype

    workload = Workload.of(draws, family, recipe.lora)
    dtype = compute_dtype(recipe.train.precision, torch.device("cuda") if memory else default_device())
    forecaster = Forecaster(workload, dtype, ranks)
    peak = forecaster.peak(recipe.train, recipe.parallel)
    result = {
        "bucket": str(workload),
        "tokens": workload.tokens,
        "ranks": ranks,
        "precision": str(dtype).removeprefix("torch."),
        "peak_memory_bytes": peak.total,
        "parts": asdict(peak),
    }
    if not memory:
        return result
    most = room(memory * 2**30)
    found = propose(forecaster, recipe.train, recipe.parallel, most)
    proposal = found and {"overrides": found.overrides, "peak_memory_bytes": found.peak.total}
    return result | {"memory": memory, "fits": peak.total <= most, "proposal": proposal}


def _show_forecast(result: dict[str, Any]) -> str:
    peak, ranks = byte_size(result["peak_memory_bytes"]), count(result["ranks"], "rank")
    lines = [
        f"Largest bucket: {result['bucket']}",
        f"Peak memory on {ranks} in {result['precision']}: {peak}{' each' * (result['ranks'] > 1)}",
        *(f"  {part:12}{byte_size(size):>10}" for part, size in result["parts"].items()),
    ]
    if "memory" in result:
        lines.append(f"This {'fits' if result['fits'] else 'does not fit'} a card of {result['memory']:g} GB.")
        if not (proposal := result["proposal"]):
            lines.append("No settings fit; use more ranks, a [lora], fewer frames or a lower resolution.")
        elif proposal["overrides"]:
            size = byte_size(proposal["peak_memory_bytes"])
            lines.append(f"The fastest settings that fit, at {size}: {' '.join(proposal['overrides'])}")
    return "\n".join(lines)


def _describe(draw: Draw) -> dict[str, Any]:
    scene, target = draw.example.scene, draw.example.targets[0]
    return {
        "id": draw.example.clip,
        "path": target.stream.location,
        "start": target.frames[0],
        "frames": scene.frames,
        "width": scene.size[0],
        "height": scene.size[1],
        "fps": float(scene.fps),
        "caption": scene.captions[0],
        "conditions": [given.name for given in scene.givens],
        "sigma": draw.sigma,
        "substitute": draw.attempt > 0,
    }


def _write(draw: Draw, folder: Path, stem: str) -> None:
    scene = draw.example.scene
    inputs = {f"{stem}-{given.name}-{given.at}": given.cuts for given in scene.givens}
    for name, cuts in {stem: draw.example.targets, **inputs}.items():
        write_video(folder / f"{name.replace('/', '_')}.mp4", np.concatenate(decode(cuts), axis=2), scene.fps)
