"""Trying the largest bucket before the first step, so that a lack of memory shows at once."""

import torch

from kinoloom.errors import InputError
from kinoloom.forecast.advice import remedies
from kinoloom.forecast.workload import Workload
from kinoloom.training.trainer import Share, Trainer


def rehearse(trainer: Trainer, workload: Workload) -> None:
    """Every rank calls this. The gradients are thrown away, and no weight, draw or log changes."""
    settings, world = trainer.settings, trainer.world
    samples, passes = settings.micro_batches(world.data_size)
    passes = min(passes, 2)  # from the second on, a pass begins with all gradients in memory
    sample = workload.sample(trainer.network)
    try:
        trainer.backward(0, Share([sample] * samples * passes, sample, passes))
    except torch.OutOfMemoryError:
        options = remedies(settings, adapter=bool(workload.lora), ranks=world.size)
        raise InputError(
            f"The largest bucket ({workload}) does not fit in this device's memory. Try {'; '.join(options)}. "
            f"`kinoloom plan RECIPE --ranks {world.size} --memory GB` finds the fastest settings that fit."
        ) from None
    finally:
        trainer.network.zero_grad()
