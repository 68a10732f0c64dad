"""Whole runs that start from adapters, preview with others, or train one expert after the other."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kinoloom
from kinoloom.app.runs.trained import Trained
from kinoloom.core.workers import Ranks
from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.deltas import stack
from tests.app.runs.conftest import QUICK
from tests.engine.parallel.ranks import on_ranks, run_commands
from tests.engine.weights.adapters import METHODS, write_distillation
from tests.miniatures import wan
from tests.support import metrics, write_clips, write_recipe
from tests.tools.export.deltas import updates

PREVIEWS = 'validation.prompts=["a dog"]', "validation.every=1", "validation.frames=1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wan.make(tmp_path_factory.mktemp("wan"), "2.2-t2v")


@pytest.fixture
def experts(model, tmp_path):
    clips = write_clips(tmp_path / "clips", 2)
    return write_recipe(tmp_path, clips, data={"fps": 24}, model=model, train=QUICK, lora={"rank": 2})


def weights(run):
    trained = Trained.open(run)
    return dict(stack(trained.family.weights(), trained.deltas(Ranks())))


def exported(run, *overrides):
    """The files of a run's export, by the expert."""
    paths = kinoloom.export_weights(run, *overrides, format="comfyui", out=run / "export")["paths"]
    return {Path(path).stem.removesuffix("_noise"): Path(path) for path in paths}


@pytest.mark.slow
def test_one_expert_trains_after_the_other_which_is_kept(experts, capsys):
    high = kinoloom.train(experts, "model.trains=high", "output=runs/high")
    with pytest.raises(kinoloom.InputError, match=r"(?s)model\.trains.*model\.path=\S+$"):  # and offers no branch
        kinoloom.train(experts, "model.trains=low", "output=runs/high", "train.steps=3")
    with pytest.raises(kinoloom.InputError, match=r"did not train the low_noise expert.*model\.path instead"):
        kinoloom.train(experts, "model.trains=low", "train.branch_from=runs/high", "output=runs/low", "train.steps=3")
    low = kinoloom.train(experts, "model.path=runs/high", "model.trains=low", "output=runs/low")
    assert "The adapter of the high_noise expert is kept as it is" in capsys.readouterr().err
    family, first, pair = Trained.open(low).family, exported(high), exported(low)
    assert (list(first), sorted(pair)) == (["high"], ["high", "low"])
    both = type(family)(family.settings.replace(trains="both"))
    torch.testing.assert_close(updates(read_adapter(pair["high"], both)), updates(read_adapter(first["high"], both)))
    assert all(each.any() for each in updates(read_adapter(pair["low"], both)).values())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "lokr"])
def test_a_later_run_goes_on_from_the_adapter_that_an_expert_was_left_with(method, experts, capsys):
    kinoloom.train(experts, f"lora.method={method}", "model.trains=high", "output=runs/high")
    low = kinoloom.train(
        experts, f"lora.method={method}", "model.path=runs/high", "model.trains=low", "output=runs/low"
    )
    still = f"lora.method={method}", "model.path=runs/low", "train.learning_rate=0"
    kinoloom.train(experts, *still, "output=runs/unsaid")
    assert 'This run takes model.trains = "low" from' in capsys.readouterr().err
    for trains in "high", "both":
        again = kinoloom.train(experts, *still, f"model.trains={trains}", f"output=runs/{trains}-again")
        torch.testing.assert_close(weights(again), weights(low))
        assert exported(again)["high"].stat().st_size == pytest.approx(exported(low)["high"].stat().st_size, abs=200)


@pytest.mark.slow
@pytest.mark.parametrize("lone_files", [False, True])
def test_the_first_expert_is_kept_where_each_is_loaded_alone(lone_files, experts, model, tmp_path):
    keys = {noise: (f"model.trains={noise}", "model.load_other_expert=false") for noise in ("high", "low")}
    if lone_files:
        shutil.copytree(model["path"], tmp_path / "rest")
        for noise, part in ("high", "transformer"), ("low", "transformer_2"):
            shutil.move(tmp_path / "rest" / part, tmp_path / f"{noise}_noise_model")
            keys[noise] = *keys[noise], f"model.{part}={noise}_noise_model"
        experts.write_text(experts.read_text().replace(model["path"], str(tmp_path / "rest")))
    high = kinoloom.train(experts, *keys["high"], "output=runs/high")
    low = kinoloom.train(experts, *keys["low"], "model.path=runs/high", "output=runs/low")
    kinoloom.train(experts, *keys["low"], "model.path=runs/high", "output=runs/low", "train.steps=3")
    kinoloom.sample(low, prompt="a dog", frames=1, out=tmp_path / "dog.png")
    both, pair = Trained.open(low, ["model.trains=both"]).family, exported(low)
    assert sorted(pair) == ["high", "low"]
    torch.testing.assert_close(*(updates(read_adapter(files["high"], both)) for files in (pair, exported(high))))


