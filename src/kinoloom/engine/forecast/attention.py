"""Choosing the attention kernel before a run's first step."""

import torch

from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.families import kernel_timing, kernels, trials
from kinoloom.io.console import warn


def choose_attention(settings: TrainSettings, workload: Workload, world: World, dtype: torch.dtype) -> None:
    """Act on `train.attention`. Kernels are timed on the costliest call of the largest bucket."""
    device = world.device
    kernels.use(None)
    if settings.attention == "auto":
        return
    if settings.attention != "timed":
        kernel_timing.use_named(settings.attention, device, dtype)
    elif kernels.present(device, dtype):
        kernel_timing.use_fastest(trace(workload, dtype, "none", 1, world.sequence.size).attention, device, dtype)
    else:
        warn("train.attention has no effect, as only a GPU in bfloat16 has kernels to choose from; remove the key.")
        return
    trials.try_kernels(device, dtype)
