"""Caching four windows of a 1080p clip at 848×480, encoder time aside: `python -m benchmarks.caching [FOOTAGE]`.

Ours is the whole of `fill`, with an encoder that does nothing. musubi-tuner's method is one pass of PyAV over the clip,
each frame going through Pillow to OpenCV's resize. The gain depends on how much of the clip the windows cover.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import torch

from benchmarks.common import arguments, compare
from benchmarks.read_video import FPS, HEIGHT, SOURCE_FRAMES, WIDTH, make_input
from kinoloom.app.commands.common import family_of, scan_recipe
from kinoloom.app.recipe import load_recipe
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.fill import fill
from kinoloom.families.base import CODEC

WINDOWS, LENGTHS = 4, (25, 49, 117)
RECIPE = f"""
output = "run"
model.family = "nano"
cache.workers = 0
[[data]]
source = "clips"
resolution = [{WIDTH}, {HEIGHT}]
buckets = false
fps = {FPS}
windows = "uniform"
window_count = {WINDOWS}
"""


def ours(cache: Cache, draws: Draws) -> None:
    assert cache.store
    shutil.rmtree(cache.store.folder, ignore_errors=True)
    cache.encoders.loaded[CODEC] = lambda request, pixels: {"mean": torch.zeros(1), "std": torch.zeros(1)}
    assert fill(cache, draws, Ranks(), ["latents"]).encoded["latents"] == WINDOWS


def from_the_start(path: Path, length: int) -> object:
    frames, covering = [], round(HEIGHT * 16 / 9)
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        for frame in container.decode(video=0):
            pixels = cv2.resize(np.array(frame.to_image(threads=1)), (covering, HEIGHT), interpolation=cv2.INTER_AREA)
            frames.append(pixels[:, (covering - WIDTH) // 2 :][:, :WIDTH])
    return [
        np.stack(frames[start : start + length]) for start in np.linspace(0, len(frames) - length, WINDOWS, dtype=int)
    ]


def decoding_alone(path: Path) -> object:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return sum(1 for _ in container.decode(video=0))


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
        for length in LENGTHS:
            Path(folder, "recipe.toml").write_text(f"{RECIPE}frames = [{length}]")
            recipe = load_recipe(Path(folder, "recipe.toml"))
            family = family_of(recipe)
            draws = Draws(scan_recipe(recipe, family, Ranks()), recipe.train, recipe.seed)
            cases = {
                "kinoloom": partial(ours, Cache(family, recipe.cache, torch.device("cpu")), draws),
                "decoding every frame": partial(decoding_alone, clip),
                "musubi-tuner's method": partial(from_the_start, clip, length),
            }
            compare(f"{WINDOWS} windows of {length} frames, out of {SOURCE_FRAMES}", cases, options.rounds)


if __name__ == "__main__":
    main()