@pytest.mark.slow
def test_a_run_starts_from_a_pair_of_files_and_keeps_that_of_a_resting_expert(experts, tmp_path, capsys):
    first = kinoloom.train(experts, "model.expert_boundary=0.95", "output=runs/first")
    kinoloom.export_weights(first, format="kohya", out=tmp_path / "pair")
    files = 'lora.path=["pair/low_noise.safetensors", "pair/high_noise.safetensors"]', "train.learning_rate=0"
    for trains in "both", "low":
        run = kinoloom.train(experts, *files, f"model.trains={trains}", f"output=runs/{trains}")
        torch.testing.assert_close(weights(run), weights(first))
    assert (
        "Starting from low_noise.safetensors, a LoRA of rank 2 on 20 layers, into the low_noise"
        in capsys.readouterr().err
    )
    kinoloom.train(experts, *files, "model.trains=low", "output=runs/low", "train.steps=3")
    assert "has no effect" not in capsys.readouterr().err
    with pytest.raises(kinoloom.InputError, match=r"lora\.path .*gone\.safetensors does not exist"):
        kinoloom.train(experts, 'lora.path=["pair", "gone.safetensors"]', "output=runs/gone")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_resumes_exactly_and_exports(method, recipe):
    keys = f"lora.method={method}", "lora.rank=2", "train.ema=0.5"
    whole = kinoloom.train(recipe, *keys, "train.steps=4", "output=runs/whole")
    kinoloom.train(recipe, *keys)
    resumed = kinoloom.train(recipe, *keys, "train.steps=4")
    assert metrics(resumed, "loss", "grad_norm") == metrics(whole, "loss", "grad_norm")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    for options in {"ema": True, "dtype": "bfloat16"}, {"merge": True}:
        assert kinoloom.export_weights(whole, format="comfyui", out=whole / "a.safetensors", **options)["checked"]
    with pytest.raises(kinoloom.InputError, match=r"lora\.method"):
        kinoloom.train(recipe, "lora.rank=2", "train.ema=0.5", "train.steps=5")


def test_previews_stack_other_adapters_and_leave_training_bit_identical(experts, tmp_path, capsys, monkeypatch):
    keys = *PREVIEWS, "train.swap_blocks=4", "train.fp8=true", "train.ema=0.5"
    plain = kinoloom.train(experts, *keys, "output=runs/plain")
    write_distillation(file := tmp_path / "distil.safetensors", Trained.open(plain).family)
    run = kinoloom.train(experts, *keys, 'validation.loras=["distil.safetensors:2"]')
    assert "Stacking at strength 2: distil.safetensors" in capsys.readouterr().err
    assert metrics(run, "loss", "grad_norm") == metrics(plain, "loss", "grad_norm")
    torch.testing.assert_close(weights(run), weights(plain), rtol=0, atol=0)

    def sampled(*overrides, **options):
        out = kinoloom.sample(plain, *overrides, prompt="a dog", frames=1, ema=True, out=tmp_path / "a.mp4", **options)
        return out[0].read_bytes()

    stacked, unstacked = (next((each / "samples/step-00000002").glob("0000.*")).read_bytes() for each in (run, plain))
    assert stacked != unstacked
    assert sampled(lora=[f"{file}:2:high", f"{file}:2:low"]) == stacked
    monkeypatch.chdir(tmp_path)
    assert sampled(f"lora.path={file.name}") == sampled(lora=[file.name]) != unstacked
    assert sampled(f'sampling.loras=["{file.name}:2"]') == stacked
    with pytest.raises(kinoloom.InputError, match=r"gone\.safetensors does not exist"):
        kinoloom.train(experts, *keys, 'validation.loras=["gone.safetensors"]', "output=runs/gone")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_ranks_train_and_stack_as_one_process_does(method, experts, tmp_path):
    keys = f"lora.method={method}", *PREVIEWS, 'validation.loras=["distil.safetensors"]'
    family = Trained.open(kinoloom.train(experts, "output=runs/first", "train.steps=1")).family
    write_distillation(tmp_path / "distil.safetensors", family)
    alone, shared = kinoloom.train(experts, *keys, "output=runs/alone"), tmp_path / "runs/recipe"
    on_ranks(2, run_commands, ("train", experts, *keys))
    np.testing.assert_allclose(metrics(shared, "loss", "grad_norm"), metrics(alone, "loss", "grad_norm"), rtol=1e-4)
    ours, theirs = (kinoloom.read_video(each / "samples/step-00000002/0000.mp4", frames=1) for each in (shared, alone))
    assert np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_with_the_other_options(method, experts):
    keys = f"lora.method={method}", "lora.shared=true", "data.0.trigger=jane", "train.output_preservation=1"
    run = kinoloom.train(experts, *keys, "train.optimizer=muon", "train.nf4=true", "train.precision=bfloat16")
    assert np.isfinite(metrics(run, "loss", "grad_norm")).all()
    high, low = (load_file(file) for file in exported(run).values())
    assert all(high[name].equal(low[name]) for name in high if "dora_scale" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dora", "lokr"])
def test_a_shared_adapter_is_exported_at_each_save_and_one_experts_file_starts_both(method, experts, tmp_path):
    keys = f"lora.method={method}", "lora.shared=true", "train.learning_rate=0.05"
    first = kinoloom.train(experts, *keys, "lora.export=comfyui", "output=runs/first")
    for expert, file in exported(first).items():
        saved = load_file(first / f"loras/first-2-{expert}_noise.safetensors")
        torch.testing.assert_close(saved, load_file(file), rtol=0, atol=0)

    write_distillation(tmp_path / "distil.safetensors", Trained.open(first).family)
    start = f"lora.path={first}/loras/first-2-high_noise.safetensors", 'validation.loras=["distil.safetensors"]'
    keys = *keys, *PREVIEWS, *start, "validation.steps=4", "train.steps=1"
    (tried,) = kinoloom.sample(experts, *keys, out=tmp_path / "tried")
    shown = next((kinoloom.train(experts, *keys) / "samples/step-00000000").glob("0000.*"))
    ours, theirs = (np.asarray(kinoloom.read_video(each, frames=1), float) for each in (tried, shown))
    assert np.abs(ours - theirs).mean() < 0.5
