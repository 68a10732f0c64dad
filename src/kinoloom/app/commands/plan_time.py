"""The time that `kinoloom plan` forecasts: on a named GPU, or on this machine."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import cast

from kinoloom.app.recipe import Recipe
from kinoloom.app.results import PlannedTime
from kinoloom.app.runs.timeline import Timeline
from kinoloom.core.gpus import Gpu
from kinoloom.engine.cache.sizing import sampled_encodes
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.duration import Work, estimate, shaped, steps_by_shape
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.forecast.refusal import refuse_what_cannot_fit
from kinoloom.engine.forecast.stopwatch import measure
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.world import default_device
from kinoloom.engine.sampling.prompts import validation_requests
from kinoloom.families.base import EncodeRequest
from kinoloom.io.console import say
from kinoloom.tools.evaluation.examples import fixed_examples

Jobs = Mapping[int, tuple[JobForecaster, Recipe]]
"""The stages to come, by their first step."""


def forecast_time(timeline: Timeline, jobs: Jobs, gpu: Gpu | None) -> PlannedTime:
    """The time of the steps that remain, estimated for `gpu`, or without one measured here."""
    forecaster, recipe = jobs[timeline.largest.first_step]
    work, largest = _work(timeline, jobs), forecaster.demands.step
    if gpu:
        found = estimate(work, recipe, largest, len(forecaster.step.network.blocks()), gpu, forecaster.ranks)
    else:
        draws = timeline.draws_of(timeline.largest)
        refuse_what_cannot_fit(recipe, largest.family, draws, forecaster.machine, 1, ["cache", "train"])
        say("Loading the weights, to time a few encodes and steps")
        found = measure(work, recipe, largest, default_device())
    steps = max(timeline.steps - timeline.done, 0)
    return cast(PlannedTime, {"gpu": gpu.name if gpu else None, "steps": steps} | asdict(found))


def _work(timeline: Timeline, jobs: Jobs) -> Work:
    encodes, steps = dict[str, tuple[EncodeRequest, float]](), []
    for first_step, (forecaster, recipe) in jobs.items():
        draws, whole = timeline.draws.of(first_step), timeline.steps_of(first_step)
        remaining = range(max(whole.start, timeline.done + 1), whole.stop)
        steps.append((recipe.train, steps_by_shape(forecaster.demands.step, draws, remaining)))
        for source in (each for each in draws.sources if not each.settings.rests):
            encodes |= sampled_encodes(forecaster.family, draws.settings, source, repr)  # stages may share entries
    forecaster, recipe = jobs[max(jobs)]
    return Work(list(encodes.values()), steps, _passes(timeline, recipe, forecaster.demands))


def _passes(timeline: Timeline, recipe: Recipe, demands: Demands) -> Counter[Workload]:
    """The forward passes of the validation videos and held-out losses to come."""

    def rounds(every: int) -> int:
        return math.ceil(timeline.steps / every) - timeline.done // every if timeline.done < timeline.steps else 0

    validation, held_out, corpus = recipe.validation, recipe.eval, timeline.final.corpus
    sampling = validation.over(recipe.suited_to(demands.step.family).sampling)
    videos = len(validation_requests(validation)) * (
        rounds(validation.every) + (validation.at_start and not timeline.done)
    )
    passes = Counter({demands.validation: videos * sampling.steps * (1 + sampling.guided)})
    every = held_out.every or recipe.train.in_steps(timeline.final.epoch_steps).save_every
    for example in fixed_examples(corpus, corpus.held_out(), held_out.window_count, held_out.seed):
        passes[shaped(demands.step, example.spec)] += rounds(every) * len(held_out.sigmas)
    return +passes
