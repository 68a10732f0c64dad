"""The memory forecast beside the peak that torch's allocator reports: `python -m benchmarks.forecast`.

The model is HunyuanVideo-1.5 at width 256 with 6 blocks, in float32. Under `torchrun --nproc-per-node 2` it gives
the first rank's peak, with the weights sharded.
"""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmarks.common import peak_bytes
from benchmarks.models import make_trainer, random_model, stepper
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import join
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.settings import LoraSettings

FRAMES = 1, 9, 37
CASES = (None, "none"), (None, "full"), (LoraSettings(), "attention")


def train(workload: Workload, level: str, ranks: int) -> None:
    stepper(workload, make_trainer(workload, checkpointing=level, batch=ranks))()


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, join(ParallelSettings()) as world:
        show = partial(print, flush=True) if world.rank == 0 else str
        show(f"\n{'Memory':24}{'Tokens':>8}{'Forecast MB':>14}{'Measured MB':>14}{'Ratio':>8}")
        family = random_model("hunyuan15", Path(folder), num_attention_heads=2, num_layers=6)
        weights = list(family.weights())  # made beforehand, as if they were on disk
        family.weights = lambda: iter(weights)
        for (lora, level), frames in product(CASES, FRAMES):
            workload = Workload(family, lora, frozenset({"t2v"}), (320, 320), frames)
            settings = TrainSettings.parse({"optimizer": "adamw", "checkpointing": level, "batch": world.size})
            forecast = Forecaster(workload, torch.float32, world.size).peak(settings, ParallelSettings()).total / 1e6
            measured = peak_bytes(partial(train, workload, level, world.size)) / 1e6
            name = f"{'LoRA' if lora else 'All weights'}, {level}"
            show(f"{name:24}{workload.tokens:8,}{forecast:14.0f}{measured:14.0f}{forecast / measured:8.2f}")


if __name__ == "__main__":
    main()
