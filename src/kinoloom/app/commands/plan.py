"""`kinoloom plan`"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast, overload

import numpy as np

from kinoloom.app.commands.common import draws_of, family_of, note_unknown_exclusions
from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.recipe.methods import check_methods
from kinoloom.app.results import MemoryPlan, PhaseMemory, PlannedSample, StepPlan
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.fingerprint import trained_alike
from kinoloom.core.errors import InputError
from kinoloom.core.files import legal_name
from kinoloom.core.machine import GIB, Machine
from kinoloom.core.workers import Ranks
from kinoloom.data.decode import decode
from kinoloom.data.plan.draws import Draw, Draws, replaced_attempts
from kinoloom.engine.checkpoint.run import Run
from kinoloom.families.base import Family
from kinoloom.io.console import count, warn
from kinoloom.io.media import write_video

_LAST_STEP = 10**15
_MOST_GIB = 10**9
_RANKS_ON_A_HOST = 8


@overload
def plan(
    recipe: RecipeLike,
    *overrides: str,
    ranks: int = 1,
    memory: float | None = None,
    host_memory: float | None = None,
    step: None = None,
) -> MemoryPlan: ...


@overload
def plan(recipe: RecipeLike, *overrides: str, ranks: int = 1, step: int, out: str | Path | None = None) -> StepPlan: ...


def plan(
    recipe: RecipeLike,
    *overrides: str,
    ranks: int = 1,
    memory: float | None = None,
    host_memory: float | None = None,
    step: int | None = None,
    out: str | Path | None = None,
) -> MemoryPlan | StepPlan:
    """Forecast the GPU and host memory of every phase, or show the samples of a step. No weights are loaded.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        ranks: How many ranks the forecast is for.
        memory: The GPU's memory in GiB, such as 24 for a 24 GB GPU. The fastest settings that fit are proposed.
        host_memory: The host's memory in GiB, which up to 8 ranks share. The proposed settings fit it too.
        step: Show the samples of this step, counted from 1, and no forecast.
        out: A folder to write the step's samples and their inputs to, as videos.
    """
    settings = load_recipe(recipe, overrides)
    _check(ranks, {"--memory": memory, "--host-memory": host_memory}, step, out)
    family = family_of(settings)
    draws = draws_of(settings, family, Ranks())
    if step is None:
        return _forecast(settings, family, draws, ranks, memory, host_memory)
    run = Run(Path(settings.output))
    note_unknown_exclusions(draws)
    attempts = replaced_attempts(run.damage.read())
    drawn = [draws.at(step, slot, attempts.get((step, slot), 0)) for slot in range(settings.train.batch)]
    clips = [draw.example.clip for draw in drawn]
    logged = next((line for line in run.metrics.read() if line["step"] == step), {})
    if logged and logged["samples"] != clips:
        warn(f"Step {step} was trained on other clips than these: the data or the recipe has changed since.")
        logged = {}
    losses = dict(
        enumerate(logged.get("sample_losses", ()) if trained_alike(settings, run, draws.corpus, step) else ())
    )
    if out:
        for slot, draw in enumerate(drawn):
            _write(draw, Path(out), f"{slot:04d}")
    samples = [_describe(draw, slot, losses.get(slot)) for slot, draw in enumerate(drawn)]
    return {"step": step, "task": drawn[0].example.spec.task, "samples": samples}


def show(result: MemoryPlan | StepPlan) -> str:
    return _show_step(cast(StepPlan, result)) if "step" in result else _show_forecast(result)


def _show_step(result: StepPlan) -> str:
    return "\n".join([f"Step {result['step']}: {result['task']}", *map(_show_sample, result["samples"])])


def _show_sample(sample: PlannedSample) -> str:
    line = "{slot:>4}  {id}  frames {start}+{frames} at {width}×{height}  sigma {sigma:.3f}".format(**sample)
    loss = "" if sample["loss"] is None else f"  loss {sample['loss']:.4g}"
    return f"{line}{loss}  {sample['caption']!r}" + "  (a substitute)" * sample["substitute"]


def _check(ranks: int, sizes: Mapping[str, float | None], step: int | None, out: str | Path | None) -> None:
    if step is not None and not 1 <= step <= _LAST_STEP:
        raise InputError(f"--step is {step}, but steps are counted from 1 to {_LAST_STEP:,}.")
    if ranks < 1:
        raise InputError(f"--ranks is {ranks}, but a run needs at least 1.")
    for flag, size in sizes.items():
        if size is not None and not 0 < size < _MOST_GIB:
            raise InputError(f"{flag} is {size:g}, which is no memory's size; give it in GiB, such as 24.")
        if size is not None and step is not None:
            raise InputError(f"--step shows a step's draws and {flag} asks for a forecast; give one of them.")
    if step is None and out:
        raise InputError("--out writes the samples of one step; say which with --step.")


def _forecast(
    recipe: Recipe, family: Family, draws: Draws, ranks: int, memory: float | None, host_memory: float | None
) -> MemoryPlan:
    recipe.parallel.check(ranks, family.heads)
    check_methods(recipe, ranks)

    from kinoloom.engine.forecast.advice import Limits, propose
    from kinoloom.engine.forecast.demands import Demands
    from kinoloom.engine.forecast.job import JobSettings
    from kinoloom.engine.forecast.phases import JobForecaster
    from kinoloom.engine.parallel.world import default_device

    here = Machine.of(default_device())
    host = round(host_memory * GIB) if host_memory else here.host_bytes
    machine = Machine(host // min(ranks, _RANKS_ON_A_HOST), math.ceil(memory * GIB) if memory else here.gpu_bytes)
    recipe, family = settle(recipe, family, draws, machine)
    forecaster = JobForecaster(Demands.of(recipe, family, draws), recipe.train.precision, machine, ranks)

    def phases(settings: JobSettings) -> dict[str, PhaseMemory]:
        return {phase: cast(PhaseMemory, asdict(usage)) for phase, usage in forecaster.phases(settings).items()}

    peak = forecaster.step.peak(recipe.train, recipe.parallel)
    result: dict[str, Any] = {
        "bucket": str(forecaster.demands.step),
        "tokens": forecaster.demands.step.tokens,
        "ranks": ranks,
        "precision": str(forecaster.step.dtype).removeprefix("torch."),
        "peak_memory_bytes": peak.total,
        "parts": asdict(peak),
        "vae_tile": recipe.model.tile or 0,
        "phases": phases(recipe),
    }
    asked = {name: size for name, size in {"memory": memory, "host_memory": host_memory}.items() if size}
    if not asked:
        return cast(MemoryPlan, result)
    limits = Limits.of(machine) if host_memory else Limits(Limits.of(machine).gpu)  # the GPU may be another host's
    found = propose(forecaster, recipe, limits)
    proposal = found and {
        "overrides": found.overrides,
        "lossy": found.lossy,
        "peak_memory_bytes": forecaster.step.peak(found.recipe.train, found.recipe.parallel).total,
        "phases": phases(found.recipe),
    }
    fits = all(map(limits.admit, forecaster.phases(recipe).values()))
    return cast(MemoryPlan, result | asked | {"fits": fits, "proposal": proposal})


def _show_forecast(result: MemoryPlan) -> str:
    peak, ranks = _gib(result["peak_memory_bytes"]), count(result["ranks"], "rank")
    lines = [
        f"Largest bucket: {result['bucket']}",
        f"A step's tensors on {ranks} in {result['precision']}: {peak}{' each' * (result['ranks'] > 1)}",
        *(f"  {part:12}{_gib(size):>11}" for part, size in cast(Mapping[str, int], result["parts"]).items()),
        *[f"The VAE runs in tiles of {result['vae_tile']}."] * bool(result["vae_tile"]),
        *_show_phases(result["phases"]),
    ]
    if "fits" in result:
        parts = {"a GPU": result.get("memory"), "a host": result.get("host_memory")}
        machine = " and ".join(f"{part} of {size:g} GiB" for part, size in parts.items() if size)
        lines.append(f"This {'fits' if result['fits'] else 'does not fit'} {machine}.")
        if not (proposal := result["proposal"]):
            lines.append("No settings fit; use more ranks, a [lora], fewer frames or a lower resolution.")
        elif proposal["overrides"]:
            lines += _show_phases(proposal["phases"], "Proposed")
            lines += [f"{key} changes the results slightly." for key in proposal["lossy"]]
            lines.append(f"The fastest settings that fit: {' '.join(proposal['overrides'])}")
    return "\n".join(lines)


def _show_phases(phases: dict[str, PhaseMemory], title: str = "Phase") -> list[str]:
    rows = [(f"  {phase}", _gib(each["gpu_bytes"]), _gib(each["host_bytes"])) for phase, each in phases.items()]
    return [f"{name:14}{gpu:>11}{host:>11}" for name, gpu, host in [(title, "GPU", "Host"), *rows]]


def _gib(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size else "-"


def _describe(draw: Draw, slot: int, loss: float | None) -> PlannedSample:
    spec, target = draw.example.spec, draw.example.targets[0]
    return {
        "slot": slot,
        "id": draw.example.clip,
        "path": target.stream.location,
        "start": target.frames[0],
        "frames": spec.frames,
        "width": spec.size[0],
        "height": spec.size[1],
        "fps": float(spec.fps),
        "caption": spec.captions[0],
        "conditions": [condition.name for condition in spec.conditions],
        "sigma": draw.sigma,
        "substitute": draw.attempt > 0,
        "loss": loss,
    }


def _write(draw: Draw, folder: Path, stem: str) -> None:
    spec = draw.example.spec
    inputs = {f"{stem}-{condition.name}-{condition.at}": condition.slices for condition in spec.conditions}
    for name, slices in {stem: draw.example.targets, **inputs}.items():
        write_video(folder / legal_name(f"{name}.mp4"), np.concatenate(decode(slices), axis=2), spec.fps)
