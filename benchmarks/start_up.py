"""What Kinoloom adds to its libraries' start: `python -m benchmarks.start_up`.

It sets the CPU time of `kinoloom train`, for two steps of nano from a folder that it has never seen, beside that of
importing the class of diffusers' that nano is. Workers count. A round before the first lets Python keep its bytecode.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import arguments, spread
from benchmarks.data_wait import write_clips
from benchmarks.processes import run_all

TARGET, CLIPS = 1.3, 8
RECIPE = """
output = "run"
model.family = "nano"
train.steps = 2
[[data]]
source = "clips"
"""
COMMANDS = (
    [sys.executable, "-c", "from diffusers import HunyuanVideo15Transformer3DModel"],
    [sys.executable, "-m", "kinoloom", "train", "recipe.toml"],
)


def one_round() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_clips(Path(folder, "clips"), CLIPS)
        Path(folder, "recipe.toml").write_text(RECIPE)
        importing, training = run_all(COMMANDS, Path(folder), {"OMP_NUM_THREADS": "1"}).commands
    return importing.cpu, training.cpu


def main() -> None:
    _, *rounds = (one_round() for _ in range(1 + arguments(__doc__, rounds=5).parse_args().rounds))
    ratios = [training / importing for importing, training in rounds]
    importing, training = map(spread, zip(*rounds, strict=True))
    print(f"\nCPU seconds of the import {importing}, and of two steps of nano {training}: {spread(ratios)} times")
    if statistics.median(ratios) > TARGET:
        sys.exit(f"Over the target of {TARGET}")


if __name__ == "__main__":
    main()
