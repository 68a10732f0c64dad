"""The example recipes for musubi-tuner, against steps and cache files recorded from its own code."""

from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kinoloom import export_weights, train
from kinoloom.app.commands.cache_musubi import export_cache, import_cache
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.training.trainer import Trainer
from tests.support import metrics
from tests.upstream import musubi
from tests.upstream.support import assert_matches, seeded, vectors

RECORDED = vectors("musubi_training")
_HALVES = {"lora_A": "lora_down", "lora_B": "lora_up"}


def cases(kind, *quick):
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in RECORDED[kind]]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def make(family, variant):
        musubi.make_model(folder := tmp_path_factory.mktemp(family), family, variant)
        return folder

    return lambda case: make(case["family"], case["variant"])


def project(folder, case, model):
    """A case's recipe, and the overrides that make it three steps of the miniature."""
    recipe = musubi.make_project(folder, case["family"], case["size"])
    return recipe, [f"model.path={model}", "cache.workers=0", "train.steps=3", "train.batch=2", *case["overrides"]]


def train_as_recorded(monkeypatch, case, model, recipe, overrides):
    """Train with musubi's starting LoRA, noise and timesteps, and compare. Returns the run and that LoRA."""
    layers = {name.partition(".")[0] for name in case["gradients"]}
    start = musubi.starting_adapter(musubi.native_weights(model, case["family"]), layers)
    save_file(start, file := recipe.with_name("start_low_noise.safetensors"))  # with experts, a name must say whose
    seen, gradients, sample, backward = Counter(), {}, Cache.sample, Trainer.backward
    offset = 0 if "train.timestep_offset=0" in overrides else 1

    def given_sample(self, draw, fetched):
        drawn, clip = sample(self, draw, fetched), Path(draw.example.clip).stem
        seen[clip] += 1
        noise = seeded(f"noise/{clip}/{seen[clip]}", *drawn.noise.shape)
        return replace(drawn, noise=noise, sigma=(case["timesteps"][clip][seen[clip] - 1] - offset) / 1000)

    def watched_backward(self, step, rank_batch):
        result = backward(self, step, rank_batch)
        for name, weight in self.weights.items() if step == 1 else ():
            if weight.grad is None:
                continue
            layer, half, _ = name.partition(".")[2].rsplit(".", 2)
            layer = musubi.kohya_name(musubi.NAMES[case["family"]].native(layer))
            gradients[f"{layer}.{_HALVES[half]}.weight"] = weight.grad.clone()
        return result

    # Kandinsky rounds queries and keys to bfloat16 in any precision. Both sides run without, to be compared finely.
    monkeypatch.setattr("kinoloom.families.kandinsky5.network._round", lambda x, dtype: x)
    monkeypatch.setattr(Cache, "sample", given_sample)
    monkeypatch.setattr(Trainer, "backward", watched_backward)
    run = train(recipe, *overrides, f"lora.path={file}")
    losses, norms = zip(*metrics(run, "loss", "grad_norm"), strict=True)
    assert list(losses) == pytest.approx(case["losses"], rel=1e-5)
    assert list(norms) == pytest.approx(case["grad_norms"], rel=1e-4)
    assert_matches(gradients, case["gradients"])
    return run, start


@cases("steps", "wan-t2v", "hv15-t2v", "k5-t2v")
def test_three_steps_from_its_cache_files_are_its_steps(tmp_path, monkeypatch, model_of, name):
    case = RECORDED["steps"][name]
    recipe, overrides = project(tmp_path, case, model := model_of(case))
    assert import_cache(recipe, musubi.CACHES / case["cache"], *overrides) == {"latents": 2, "text": 2, "left_out": []}
    run, start = train_as_recorded(monkeypatch, case, model, recipe, [*overrides, "cache.imported=true"])

    export_weights(run, format="kohya", out=tmp_path / "out")
    trained, *of_other_experts = map(load_file, tmp_path.glob("out/*.safetensors"))
    assert len(of_other_experts) == ("lora.shared=true" in overrides)
    for other in of_other_experts:
        torch.testing.assert_close(other, trained, atol=0, rtol=0)
    assert trained.keys() == start.keys()
    assert {trained[key].item() for key in start if key.endswith("alpha")} == {1}
    updates = {key: trained[key] - start[key] for key in start if key.endswith("weight")}
    # An update is a thousandth of its weight, and AdamW magnifies the rounding of the smallest gradients.
    assert_matches(updates, case["updates"], tolerance=5e-3)


@cases("exports")
def test_its_steps_from_our_cache_files_are_our_steps(tmp_path, monkeypatch, model_of, name):
    case = RECORDED["exports"][name]
    recipe, overrides = project(tmp_path, case, model := model_of(case))
    export_cache(recipe, tmp_path / "musubi", *overrides)
    import_cache(recipe, tmp_path / "musubi", *overrides)
    train_as_recorded(monkeypatch, case, model, recipe, [*overrides, "cache.imported=true"])


@pytest.mark.parametrize("name", ["wan-i2v-plus", "hv15-i2v-cosmap", "k5-t2v", "k5-nabla"])
@pytest.mark.slow
def test_our_cache_files_hold_what_its_own_do(tmp_path, model_of, name):
    case = RECORDED["steps"][name]
    recipe, overrides = project(tmp_path, case, model_of(case))
    export_cache(recipe, tmp_path / "ours", *overrides)
    theirs = musubi.CACHES / case["cache"]
    assert {file.name for file in (tmp_path / "ours").iterdir()} == {file.name for file in theirs.iterdir()}
    for file in theirs.iterdir():
        our_file = tmp_path / "ours" / file.name
        assert safe_open(our_file, "pt").metadata() == safe_open(file, "pt").metadata()
        ours, recorded = (
            {key.partition("_bfloat")[0].partition("_float")[0]: x for key, x in load_file(each).items()}
            for each in (our_file, file)
        )
        assert {key: x.shape[1:] for key, x in ours.items() if x.is_floating_point()} == {
            key: x.shape[1:] for key, x in recorded.items() if x.is_floating_point()
        }
        assert ours.keys() == recorded.keys()
        for key in (key for key in ours if key.startswith("latents")):
            rounding = torch.finfo(recorded[key].dtype).eps
            torch.testing.assert_close(ours[key], recorded[key].float(), atol=1e-4, rtol=rounding)
