"""The share of a step spent waiting for cached data: `python -m benchmarks.data_wait`.

It trains nano with its defaults, whose steps are the shortest of any family's, and reads the run's own log. These are
times on the clock, since waiting takes no CPU. The first step, in which the worker starts, is left out.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import kinoloom
from benchmarks.common import spread
from kinoloom.io.media import write_video

CLIPS, STEPS = 32, 31
RECIPE = f"""
output = "run"
model.family = "nano"
train.steps = {STEPS}
cache.workers = 1
[[data]]
source = "clips"
"""


def write_clips(folder: Path, count: int) -> None:
    for number in range(count):
        clip = folder / f"{number}.mp4"
        write_video(clip, np.random.default_rng(number).integers(0, 256, (9, 64, 64, 3), np.uint8), 24)
        clip.with_suffix(".txt").write_text(f"noise number {number}")


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_clips(Path(folder, "clips"), CLIPS)
        Path(folder, "recipe.toml").write_text(RECIPE)
        log = kinoloom.train(Path(folder, "recipe.toml")) / "metrics.jsonl"
        steps = [json.loads(line) for line in log.read_text().splitlines()[1:]]
    waits, seconds = ([step[key] for step in steps] for key in ("data_wait_seconds", "seconds"))
    shares = [100 * wait / whole for wait, whole in zip(waits, seconds, strict=True)]
    print(f"\nWaiting for cached data: {sum(waits) / sum(seconds):.2%} in all; by step {spread(shares)}%")
    print(f"Seconds in a step: {spread(seconds)}")


if __name__ == "__main__":
    main()
