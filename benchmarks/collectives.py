"""The time of a sharded step's collectives, and how much is exposed: `torchrun ... -m benchmarks.collectives`.

For each layout, rank 0 profiles a step of two micro-batches with Muon, after one to warm up. GPUs take 8 blocks of
Wan 14B at 832×480×81 over NCCL. CPUs take a narrow model over gloo, where FSDP overlaps nothing.
"""

import argparse
import gc
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.exposure import OPTIMIZER, Exposure, exposure_of
from benchmarks.models import make_trainer
from benchmarks.timing import lora_workload
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World, join
from kinoloom.engine.training.trainer import RankBatch

_MICRO_BATCHES = 2
_NARROW = {"num_attention_heads": 4, "attention_head_dim": 64, "ffn_dim": 1024, "text_dim": 64, "num_layers": 4}


def layouts(ranks: int, heads: int) -> list[ParallelSettings]:
    """FSDP, replication, HSDP, and Ulysses on up to 4 ranks with its heads in one group and in several."""
    shards = dict.fromkeys([ranks, 1, ranks // 2 if ranks % 2 == 0 else 1])
    sequence = max(size for size in (1, 2, 4) if ranks % size == heads % size == 0)
    groups = [count for count in (1, 2, 5) if sequence > 1 and count <= heads // sequence]
    return [ParallelSettings(shard=each) for each in shards] + [
        ParallelSettings(sequence=sequence, head_groups=each) for each in groups
    ]


def measure(workload: Workload, device: torch.device, parallel: ParallelSettings) -> Exposure:
    trainer = make_trainer(workload, str(device), parallel, optimizer="muon", checkpointing="attention")
    trainer.adopt(trainer.settings.replace(batch=_MICRO_BATCHES * trainer.world.data_size))
    trainer.optimizer.step = torch.profiler.record_function(OPTIMIZER)(trainer.optimizer.step)
    sample = workload.sample(trainer.network)
    batch = RankBatch([sample] * _MICRO_BATCHES, sample, _MICRO_BATCHES)
    trainer.step(1, batch)
    trainer.world.gather(None)
    return exposure_of(lambda: trainer.step(2, batch), device)


def gather_seconds(world: World, rounds: int = 20) -> float:
    """The time of one all-gather of a small Python object, which goes from host to host."""
    world.gather(None)
    began = time.perf_counter()
    for _ in range(rounds):
        world.gather(world.rank)
    return (time.perf_counter() - began) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="train all weights, and not a LoRA")
    options = parser.parse_args()
    with join(ParallelSettings()) as world, tempfile.TemporaryDirectory() as folder:
        if world.size == 1:
            parser.error("this needs several ranks; run it as `torchrun --nproc-per-node 2 -m benchmarks.collectives`")
        if world.device.type == "cuda":
            workload = lora_workload("wan", Path(folder), (832, 480), 81, num_layers=8)
        else:
            workload = lora_workload("wan", Path(folder), (256, 256), 5, **_NARROW)
        workload = replace(workload, lora=None) if options.full else workload
        say = partial(print, flush=True) if world.rank == 0 else lambda text: None
        say(f"{world.size} ranks over {torch.distributed.get_backend()}, torch {torch.__version__}, {workload}")
        for parallel in layouts(world.size, workload.family.heads):
            say(f"\nparallel = {parallel.explicit()}\n{measure(workload, world.device, parallel)}")
            gc.collect()  # FSDP's cycles would keep the network on the GPU
        say(f"\nBetween two steps the hosts exchange objects three times: {3 * gather_seconds(world):.4f} s, exposed")


if __name__ == "__main__":
    main()
