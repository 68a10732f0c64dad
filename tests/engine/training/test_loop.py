"""What a run computes and leaves behind."""

import json
import tomllib
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kinoloom
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.engine.training.trainer import Trainer
from kinoloom.families.nano.encoders import CosineCodec
from kinoloom.io.tensors.distributed import CheckpointTensors
from tests.support import metrics, write_clip, write_clips, write_manifest, write_recipe


def weights(run, step, part="model/"):
    return dict(CheckpointTensors(str(run / f"checkpoints/step-{step:08d}"), part))


def test_a_run_folder_holds_all_that_is_promised(recipe, capsys):
    run = kinoloom.train(recipe, "train.steps=5", "train.keep=2", 'validation={prompts=["a"], every=3, frames=5}')
    lines = metrics(run)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert set(lines[0]) >= {"task", "samples", "loss", "grad_norm", "learning_rate", "seconds", "data_wait_seconds"}
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000004", "step-00000005"]
    assert [len(kinoloom.read_video(path)) for path in sorted(run.glob("samples/*/0000.mp4"))] == [
        5,
        5,
        5,
    ]  # 0, 3 and 5
    assert tomllib.loads((run / "recipe.toml").read_text())["train"]["optimizer"] == "muon"
    assert "step-00000005/0000.mp4" in (run / "report.html").read_text()
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss/i2v")] == pytest.approx([line["loss"] for line in lines[1::2]])
    assert "By task: t2v 50%, i2v 50%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        ("cache.workers=2", 0),
        ("train.checkpointing=full", 0),
        ("train.micro_batch=1", 1e-4),
        ("train.precision=bfloat16", 0.03),
    ],
)
def test_how_a_run_is_computed_does_not_change_it(recipe, change, tolerance):
    plain, changed = (
        metrics(
            kinoloom.train(recipe, f"output=runs/{len(more)}", "train.batch=3", *more), "samples", "loss", "grad_norm"
        )
        for more in ([], [change])
    )
    for (samples, *numbers), (same_samples, *expected) in zip(changed, plain, strict=True):
        assert samples == same_samples
        assert numbers == pytest.approx(expected, rel=tolerance, abs=0)


def test_bfloat16_compute_keeps_float32_masters(recipe):
    run = kinoloom.train(recipe, "train.steps=1", "train.precision=bfloat16")
    assert {tensor.dtype for tensor in weights(run, 1, "").values()} == {torch.float32}


def test_the_gradient_is_clipped(recipe):
    run = kinoloom.train(recipe, "train.steps=1", "train.optimizer=adamw", "train.max_grad_norm=0.01")
    gradient = torch.cat([mean.flatten() for mean in weights(run, 1, "optimizer/mean/").values()]) / (1 - 0.9)
    assert metrics(run)[0]["grad_norm"] > 0.1
    assert gradient.norm() == pytest.approx(0.01, rel=1e-3)


def test_images_videos_and_sources_train_together(tmp_path):
    for number in range(4):
        write_clip(tmp_path / f"photos/{number}.png", number, "a photo", frames=1, size=(64, 32))
    write_clip(tmp_path / "photos/film.mp4", 9, "a film")
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips"))
    data = 'data=[{source="clips"}, {source="photos", weight=3}]'
    steps = [samples for (samples,) in metrics(kinoloom.train(recipe, data, "train.batch=5"), "samples")]
    assert [sorted(step) for step in steps].count(["0.png", "1.png", "2.png", "3.png", "film.mp4"]) == 3


def test_one_run_mixes_every_task(tmp_path):
    tasks = ["t2v", "i2v", "key_frames_to_v", "multi_imgs_to_v", "v2v", "tiv2v", "control", "extend"]
    recipe = write_recipe(tmp_path, write_manifest(tmp_path), data={"tasks": dict.fromkeys(tasks, 1)})
    assert sorted(task for (task,) in metrics(kinoloom.train(recipe, "train.steps=8"), "task")) == sorted(tasks)


def test_the_average_follows_the_weights(recipe):
    run = kinoloom.train(recipe, "train.steps=2", "train.save_every=1", "train.ema=0.15")
    before, after, trained = weights(run, 1, "ema/"), weights(run, 2, "ema/"), weights(run, 2)
    torch.testing.assert_close(after, {name: 0.15 * before[name] + 0.85 * trained[name] for name in trained})


