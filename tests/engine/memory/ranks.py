"""Takes a few steps with each option, alone or under torchrun, and saves the losses and the state in a folder."""

import sys
from pathlib import Path

import torch

from benchmarks.models import make_trainer
from kinoloom.engine.forecast.memory_check import check_step_memory
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import join
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.io.tensors.distributed import start_saving, wait_for
from tests.engine.memory.networks import LORA, rank_batch_of, workload_of

CASES = {
    "fp8": (LORA, {"fp8": True, "checkpointing": "attention"}),
    "nf4": (LORA, {"nf4": True, "checkpointing": "full"}),
    "8bit": (None, {"optimizer": "adamw8bit", "checkpointing": "offload"}),
}

if __name__ == "__main__":
    with join(ParallelSettings()) as world:
        for name, (lora, train) in CASES.items():
            workload = workload_of(lora=lora)
            trainer = make_trainer(workload, batch=2, learning_rate=1e-3, **train)
            check_step_memory(trainer, workload)
            own = rank_batch_of(workload, trainer).samples[world.rank :: world.size]
            outcomes = [trainer.step(step, RankBatch(own, own[0], len(own))) for step in (1, 2, 3)]
            wait_for(start_saving(trainer.state(), f"{sys.argv[1]}/{name}", world.background)[0])
            if world.rank == 0:
                torch.save([each.loss for each in outcomes], Path(sys.argv[1], f"{name}.pt"))
