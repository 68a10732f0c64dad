"""What is encoded again, and what is not."""

import os
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from kinoloom import fill_cache
from tests.support import write_clip, write_clips, write_manifest, write_recipe

NOTHING = {"latents": 0, "text": 0}


def test_counts_are_of_windows_and_distinct_prompts(tmp_path):
    for number in range(3):
        write_clip(tmp_path / f"clips/{number}.mp4", number, "the same words", frames=18)
    recipe = write_recipe(tmp_path, "clips")
    first, second = fill_cache(recipe), fill_cache(recipe)
    assert (first["encoded"], first["reused"]) == ({"latents": 6, "text": 1}, NOTHING)
    assert (second["encoded"], second["reused"]) == (NOTHING, {"latents": 6, "text": 1})


def test_renaming_a_clip_or_moving_the_project_encodes_nothing(recipe, tmp_path_factory):
    fill_cache(recipe)
    for file in list(recipe.parent.glob("clips/0.*")):
        file.rename(file.with_stem("renamed"))
    assert fill_cache(recipe)["encoded"] == NOTHING
    moved = shutil.move(recipe.parent, tmp_path_factory.mktemp("elsewhere") / "project")
    assert fill_cache(moved / recipe.name)["encoded"] == NOTHING


def test_editing_a_caption_encodes_one_text(recipe):
    fill_cache(recipe)
    (recipe.parent / "clips/1.txt").write_text("other words")
    assert fill_cache(recipe)["encoded"] == {"latents": 0, "text": 1}


def test_new_content_is_encoded_though_name_size_and_time_stay(tmp_path):
    (tmp_path / "clips").mkdir()
    image = tmp_path / "clips/a.bmp"
    Image.new("RGB", (32, 32), "red").save(image)
    recipe = write_recipe(tmp_path, "clips", data={"default_caption": "a colour"})
    fill_cache(recipe)
    before = image.stat()
    Image.new("RGB", (32, 32), "blue").save(image)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert image.stat().st_size == before.st_size
    assert fill_cache(recipe)["encoded"] == {"latents": 1, "text": 0}


@pytest.mark.parametrize("change", ["data.resolution=[16,16]", "data.frames=[5]", "data.fps=24.5", "data.fit=stretch"])
def test_another_window_or_transform_encodes_latents_only(recipe, change):
    fill_cache(recipe)
    assert fill_cache(recipe, change)["encoded"] == {"latents": 4, "text": 0}


def test_another_vae_encodes_latents_only(tmp_path, hunyuan):
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), model=hunyuan)
    fill_cache(recipe)
    vae = shutil.copytree(f"{hunyuan['path']}/vae", tmp_path / "vae")
    assert fill_cache(recipe, f"model.vae={vae}")["encoded"] == NOTHING
    weights = next(vae.glob("*.safetensors"))
    save_file({name: tensor * 1.01 for name, tensor in load_file(weights).items()}, weights)
    assert fill_cache(recipe, f"model.vae={vae}")["encoded"] == {"latents": 2, "text": 0}


def test_conditions_and_multimodal_prompts_are_keyed_by_their_images(tmp_path, omniweaving):
    rows = write_manifest(tmp_path / "clips", 2)
    tables = {"model": omniweaving, "train": {"caption_dropout": 0.0}}
    recipe = write_recipe(tmp_path, rows, data={"tasks": {"tiv2v": 1}}, **tables)
    fill_cache(recipe)
    write_clip(tmp_path / "clips/0-subject.png", 7, frames=1)
    write_clip(tmp_path / "clips/1-source.mp4", 8, size=(64, 16))
    again = fill_cache(recipe)
    assert again["encoded"] == {"latents": 0, "text": 2}
    assert again["auxiliary"] == {"encoded": 4, "reused": 2}  # for each row, one condition and SigLIP's states
