"""Trying the largest bucket before the first step, so that a lack of memory shows at once."""

from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.engine.forecast.advice import remedies
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.training.trainer import RankBatch, Trainer


def check_step_memory(trainer: Trainer, workload: Workload) -> None:
    """Run forward and backward on the largest bucket, on every rank. No weight, gradient, draw or log is changed."""
    settings, world = trainer.settings, trainer.world
    samples, micro_batches = settings.micro_batches(world.data_size)
    micro_batches = min(micro_batches, 2)  # from the second on, a micro-batch begins with all gradients in memory
    sample = workload.sample(trainer.network)
    remedy = "; ".join(remedies(settings, adapter=bool(workload.lora), ranks=world.size))
    try:
        with naming_exhaustion("step", detail=f"on the largest bucket ({workload})", remedy=remedy, error=InputError):
            trainer.backward(0, RankBatch([sample] * samples * micro_batches, sample, micro_batches))
    finally:
        trainer.network.zero_grad()
