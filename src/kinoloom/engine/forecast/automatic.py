"""`train.checkpointing = "auto"`: the fastest activation checkpointing that a run's machine has room for."""

from collections.abc import Sequence

from kinoloom.engine.forecast.advice import Limits, Search, changed
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.forecast.refusal import rough_bound
from kinoloom.engine.memory.checkpointing import LEVELS, Level

_GPU_SHARE = 0.8
"""The share of a GPU that speed may fill unasked. The forecast of a step has been as much as 12% too low."""
_HOST_SHARE = 0.5
"""The same without a GPU, where other programs share the memory."""


def choose_checkpointing(stages: Sequence[tuple[JobForecaster, JobSettings]], limits: Limits) -> dict[str, Level | int]:
    """The `[train]` values that take the place of "auto", which serve all of a run's stages. Otherwise none.

    Activations are offloaded only where they would not fit `limits` without.
    """
    train = stages[0][1].train
    if train.checkpointing != "auto":
        return {}
    if train.faster_blocks or not train.check_memory:
        return {"checkpointing": train.level, "faster_blocks": train.faster_blocks}
    fastest = (_fastest(forecaster, recipe, limits) for forecaster, recipe in stages)
    level, faster_blocks = max(fastest, key=lambda each: (LEVELS.index(each[0]), -each[1]))
    return {"checkpointing": level, "faster_blocks": faster_blocks}


def _fastest(forecaster: JobForecaster, recipe: JobSettings, limits: Limits) -> tuple[Level, int]:
    """One stage's level, and how many of its blocks can take the next faster one."""
    machine = forecaster.machine
    spare = Limits(Limits.of(machine, _GPU_SHARE).gpu) if machine.gpu_bytes else Limits.of(machine, _HOST_SHARE)
    levels: Sequence[Level] = ("full",) if recipe.train.swap_blocks else ("none", "attention", "full")
    if rough_bound(recipe, forecaster.demands) <= min(spare.gpu, spare.host):
        return levels[0], 0
    roomy, tight = (Search(forecaster, each, ["train"]) for each in (spare, limits))
    at = {level: changed(recipe, {"train.checkpointing": level}) for level in LEVELS}
    level = next((each for each in levels if roomy.fits(at[each])), None)
    if not level:
        if tight.fits(at["full"]) or not tight.fits(at["offload"]):
            return "full", 0
        level = "offload"
    return level, roomy.spending_the_rest(at[level])["train.faster_blocks"]
