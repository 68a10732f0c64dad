"""The forecast of a cache's size, against what filling it writes."""

from pathlib import Path

import pytest

from kinoloom import fill_cache
from kinoloom.app.commands.cache import open_cache
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.core.workers import Ranks
from kinoloom.engine.cache.sizing import forecast_bytes
from kinoloom.families.nano.encoders import CosineCodec
from tests.support import write_clip, write_manifest, write_recipe

WORDS = " word" * 15


def uneven_clips(folder):
    for number in range(40):
        write_clip(folder / f"clips/{number}.mp4", number, f"{number}{WORDS}", frames=9 * (1 + number % 6))
    return folder / "clips", {}


def one_long_clip(folder):
    for number in range(41):
        write_clip(folder / f"clips/{number}.mp4", number, f"{number}{WORDS}", frames=9 if number else 400)
    return folder / "clips", {"windows": "slide", "window_stride": 1}


def rig(folder):
    cameras = [{"name": name, "id": place} for place, name in enumerate("abc")]
    for number in range(9):
        name = f"{'abc'[number % 3]}/{number // 3}"
        write_clip(folder / f"rig/videos/{name}.mp4", number)
        (folder / f"rig/captions/{name}").parent.mkdir(parents=True, exist_ok=True)
        (folder / f"rig/captions/{name}.txt").write_text(f"{number}{WORDS}")
    return folder / "rig", {"rig": cameras, "tasks": {"control": 1, "i2v": 1}, "controls": ["edge"]}


def edits(folder):
    return write_manifest(folder), {"tasks": {"t2v": 1, "tiv2v": 1}, "resolution": [128, 128]}


@pytest.mark.parametrize("make", [uneven_clips, one_long_clip, rig, edits])
def test_the_forecast_counts_views_prompts_and_conditions(tmp_path, make, monkeypatch):
    def with_a_spread(*given):  # as a VAE's latents have
        mean = encode(*given)["mean"]
        return {"mean": mean, "std": mean.abs()}

    encode = CosineCodec.__call__
    monkeypatch.setattr(CosineCodec, "__call__", with_a_spread)
    source, data = make(tmp_path)
    path = write_recipe(tmp_path, source, data=data)
    recipe = load_recipe(path)
    family = family_of(recipe)
    draws = draws_of(recipe, family, Ranks())
    forecast = forecast_bytes(open_cache(recipe, family), draws.settings, draws.sources[0])
    fill_cache(path)
    written = sum(file.stat().st_size for file in Path(recipe.cache.path).rglob("*.safetensors"))
    assert forecast == pytest.approx(written, rel=0.25)


@pytest.mark.parametrize("controls", [["edge", "depth"], ["depth", "edge"]])
def test_a_random_control_does_not_keep_the_windows_out_of_the_cache(tmp_path, controls):
    data = {"tasks": {"control": 1}, "controls": controls, "control": {"active": [1]}}
    assert fill_cache(write_recipe(tmp_path, write_manifest(tmp_path, 4), data=data))["encoded"]["latents"] == 4