def test_validation_leaves_training_as_it_was(recipe):
    plain = kinoloom.train(recipe, "train.ema=0.5")
    validated = kinoloom.train(recipe, "train.ema=0.5", "output=runs/other", 'validation={prompts=["a"], every=1}')
    assert metrics(validated, "loss") == metrics(plain, "loss")


def test_a_failed_validation_is_reported_and_stops_nothing(recipe, monkeypatch, capsys):
    monkeypatch.setattr(CosineCodec, "decode", lambda *_: 1 / 0)
    assert len(metrics(kinoloom.train(recipe, 'validation={prompts=["a"], every=1}'))) == 4
    assert "Validation failed at step 1, and training goes on: division by zero" in capsys.readouterr().err


def poison(monkeypatch, *names):
    """Make some clips' samples infinite. That happens after encoding, which refuses such latents itself."""
    sample = Cache.sample

    def poisoned(cache, draw, fetched):
        found = sample(cache, draw, fetched)
        return replace(found, latents=found.latents * torch.inf) if found.clip.endswith(names) else found

    monkeypatch.setattr(Cache, "sample", poisoned)


def test_a_non_finite_step_names_its_clip_and_changes_nothing(recipe, monkeypatch, capsys):
    poison(monkeypatch, "3.mp4")
    run = kinoloom.train(recipe, "train.steps=6", "train.save_every=1", "train.keep=6", "data.tasks={t2v=1}")
    step = next(line["step"] for line in metrics(run)[1:] if "3.mp4" in line["samples"])
    assert f"Step {step} gave a non-finite loss or gradient on 3.mp4;" in capsys.readouterr().err
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[step - 1])["loss"] is None
    torch.testing.assert_close(weights(run, step, ""), weights(run, step - 1, ""), rtol=0, atol=0)


@pytest.mark.parametrize(("way", "learns"), [("skip", False), ("zero", True)])
def test_one_infinite_element_of_a_gradient_costs_its_step_or_only_itself(recipe, monkeypatch, way, learns):
    def spoilt(trainer, step, rank_batch):
        result = backward(trainer, step, rank_batch)
        if step == 2:
            next(iter(trainer.weights.values())).grad.view(-1)[0] = torch.inf
        return result

    backward = Trainer.backward
    monkeypatch.setattr(Trainer, "backward", spoilt)
    run = kinoloom.train(recipe, "train.steps=2", "train.save_every=1", f"train.nonfinite_gradients={way}")
    before, after = (torch.cat([each.flatten() for each in weights(run, step, "model/").values()]) for step in (1, 2))
    assert after.isfinite().all()
    assert before.equal(after) != learns


def test_a_spike_is_traced_to_its_clip_whatever_order_the_shapes_run_in(tmp_path, monkeypatch):
    def louder(cache, draw, fetched):
        found = sample(cache, draw, fetched)
        return replace(found, latents=found.latents * 30) if found.clip == "3.mp4" else found

    sample, recipe = Cache.sample, write_recipe(tmp_path, write_manifest(tmp_path), train={"batch": 6, "steps": 2})
    monkeypatch.setattr(Cache, "sample", louder)
    for line in metrics(kinoloom.train(recipe)):
        shown = kinoloom.plan(recipe, step=line["step"])["samples"]
        assert max(shown, key=lambda each: each["loss"])["id"] == "3.mp4"
        assert fmean(line["sample_losses"]) == pytest.approx(line["loss"], rel=1e-3)
    assert {each["loss"] for each in kinoloom.plan(recipe, "train.shift=1", step=1)["samples"]} == {None}


def test_a_task_that_teaches_nothing_is_reported_once(recipe, monkeypatch, capsys):
    losses = FlowMatching.losses
    monkeypatch.setattr(FlowMatching, "losses", lambda *args: {"velocity": 0 * losses(*args)["velocity"]})
    tasks = {task for (task,) in metrics(kinoloom.train(recipe), "task")}
    assert capsys.readouterr().err.count("learnt nothing") == len(tasks)


def test_a_run_that_stays_non_finite_stops_unsaved(recipe, monkeypatch):
    poison(monkeypatch, ".mp4")
    with pytest.raises(kinoloom.KinoloomError, match=r"Step 3 gave a non-finite loss or gradient on \d.mp4"):
        kinoloom.train(recipe, "train.save_every=9")
    assert not list(recipe.parent.glob("runs/recipe/checkpoints/*"))


def test_weights_and_biases_gets_each_step(recipe, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": str(recipe.parent)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = kinoloom.train(recipe, "train.wandb_project=trial")
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert repr(metrics(run)[-1]["loss"]).encode() in log.read_bytes()
