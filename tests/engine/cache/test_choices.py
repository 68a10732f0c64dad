"""The VAE's tile and the encoders' precisions are chosen once, and every command on any machine keeps to them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import kinoloom
from kinoloom.app.commands.common import draws_of, family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.trained import Trained
from kinoloom.core.machine import GIB, Machine
from kinoloom.core.workers import Ranks
from kinoloom.engine.cache.cache import Cache
from tests.miniatures import wan
from tests.support import write_clip, write_recipe

SMALL_GPU, LARGE_GPU, CPU = Machine(32 * GIB, 1 << 20), Machine(32 * GIB, 80 * GIB), Machine(32 * GIB)
"""On the first, not even a miniature VAE runs untiled."""
NOTHING = {"latents": 0, "text": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wan.make(tmp_path_factory.mktemp("wan"), "2.1-t2v")


@pytest.fixture
def recipe(tmp_path, model):
    write_clip(tmp_path / "clips/0.png", 0, "a square", frames=1, size=(192, 32))
    data, train = {"resolution": [192, 32], "frames": [1]}, {"steps": 1, "batch": 1, "check_memory": False}
    return write_recipe(tmp_path, "clips", model=model, data=data, lora={"rank": 1}, train=train)


@pytest.fixture
def move_to(monkeypatch):
    return lambda machine: monkeypatch.setattr(Machine, "of", lambda device: machine)


def values(recipe, family):
    encoders = Cache(family, recipe.cache, torch.device("cpu")).encoders
    return family.settings.vae_tile or 0, encoders.dtype("vae"), encoders.dtype("text")


def settled(path, machine, *overrides):
    recipe = load_recipe(path, overrides)
    family = family_of(recipe)
    return values(*settle(recipe, family, draws_of(recipe, family, Ranks()), machine))


@pytest.mark.parametrize(
    ("machine", "overrides", "expected"),
    [
        (SMALL_GPU, [], (128, torch.float32, torch.bfloat16)),
        (LARGE_GPU, ["cache.dtype=auto"], (0, torch.float32, torch.bfloat16)),
        (CPU, [], (0, torch.float32, torch.float32)),
        (SMALL_GPU, ["model.vae_tile=0", "cache.dtype=float16"], (0, torch.float16, torch.float16)),
        (SMALL_GPU, ["model.vae_tile=64", "cache.vae_dtype=float16"], (64, torch.float16, torch.bfloat16)),
    ],
)
def test_what_the_recipe_leaves_open_is_chosen_for_the_machine(recipe, machine, overrides, expected):
    assert settled(recipe, machine, *overrides) == expected


def test_a_run_keeps_its_choices_on_another_machine(recipe, move_to, loaded):
    move_to(SMALL_GPU)
    run = kinoloom.train(recipe)
    move_to(CPU)
    loaded.clear()
    assert kinoloom.prune_cache(recipe)["removed"] == []
    assert kinoloom.fill_cache(recipe)["encoded"] == NOTHING
    kinoloom.train(recipe, "train.steps=2")
    assert loaded == []
    trained = Trained.open(run)
    assert values(trained.recipe, trained.family) == (128, torch.float32, torch.bfloat16)
    for override, change in [("cache.vae_dtype=float16", "cache.vae_dtype"), ("model.vae_tile=0", "encoders.vae")]:
        with pytest.raises(kinoloom.InputError, match=change):
            kinoloom.train(recipe, "train.steps=3", override)

    assert settled(recipe, CPU, "output=child", f"model.path={run}") == (0, torch.float32, torch.float32)
    shutil.rmtree(run)
    assert kinoloom.prune_cache(recipe, "output=other")["removed"] == []


def test_training_finds_what_another_machine_cached(recipe, tmp_path, move_to, loaded, capsys):
    move_to(SMALL_GPU)
    kinoloom.fill_cache(recipe)
    move_to(CPU)
    assert kinoloom.prune_cache(recipe, alone=True)["removed"] == []
    (entry,) = (each for each in kinoloom.list_cache(recipe)["entries"] if each["encoder"] == "vae")
    assert kinoloom.decode_entry(recipe, entry["key"], out=tmp_path / "a.png").exists()
    loaded.clear()
    kinoloom.train(recipe)
    assert loaded == []
    assert "model.vae_tile = 128, cache.dtype = bfloat16, so that is kept" in capsys.readouterr().err


def test_caching_prompts_on_a_cpu_leaves_the_vae_to_the_gpu(recipe, move_to):
    move_to(CPU)
    kinoloom.fill_cache(recipe, only="text")
    assert settled(recipe, SMALL_GPU) == (128, torch.float32, torch.float32)
    (note,) = recipe.parent.glob(".kinoloom/choices/*.json")
    note.write_text('{"vae_tile": 5}')
    with pytest.raises(kinoloom.InputError, match="is damaged; delete it"):
        settled(recipe, SMALL_GPU)


def test_a_run_from_the_first_release_stays_untiled_in_its_devices_precision(recipe, move_to):
    move_to(CPU)
    record = kinoloom.train(recipe) / "run.json"
    new = {"defaults", "choices", "sources"}
    record.write_text(json.dumps({key: each for key, each in json.loads(record.read_text()).items() if key not in new}))
    assert settled(recipe, SMALL_GPU) == (0, torch.float32, torch.float32)
    settings = load_recipe(recipe)
    keys = Cache(family_of(settings), settings.cache, torch.device("cuda")).keys
    assert keys == replace(keys, dtype="bfloat16", codec_dtype="bfloat16")
