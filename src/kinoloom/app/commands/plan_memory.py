"""The forecast of `kinoloom plan`: the memory of every phase, in the stage of a run that needs most."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, cast

from kinoloom.app.commands.plan_time import forecast_time
from kinoloom.app.recipe import Recipe
from kinoloom.app.results import MemoryPlan, PhaseMemory, PlannedStage
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.timeline import Timeline, most_tokens
from kinoloom.core.gpus import Gpu
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.forecast.advice import Limits, Proposal, propose
from kinoloom.engine.forecast.automatic import choose_checkpointing
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.phases import JobForecaster, Usage
from kinoloom.engine.parallel.world import default_device

_RANKS_ON_A_HOST = 8


class _Job(NamedTuple):
    """A stage, as its forecast sees it."""

    forecaster: JobForecaster
    recipe: Recipe

    @property
    def peak_bytes(self) -> int:
        return self.forecaster.step.peak(self.recipe.train, self.recipe.parallel).total

    def with_train(self, values: Mapping[str, Any]) -> "_Job":
        return _Job(self.forecaster, self.recipe.replace(train=self.recipe.train.replace(**values)))

    def under(self, proposal: Proposal) -> "_Job":
        """This stage with the changes that were proposed for another."""
        keys = (key.removeprefix("train.") for key in proposal.changes if key.startswith("train."))
        train = self.recipe.train.replace(**{key: getattr(proposal.recipe.train, key) for key in keys})
        return _Job(self.forecaster, cast(Recipe, proposal.recipe).replace(train=train, data=self.recipe.data))


def forecast(
    recipe: Recipe,
    timeline: Timeline,
    ranks: int,
    memory: float | None,
    host_memory: float | None,
    gpu: Gpu | None,
    measure: bool,
) -> MemoryPlan:
    here = Machine.of(default_device())
    host = round(host_memory * GIB) if host_memory else here.host_bytes
    machine = Machine(host // min(ranks, _RANKS_ON_A_HOST), math.ceil(memory * GIB) if memory else here.gpu_bytes)
    recipe, family = settle(recipe, timeline.family, timeline.draws_of(timeline.largest), machine)
    by_step = {}
    for stage in timeline.ahead:
        own = stage.within(recipe)
        demands = Demands.of(own, family, timeline.draws_of(stage))
        by_step[stage.first_step] = _Job(JobForecaster(demands, recipe.train.precision, machine, ranks), own)
    limits = Limits.of(machine) if host_memory or not memory else Limits(Limits.of(machine).gpu)  # of another host
    chosen = choose_checkpointing(list(by_step.values()), limits)
    by_step = {step: job.with_train(chosen) for step, job in by_step.items()}
    jobs = sorted(by_step.values(), key=lambda job: -job.peak_bytes)
    forecaster, largest = jobs[0]
    peak, usages = forecaster.step.peak(largest.train, largest.parallel), _most(jobs)
    result: dict[str, Any] = {
        "bucket": str(forecaster.demands.step),
        "tokens": forecaster.demands.step.tokens,
        "ranks": ranks,
        "precision": str(forecaster.step.dtype).removeprefix("torch."),
        "peak_memory_bytes": peak.total,
        "parts": asdict(peak),
        "vae_tile": recipe.model.tile or 0,
        "chosen": [f"train.{key}={value}" for key, value in chosen.items()],
        "phases": _plain(usages),
        "stages": list(_stages(timeline, by_step)),
    }
    if gpu or measure:
        result["time"] = forecast_time(timeline, by_step, gpu)
    asked = {name: size for name, size in {"memory": memory, "host_memory": host_memory}.items() if size}
    if not asked:
        return cast(MemoryPlan, result)
    fits = all(map(limits.admit, usages.values()))
    as_given = [job.with_train({key: getattr(recipe.train, key) for key in chosen}) for job in jobs]
    return cast(MemoryPlan, result | asked | {"fits": fits, "proposal": _proposal(recipe, as_given, limits)})


def _most(jobs: Sequence[_Job]) -> dict[str, Usage]:
    """What each phase needs in the stage where it needs most."""
    usages = [job.forecaster.phases(job.recipe) for job in jobs]
    return {
        phase: Usage(max(each[phase].gpu_bytes for each in usages), max(each[phase].host_bytes for each in usages))
        for phase in usages[0]
    }


def _plain(usages: Mapping[str, Usage]) -> dict[str, PhaseMemory]:
    return {phase: cast(PhaseMemory, asdict(usage)) for phase, usage in usages.items()}


def _proposal(recipe: Recipe, jobs: Sequence[_Job], limits: Limits) -> dict[str, Any] | None:
    """The fastest settings for the largest stage that every other fits too, or else those for the next largest."""
    for job in jobs:
        if not (found := propose(job.forecaster, job.recipe, limits)):
            return None
        for proposal in (found, _one_at_a_time(found)):  # a stage of short samples may run too many at once
            changed = [each.under(proposal) for each in jobs]
            if all(map(limits.admit, (usages := _most(changed)).values())):
                return {
                    "overrides": [*proposal.overrides, *_stage_overrides(recipe, proposal)],
                    "lossy": proposal.lossy,
                    "peak_memory_bytes": max(each.peak_bytes for each in changed),
                    "phases": _plain(usages),
                }
    return None


def _one_at_a_time(proposal: Proposal) -> Proposal:
    recipe = proposal.recipe.replace(train=proposal.recipe.train.replace(micro_batch=1))
    return Proposal(recipe, proposal.changes | {"train.micro_batch": 1})


def _stage_overrides(recipe: Recipe, proposal: Proposal) -> Iterator[str]:
    """Overrides for the stages that set a proposed key themselves, and so would undo the proposal."""
    proposed = dict(zip(proposal.changes, proposal.overrides, strict=True))
    for place, stage in enumerate(recipe.stages):
        for number, key in enumerate(each.partition("=")[0] for each in stage.set):
            if key in proposed:
                yield f"stages.{place}.set.{number}={proposed[key]}"


def _stages(timeline: Timeline, jobs: Mapping[int, _Job]) -> Iterator[PlannedStage]:
    for record, draws in zip(timeline.records, timeline.draws.stages, strict=True):
        job = jobs.get(record.first_step)
        yield {
            "first_step": record.first_step,
            "last_step": timeline.steps_of(record.first_step).stop - 1,
            "amended": record.amended,
            "changes": record.changes,
            "batch": draws.settings.batch,
            "windows": draws.corpus.window_count,
            "tokens": most_tokens(draws),
            "peak_memory_bytes": job.peak_bytes if job else None,
        }
