"""Whether a LoRA learns a new concept and keeps the model's old prompts, with each method of regularisation.

nano learns the demo's shapes. Each LoRA then learns the trigger "zog", a white shape, which the base has never seen.
"""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import kinoloom
from kinoloom.core import rng
from kinoloom.data.specs import Pixels
from kinoloom.io.media import write_video
from kinoloom.tools.demo.dataset import write_dataset
from kinoloom.tools.demo.shapes import COLOURS, DIRECTIONS, FORMS, FPS, FRAMES, SIDE, Motion, ObservedMotion
from kinoloom.tools.demo.tasks import write_clips

TRIGGER = "zog"
WHITE = 0.7
"""The paleness above which a shape counts as white."""
OLD = [(f"a {colour} {form} moving {way}", colour, way) for colour, form, way in product(COLOURS, FORMS, DIRECTIONS)]
NEW = [(f"{TRIGGER}, a {form} moving {way}", "white", way) for form, way in 2 * [*product(FORMS, DIRECTIONS)]]
SHAPE = {"resolution": [SIDE, SIDE], "frames": [FRAMES], "fps": FPS}


def train_base(folder: Path) -> Path:
    changes = "train.steps=500", "train.save_every=500", "validation.prompts=[]", "cache.workers=0", "data.held_out=0.0"
    return kinoloom.train(write_dataset(folder, 256, every_task=False), *changes)


def write_concept(folder: Path) -> None:
    """24 clips of a white shape. As is usual for a LoRA, the captions leave what is to be learnt to the trigger."""
    for number in range(24):
        motion = Motion.draw(rng.generator(TRIGGER, number))
        write_video(folder / f"{number}.mp4", motion.render().max(-1, keepdims=True).repeat(3, -1), FPS)
        (folder / f"{number}.txt").write_text(f"a {motion.form} moving {motion.direction}")


def methods(folder: Path) -> dict[str, tuple[list[dict[str, Any]], dict[str, Any]]]:
    """For each method, its further sources and its keys of `[train]`."""
    regularisation = {"source": folder / "class", "regularisation": True, **SHAPE}
    return {
        "plain": ([], {}),
        "regularisation": ([regularisation], {}),
        "preservation": ([], {"output_preservation": 1.0}),
        "preservation-10": ([], {"output_preservation": 10.0}),
    }


def train_lora(folder: Path, base: Path, method: str, seed: int) -> Path:
    sources, keys = methods(folder)[method]
    concept = {"source": folder / "concept", "trigger": TRIGGER, **SHAPE}
    train = {"steps": 200, "batch": 4, "learning_rate": 2e-3, "schedule": "cosine", "caption_dropout": 0.0}
    return kinoloom.train(
        {
            "output": folder / f"{method}-{seed}",
            "seed": seed,
            "model": {"family": "nano", "path": base},
            "data": [concept, *sources],
            "lora": {"rank": 8, "targets": "all"},
            "train": train | keys,
            "cache": {"path": folder / ".kinoloom", "workers": 0},
        }
    )


def paleness(pixels: Pixels) -> float:
    """The shape's weakest channel over its strongest: 1 for white, and about 0.2 for the demo's colours."""
    shape = pixels[pixels.max(-1) > 128]
    return float(shape.mean(0).min() / shape.mean(0).max()) if len(shape) else 0.0


def score(run: Path, cases: Sequence[tuple[str, str, str]], folder: Path) -> tuple[str, float]:
    """How many of the prompts give a video with the right colour and direction, and the videos' mean paleness."""
    folder.mkdir(parents=True, exist_ok=True)
    (prompts := folder / "prompts.txt").write_text("\n".join(prompt for prompt, _, _ in cases))
    files = kinoloom.sample(run, "sampling.steps=8", prompts=prompts, out=folder / "videos")
    right, pale = 0, []
    for pixels, (_, colour, direction) in zip(map(kinoloom.read_video, files), cases, strict=True):
        seen = ObservedMotion.of(pixels)
        pale.append(paleness(pixels))
        right += ("white" if pale[-1] > WHITE else seen.colour, seen.direction) == (colour, direction)
    return f"{right} of {len(cases)}", fmean(pale)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="how many LoRAs to train with each method")
    parser.add_argument("--folder", type=Path, help="keep the runs and videos here, and reuse those that are there")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        runs = {"base": train_base(folder)}
        write_concept(folder / "concept")
        write_clips(folder / "class", 24)
        for method, seed in product(methods(folder), range(options.seeds)):
            runs[f"{method}, seed {seed}"] = train_lora(folder, runs["base"], method, seed)
        print(f"{'':28}{'New concept':16}{'Old prompts':16}Their paleness")
        for name, run in runs.items():
            (new, _), (old, pale) = score(run, NEW, run / "new"), score(run, OLD, run / "old")
            print(f"{name:28}{new:16}{old:16}{pale:.2f}", flush=True)


if __name__ == "__main__":
    main()
