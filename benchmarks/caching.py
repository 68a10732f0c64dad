"""Caching four windows of a 1080p clip at 848×480, encoder time aside: `python -m benchmarks.caching [FOOTAGE]`.

Ours is the whole of `fill`, with an encoder that does nothing. musubi-tuner's method decodes with PyAV from the start
and resizes with OpenCV. It is timed as one pass for each window, and as one pass that all four share.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch

from benchmarks.common import arguments, compare
from benchmarks.read_video import FPS, HEIGHT, WIDTH, make_input
from kinoloom.cache.cache import Cache
from kinoloom.cache.fill import fill
from kinoloom.commands.common import family_of, scan_recipe
from kinoloom.data.draws import Draws
from kinoloom.families.base import CODEC
from kinoloom.recipe import load_recipe
from kinoloom.workers import Team

FRAMES, WINDOWS = 117, 4
RECIPE = f"""
output = "run"
model.family = "nano"
cache.workers = 0
[[data]]
source = "clips"
resolution = [{WIDTH}, {HEIGHT}]
buckets = false
frames = [{FRAMES}]
fps = {FPS}
windows = "chunk"
"""


def ours(cache: Cache, draws: Draws) -> None:
    assert cache.store
    shutil.rmtree(cache.store.folder, ignore_errors=True)
    cache.encoders.loaded[CODEC] = lambda job, pixels: {"mean": torch.zeros(1), "std": torch.zeros(1)}
    assert fill(cache, draws, Team(), ["latents"]).encoded["latents"] == WINDOWS


def from_the_start(path: Path, first: int, frames: int) -> Any:
    kept = []
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            if number >= first:
                pixels = frame.to_ndarray(format="rgb24", threads=1)
                covering = cv2.resize(pixels, (round(HEIGHT * 16 / 9), HEIGHT), interpolation=cv2.INTER_AREA)
                kept.append(covering[:, (covering.shape[1] - WIDTH) // 2 :][:, :WIDTH])
            if len(kept) == frames:
                break
    return np.stack(kept)


def decoding_alone(path: Path) -> None:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        for _ in zip(range(WINDOWS * FRAMES), container.decode(video=0), strict=False):
            pass


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("footage", nargs="?")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clips", "1080p.mp4")
        clip.parent.mkdir()
        make_input(str(clip), options.footage)
        clip.with_suffix(".txt").write_text("a pan")
        Path(folder, "recipe.toml").write_text(RECIPE)
        recipe = load_recipe(Path(folder, "recipe.toml"))
        family = family_of(recipe)
        draws = Draws(scan_recipe(recipe, family, Team()), recipe.train, recipe.seed)
        cache = Cache(family, recipe.cache, torch.device("cpu"))
        cases = {
            "kinoloom": lambda: ours(cache, draws),
            "decoding alone": lambda: decoding_alone(clip),
            "PyAV and OpenCV, one pass": lambda: from_the_start(clip, 0, WINDOWS * FRAMES),
            "PyAV and OpenCV, a pass for each window": lambda: [
                len(from_the_start(clip, place * FRAMES, FRAMES)) for place in range(WINDOWS)
            ],
        }
        compare(f"Caching {WINDOWS} windows of {FRAMES} frames", cases, options.rounds)


if __name__ == "__main__":
    main()
