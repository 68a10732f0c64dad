"""Store a tiny project in the present formats: `python -m tests.stable.store tests/stable/format-N`.

It holds an index, cache entries, and a run that has done two of its four steps. `unbroken.json` is what all four gave.
"""

import json
import shutil
import sys
from pathlib import Path

import kinoloom
from tests.support import metrics, write_clips, write_recipe

PLACE = Path("/tmp/project")
"""Where it is made. Its files name this path, and must open from any other."""


def store(folder):
    write_clips(PLACE / "clips", 3)
    recipe = write_recipe(
        PLACE,
        "clips",
        model={"blocks": 1, "heads": 1},
        data={"tasks": {"t2v": 1, "i2v": 1}},
        train={"ema": 0.9},
        lora={"rank": 2, "targets": ["to_v"]},
    )
    unbroken = metrics(kinoloom.train(recipe, "output=unbroken"), "step", "task", "samples", "loss")
    (PLACE / "unbroken.json").write_text(json.dumps(unbroken))
    kinoloom.train(recipe, "train.steps=2")
    shutil.copytree(PLACE, folder, ignore=shutil.ignore_patterns("unbroken", "tensorboard", "report.html", ".lock"))
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
