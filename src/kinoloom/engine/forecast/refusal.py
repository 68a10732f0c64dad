"""Refusing a job that cannot fit this machine, before any weights load."""

from collections.abc import Collection, Iterator, Mapping

from torch import nn

from kinoloom.core.errors import InputError
from kinoloom.core.machine import GIB, Machine
from kinoloom.data.plan.draws import Draws
from kinoloom.engine.forecast.advice import Limits, Proposal, propose
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.phases import PROCESS_BYTES, JobForecaster, Phase, Usage
from kinoloom.engine.sampling.shape import Shape
from kinoloom.engine.weights.loading import empty_network
from kinoloom.families.base import Family
from kinoloom.families.tiling import codec_bytes
from kinoloom.io.console import warn


def refuse_what_cannot_fit(
    recipe: JobSettings,
    family: Family,
    data: Draws | Shape,
    machine: Machine,
    ranks: int,
    phases: Collection[Phase],
    *,
    resumed: bool = False,
) -> None:
    """Raise `InputError` if one of `phases` needs more memory than there is, and warn if it leaves little to spare.

    `data` is what a run draws from, or the shape of the videos to generate. A `resumed` run is offered only
    settings that leave its results as they are.
    """
    if not recipe.train.check_memory or not (forecaster := crowded_job(recipe, family, data, machine, ranks, phases)):
        return
    usages, comfortable, whole = forecaster.phases(recipe, phases), Limits.of(machine), Limits.of(machine, share=1)
    remedy = _remedy(propose(forecaster, recipe, comfortable, phases, exact=resumed), recipe, phases, resumed)
    if faults := list(_faults(usages, whole, whole)):
        raise InputError(f"{' '.join(faults)} {remedy} To go on regardless, add train.check_memory=false.")
    warn(f"{' '.join(_faults(usages, comfortable, whole))} That leaves little to spare. {remedy}")


def crowded_job(
    recipe: JobSettings, family: Family, data: Draws | Shape, machine: Machine, ranks: int, phases: Collection[Phase]
) -> JobForecaster | None:
    """The job's forecaster, unless all of `phases` fit with room to spare."""
    demands, limits = Demands.of(recipe, family, data), Limits.of(machine)
    needs_network = set(phases) != {"cache"}
    if needs_network and rough_bound(recipe, demands) <= min(limits.gpu, limits.host):
        return None
    forecaster = JobForecaster(demands, recipe.train.precision, machine, ranks)
    return None if all(map(limits.admit, forecaster.phases(recipe, phases).values())) else forecaster


def _faults(usages: Mapping[Phase, Usage], limits: Limits, whole: Limits) -> Iterator[str]:
    """A sentence for each phase and memory that is over `limits`."""
    for phase, usage in usages.items():
        memories = ("GPU", usage.gpu_bytes, limits.gpu, whole.gpu), ("host", usage.host_bytes, limits.host, whole.host)
        for memory, needed, limit, there in memories:
            if needed > limit:
                yield f"The {phase} phase needs {needed / GIB:.1f} GiB of {memory} memory, of {there / GIB:.1f} GiB."


def _remedy(found: Proposal | None, recipe: JobSettings, phases: Collection[Phase], resumed: bool) -> str:
    if not found:
        if resumed:
            return "No settings that this run may change will fit; resume it on a larger machine, or on more ranks."
        more = "more ranks, " + "a [lora] table, " * (not recipe.lora) if "train" in phases else ""
        return f"No settings fit; use {more}fewer frames or a lower resolution."
    lossy = f", of which {' and '.join(found.lossy)} will change the results" if found.lossy else ""
    return f"It fits with {' '.join(found.overrides)}{lossy}."


def rough_bound(recipe: JobSettings, demands: Demands) -> int:
    """A loose upper bound on any phase's memory, known in milliseconds. It spares a small model the trace."""
    family = demands.step.family
    network = empty_network(family)
    parameters = sum(weight.numel() for weight in network.parameters()) + sum(family.encoder_sizes().values())
    outputs = sum(layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear))
    video = max(demands.step, demands.validation, key=lambda each: each.tokens)
    activations = 32 * outputs * video.tokens * recipe.train.micro_batch
    codec = codec_bytes(family, video.size, video.frames, 0, "float32", decode=True)
    pixels = 4 * (recipe.cache.worker_count + 1) * demands.decode_bytes
    return 2 * PROCESS_BYTES + 48 * parameters + activations + codec + pixels
