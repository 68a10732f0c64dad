"""`kinoloom check` passes a model that really was trained, and fails the same model once it is damaged."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch

import kinoloom
from kinoloom.app.cli import main
from kinoloom.app.commands.check import show
from kinoloom.app.commands.checkup import Checkup
from kinoloom.app.runs.trained import Trained
from kinoloom.core.tasks import TASKS
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.training.trainer import Trainer
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.families import kernels
from kinoloom.families.nano import encoders as nano_encoders
from kinoloom.tools.demo.dataset import write_dataset
from tests.support import write_clip, write_manifest, write_recipe

_OTHER_TASKS = [task for task in TASKS if task != "tiv2v"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """A LoRA over a nano that has learnt the demo's shapes."""
    folder = tmp_path_factory.mktemp("check")
    short = "train.steps=110", "train.batch=8", "train.save_every=110", "model.blocks=1", "validation.prompts="
    kinoloom.train(write_dataset(folder, 32, every_task=False), *short, "data.held_out=", "cache.workers=0")
    model = {"family": "nano", "path": "run"}
    return write_recipe(folder, "clips", name="lora", model=model, data={"fps": 8}, lora={"rank": 2})


def by_name(result):
    return {each["name"]: each for each in result["checks"]}


def not_passed(result):
    print(show(result))  # pytest shows it on a failure
    return {each["name"]: each["status"] for each in result["checks"] if each["status"] != "passed"}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "index"}


def test_a_trained_model_passes_and_nothing_of_the_users_changes(recipe, capsys):
    (recipe.parent / "runs/lora").mkdir(parents=True)
    (recipe.parent / "runs/lora/notes.txt").write_text("mine")
    before = files_in(recipe.parent)
    main(["check", str(recipe), "train.checkpoints=elsewhere"])
    report = capsys.readouterr().out
    assert "13 passed, 0 failed, 0 skipped" in report
    assert f"torch {torch.__version__}" in report and "PSNR of" in report and 'path = "run"' in report
    assert str(recipe.parent) not in report
    assert files_in(recipe.parent) == before


def scrambled(name, weight):
    return weight.flatten()[torch.randperm(weight.numel())].view_as(weight)


def unscaled(name, weight):
    """As when the blocks' scaled fp8 is read without its scales."""
    return weight * (448 / weight.abs().max()) if ".transformer_blocks." in name and weight.ndim == 2 else weight


def halved(name, weight):
    return weight / 2


@pytest.mark.parametrize("damage", [scrambled, unscaled, halved])
def test_damaged_weights_load_but_fail_to_predict(damage, recipe, monkeypatch):
    deltas = Trained.deltas

    def damaged(*arguments, **options):
        found = deltas(*arguments, **options)
        return [WeightDelta({name: damage(name, each) for name, each in layer.tensors.items()}) for layer in found]

    monkeypatch.setattr(Trained, "deltas", damaged)
    monkeypatch.setattr(Checkup, "_step", lambda self: 1 / 0)  # to save time
    checks = by_name(kinoloom.check(recipe))
    assert [checks[name]["status"] for name in ("network", "prediction", "caption")] == ["passed", "failed", "failed"]


def test_each_fault_fails_its_own_check_and_hides_no_other(recipe, monkeypatch, capsys):
    encode, decode, dense = nano_encoders.encode_words, Encoders.decode, kernels._dense
    deaf = lambda request, pixels: encode(type(request)(request.encoder, text="a shape"), pixels)  # noqa: E731
    monkeypatch.setattr(nano_encoders, "encode_words", deaf)
    monkeypatch.setattr(Encoders, "decode", lambda self, latents: decode(self, latents.flip(0)))
    monkeypatch.setattr(kernels, "_dense", lambda *inputs: dense(*inputs) * 1.01)
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(recipe), "--json"])
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    failed = dict.fromkeys(["kernels", "round trip", "caption", "step"], "failed")
    assert not_passed(result) == failed | {"sample": "skipped", "export": "skipped"}
    assert "The host ran out of memory in a training step" in by_name(result)["step"]["detail"]
    assert "4 checks failed: kernels, round trip, caption, step" in printed.err


def test_a_report_of_a_bug_shows_where_it_was_but_no_secret(recipe, monkeypatch):
    def crash(self):
        raise ValueError(f"{Path.home()}/clips from https://me:hunter2@host/a?sig=hunter2")

    monkeypatch.setattr(Checkup, "_model", crash)
    result = kinoloom.check(recipe)
    detail = by_name(result)["model"]["detail"]
    assert detail.startswith("ValueError: ~/clips from https://***@host/a?***") and "in crash" in detail
    assert not result["passed"] and by_name(result)["kernels"]["status"] == "passed"


@pytest.mark.parametrize("task", ["tiv2v", *(pytest.param(task, marks=pytest.mark.slow) for task in _OTHER_TASKS)])
def test_a_task_is_sampled_with_its_inputs_and_a_new_model_is_not_judged(task, tmp_path):
    data = {"tasks": {task: 1}, "audio": bool(TASKS[task].given)}
    path = write_recipe(tmp_path, write_manifest(tmp_path, 2, sound=True), data=data, model={"heads": 1})
    result = kinoloom.check(path)
    assert not_passed(result) == {"prediction": "skipped", "caption": "skipped"}
    assert by_name(result)["sample"]["detail"].startswith(task)


@pytest.mark.parametrize(("gain", "status"), [(1, "passed"), (0.1, "failed"), (float("nan"), "failed")])
def test_sound_must_come_back_through_its_codec(tmp_path, monkeypatch, gain, status):
    path = write_recipe(tmp_path, write_manifest(tmp_path, 2, sound=True), data={"audio": True}, model={"heads": 1})
    decode = Encoders.decode_sound
    monkeypatch.setattr(Encoders, "decode_sound", lambda self, latents: gain * decode(self, latents))
    monkeypatch.setattr(Checkup, "_step", lambda self: 1 / 0)  # to save time
    found = by_name(kinoloom.check(path))["round trip"]
    assert found["status"] == status and "their sound within" in found["detail"]


def test_random_weights_of_a_released_family_run_with_one_model_loaded_at_a_time(tmp_path, monkeypatch):
    model = import_module("tests.miniatures.wan").make(tmp_path / "wan", "2.2-i2v")
    write_clip(tmp_path / "clips/0.mp4", 0, "a square", frames=21, fps=16)
    data, saving = {"frames": [21], "tasks": {"i2v": 1}}, {"swap_blocks": 1, "fp8": True}
    path = write_recipe(tmp_path, "clips", model=model, data=data, lora={"rank": 2}, train=saving)
    step = Trainer.step

    def step_without_encoders(self, *arguments):
        assert not loaded
        return step(self, *arguments)

    loaded, get, release = set(), Encoders.__getitem__, Encoders.release
    monkeypatch.setattr(Encoders, "__getitem__", lambda self, name: loaded.add(name) or get(self, name))
    monkeypatch.setattr(Encoders, "release", lambda self, *rest: loaded.clear() or release(self, *rest))
    monkeypatch.setattr(Trainer, "step", step_without_encoders)
    result = kinoloom.check(path, "model.vae_tile=64")
    assert not_passed(result).keys() - {"caption"} == {"round trip", "prediction"}
    assert len(by_name(result)["prediction"]["figures"]) == 4  # two noise levels in each expert
    assert "32×32×17" in by_name(result)["data"]["detail"] and "32×32×21" in by_name(result)["sample"]["detail"]
