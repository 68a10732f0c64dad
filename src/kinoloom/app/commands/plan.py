"""`kinoloom plan`"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast, overload

import numpy as np

from kinoloom.app.commands.common import family_of, note_unknown_exclusions, steering_of
from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.recipe.methods import check_methods
from kinoloom.app.results import MemoryPlan, PhaseMemory, PlannedSample, PlannedStage, PlannedTime, StepPlan
from kinoloom.app.runs.fingerprint import trained_alike
from kinoloom.app.runs.ignoring import ignoring_changes
from kinoloom.app.runs.kept_index import where_it_is
from kinoloom.app.runs.timeline import Timeline
from kinoloom.core.errors import InputError
from kinoloom.core.files import legal_name
from kinoloom.core.gpus import gpu_named
from kinoloom.core.machine import GIB
from kinoloom.core.workers import Ranks
from kinoloom.data.decode import decode
from kinoloom.data.plan.draws import Draw, replaced_attempts
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import count, warn
from kinoloom.io.media import write_video

_LAST_STEP = 10**15
_MOST_GIB = 10**9


@overload
def plan(
    recipe: RecipeLike,
    *overrides: str,
    ranks: int = 1,
    memory: float | None = None,
    host_memory: float | None = None,
    gpu: str | None = None,
    measure: bool = False,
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
    gpu: str | None = None,
    measure: bool = False,
    step: int | None = None,
    out: str | Path | None = None,
) -> MemoryPlan | StepPlan:
    """Forecast the memory of every phase and the time of a run, or show the samples of a step.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        ranks: How many ranks the forecast is for.
        memory: The GPU's memory in GiB, such as 24 for a 24 GB GPU. The fastest settings that fit are proposed.
        host_memory: The host's memory in GiB, which up to 8 ranks share. The proposed settings fit it too.
        gpu: Estimate the time on this GPU, such as H100 or 4090. Its memory is the default of `memory`.
        measure: Time a few encodes and steps on this machine, to forecast the run's. Only this loads weights.
        step: Show the samples of this step, counted from 1, and no forecast.
        out: A folder to write the step's samples and their inputs to, as videos.
    """
    settings = ignoring_changes(load_recipe(recipe, overrides))
    _check(ranks, {"--memory": memory, "--host-memory": host_memory}, step, out)
    _check_timing(gpu, measure, {"--ranks": ranks > 1, "--memory": memory, "--host-memory": host_memory}, step)
    named = None if gpu is None else gpu_named(gpu)
    family = family_of(settings)
    if step is not None:  # the run may yet be made that long
        length = settings.train.replace(steps=_LAST_STEP, epochs=None)
        return _replay(settings, steering_of(settings.replace(train=length), family, Ranks()).timeline(), step, out)
    timeline = steering_of(settings, family, Ranks()).timeline()
    settings.parallel.check(ranks, family.heads)
    for stage in timeline.own:
        check_methods(stage.recipe, ranks)

    from kinoloom.app.commands.plan_memory import forecast

    return forecast(
        settings, timeline, ranks, memory or (named.memory_gib if named else None), host_memory, named, measure
    )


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


def _check_timing(gpu: str | None, measure: bool, elsewhere: Mapping[str, object], step: int | None) -> None:
    if step is not None and (gpu or measure):
        flag = "--gpu" if gpu else "--measure"
        raise InputError(f"--step shows a step's draws and {flag} asks for a forecast; give one of them.")
    if measure and (flags := [flag for flag, given in {"--gpu": gpu, **elsewhere}.items() if given]):
        raise InputError(f"--measure times one rank of this machine; leave out {' and '.join(flags)}.")


def _replay(recipe: Recipe, timeline: Timeline, step: int, out: str | Path | None) -> StepPlan:
    run, draws = Run.at(recipe.output), timeline.draws.of(step)
    stage = timeline.stage_at(step)
    if step < stage.first_step:
        draws = draws.over(where_it_is(draws.corpus, stage.corpus, renamed=bool(out)))
    note_unknown_exclusions(draws)
    attempts = replaced_attempts(run.damage.read() if step <= timeline.last_step_as_recorded() else [])
    drawn = [draws.at(step, slot, attempts.get((step, slot), 0)) for slot in range(draws.settings.batch)]
    run.fetch_log()
    logged = run.metrics.at(step) or {}
    if logged and logged["samples"] != [draw.example.clip for draw in drawn]:
        warn(f"Step {step} was trained on other clips than these: the data or the recipe has changed since.")
        logged = {}
    alike = step < stage.first_step or trained_alike(stage.recipe, run, stage.corpus, step)
    losses = dict(enumerate(logged.get("sample_losses", ()) if alike else ()))
    if out:
        for slot, draw in enumerate(drawn):
            _write(draw, Path(out), f"{slot:04d}")
    samples = [_describe(draw, slot, losses.get(slot)) for slot, draw in enumerate(drawn)]
    return {"step": step, "task": drawn[0].example.spec.task, "samples": samples}


def _show_stages(stages: list[PlannedStage]) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        peak = f", {_gib(stage['peak_memory_bytes'])}" if stage["peak_memory_bytes"] else ""
        steps = f"steps {stage['first_step']:,} to {stage['last_step']:,}"
        if stage["last_step"] < stage["first_step"]:
            steps = f"from step {stage['first_step']:,}"
        yield (
            f"Stage {number}, {steps}{', amended' * stage['amended']}: {count(stage['windows'], 'window')} at batch "
            f"{stage['batch']}, up to {count(stage['tokens'], 'token')}{peak}"
        )
        yield from (f"  {change}" for change in stage["changes"])


def _show_forecast(result: MemoryPlan) -> str:
    peak, ranks = _gib(result["peak_memory_bytes"]), count(result["ranks"], "rank")
    lines = [
        *(_show_stages(result["stages"]) if len(result["stages"]) > 1 else ()),
        f"Largest bucket: {result['bucket']}",
        f"A step's tensors on {ranks} in {result['precision']}: {peak}{' each' * (result['ranks'] > 1)}",
        *(f"  {part:12}{_gib(size):>11}" for part, size in cast(Mapping[str, int], result["parts"]).items()),
        *[f"The VAE runs in tiles of {result['vae_tile']}."] * bool(result["vae_tile"]),
        *[f"Chosen for that machine: {' '.join(result['chosen'])}"] * bool(result["chosen"]),
        *_show_phases(result["phases"]),
        *(_show_time(result["time"], result["ranks"]) if "time" in result else ()),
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


def _show_time(time: PlannedTime, ranks: int) -> Iterator[str]:
    if time["gpu"]:
        yield f"Time on {ranks} {time['gpu']}, an estimate from FLOPs and what an H100 reached:"
    else:
        yield "Time on this machine, from a short measurement:"
    steps, seconds = time["steps"], time["train_seconds"]
    pace = f"  {count(steps, 'step')} of {seconds / steps:,.2f} s" if steps else ""
    yield f"  {'cache':12}{_duration(time['cache_seconds']):>11}  if it is empty"
    yield f"  {'train':12}{_duration(seconds):>11}{pace}"
    if time["validation_seconds"]:
        yield f"  {'validation':12}{_duration(time['validation_seconds']):>11}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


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
