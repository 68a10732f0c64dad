"""The time in which the demo reaches a held-out loss, with token routing and without: `python -m benchmarks.routing`.

A run's time is its steps times the CPU time of one, which is measured with the two kinds of step in turn. So a busy
machine favours neither.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.models import make_trainer, open_model
from kinoloom.app.commands.demo import run_demo
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.training.trainer import RankBatch
from kinoloom.tools.demo.shapes import FRAMES, SIDE

BATCH = 16
LOSSES = 0.25, 0.2, 0.15, 0.12, 0.1


def step_seconds(blocks: int, shares: list[float], rounds: int = 40) -> list[float]:
    """The median CPU time of a step of the demo with each share of routed tokens."""
    workload = Workload(
        open_model({"family": "nano", "blocks": blocks}), None, frozenset({"t2v"}), (SIDE, SIDE), FRAMES
    )
    train = {"batch": BATCH, "micro_batch": BATCH, "optimizer": "muon", "checkpointing": "none"}
    trainers = [make_trainer(workload, token_routing=share, **train) for share in shares]
    sample, seconds = workload.sample(trainers[0].network), [list[float]() for _ in shares]
    for step in range(1, rounds + 1):
        for trainer, times in zip(trainers, seconds, strict=True):
            began = time.process_time()
            trainer.step(step, RankBatch([sample] * BATCH, sample, 1))
            times.append(time.process_time() - began)
    return list(map(statistics.median, seconds))


def learn(folder: Path, blocks: int, share: float, seed: int) -> tuple[dict[int, float], float]:
    """The demo's held-out loss at every 20th step, and its last score."""
    keys = f"model.blocks={blocks}", f"train.token_routing={share}", f"seed={seed}", f"output={blocks}-{share}-{seed}"
    result = run_demo(*keys, "eval.every=20", "validation.prompts=[]", "cache.workers=0", out=folder)
    lines = map(json.loads, Path(result["run"], "held_out.jsonl").read_text().splitlines())
    return {line["step"]: line["loss"] for line in lines}, result["scores"][-1]["share"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=3, help="nano's depth; the demo has 3")
    parser.add_argument("--share", type=float, default=0.5, help="train.token_routing")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the runs here, and reuse those that are there")
    options = parser.parse_args()
    torch.set_num_threads(1)
    shares = [0.0, options.share]
    with TemporaryDirectory() as temporary:
        runs = [learn(options.folder or Path(temporary), options.blocks, share, options.seed) for share in shares]
    print(f"\n{'Routed':8}{'Step, s':9}{'Score':7}{'Last loss':11}Seconds (steps) to a loss of {LOSSES}")
    for share, seconds, (losses, score) in zip(shares, step_seconds(options.blocks, shares), runs, strict=True):
        steps = (min((step for step, loss in losses.items() if loss <= goal), default=0) for goal in LOSSES)
        times = "".join(f"{f'{step * seconds:.0f} ({step})' if step else 'never':12}" for step in steps)
        print(f"{share:<8}{seconds:<9.3f}{score:<7.0%}{losses[max(losses)]:<11.4f}{times}")


if __name__ == "__main__":
    main()
