"""Stopping and carrying on."""

import json
import pickle
import shutil
import signal
import subprocess
import time

import pytest
import torch

import kinoloom
from kinoloom.io.tensors.distributed import CheckpointTensors
from tests.engine.training.test_loop import weights
from tests.support import command_line, metrics, run_command, write_clip

KEYS = "step", "task", "samples", "loss", "grad_norm", "learning_rate"


def start(recipe, *overrides, until):
    """A training process that has logged some steps."""
    process = subprocess.Popen(command_line("train", recipe, *overrides), stderr=subprocess.PIPE, text=True)
    log = recipe.parent / "runs/recipe/metrics.jsonl"
    while not log.exists() or log.read_text().count("\n") < until:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


@pytest.mark.parametrize(
    "more",
    [["train.ema=0.9"], ["train.optimizer=adamw", "data.windows=random"], ["lora={rank=2, dropout=0.3}"]],
    ids=["muon", "adamw", "lora with dropout"],
)
def test_raising_steps_continues_bit_for_bit(recipe, more):
    whole = kinoloom.train(recipe, *more, "output=runs/whole", "train.steps=6")
    kinoloom.train(recipe, *more, "train.steps=3")
    resumed = kinoloom.train(recipe, *more, "train.steps=6")
    assert metrics(resumed, *KEYS) == metrics(whole, *KEYS)
    torch.testing.assert_close(weights(resumed, 6, ""), weights(whole, 6, ""), rtol=0, atol=0)


def test_a_cosine_schedule_keeps_its_horizon_when_steps_rise(recipe):
    kinoloom.train(recipe, "train.schedule=cosine")
    rates = [
        rate for (rate,) in metrics(kinoloom.train(recipe, "train.schedule=cosine", "train.steps=6"), "learning_rate")
    ]
    assert rates[3] == rates[4] == rates[5] == pytest.approx(rates[1] / 10)


def test_after_a_kill_the_same_command_gives_the_same_run(recipe):
    more = "train.steps=40", "cache.workers=1"
    process = start(recipe, *more, until=7)
    process.send_signal(signal.SIGSTOP)
    second = run_command("train", recipe, *more)
    process.kill()
    process.communicate(timeout=20)  # this ends only when its workers have gone too
    assert (second.returncode, "Another process is training" in second.stderr) == (2, True)
    whole = kinoloom.train(recipe, *more, "output=runs/whole")
    assert metrics(kinoloom.train(recipe, *more), *KEYS) == metrics(whole, *KEYS)


def test_a_signal_saves_the_step_in_hand_and_exits_cleanly(recipe):
    process = start(recipe, "train.steps=9999", "train.save_every=9999", "cache.workers=1", until=2)
    process.stderr.close()  # as when the signal has already ended `tee`
    process.send_signal(signal.SIGUSR1)
    process.wait(60)
    run = recipe.parent / "runs/recipe"
    assert process.returncode == 0
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{len(metrics(run)):08d}"]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "checkpoint.json"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(recipe, file, capsys):
    run = kinoloom.train(recipe)
    before = metrics(run, *KEYS)
    path = run / "checkpoints/step-00000004" / file
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + b"\0" * 64 + data[len(data) // 2 + 64 :])
    kinoloom.train(recipe, "train.steps=3", "train.keep=1")
    assert "step-00000004 is damaged" in capsys.readouterr().err
    assert [path.parent.name for path in run.glob("checkpoints/*/checkpoint.json")] == ["step-00000003"]
    assert metrics(kinoloom.train(recipe), *KEYS) == before


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(kinoloom.InputError, match=r"builtins\.print, which is not data"):
        CheckpointTensors(str(tmp_path))


def test_a_full_disk_leaves_the_earlier_checkpoint(recipe, monkeypatch):
    run = kinoloom.train(recipe, "train.steps=2", "train.keep=1")

    def full(self, data):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("kinoloom.io.tensors.distributed._Measured.write", full)
        with pytest.raises(kinoloom.KinoloomError, match=r"No space left.*Earlier checkpoints are intact"):
            kinoloom.train(recipe, "train.keep=1")
    assert [path.parent.name for path in run.glob("checkpoints/*/checkpoint.json")] == ["step-00000002"]
    assert len(metrics(kinoloom.train(recipe, "train.keep=1"))) == 4


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("train.learning_rate=0.5", "train.learning_rate: 0.004 → 0.5"),
        ("data.frames=[5]", r"data\[0\].frames: \[9\] → \[5\]"),
        ("lora.rank=2", "lora.rank: not set → 2"),
        ('train.exclude=[{clip="1.mp4", from_step=2}]', "train.exclude"),
    ],
)
def test_a_recipe_that_would_alter_the_past_is_refused(recipe, change, shown):
    run = kinoloom.train(recipe, "train.steps=2")
    with pytest.raises(kinoloom.InputError, match=rf"(?s){shown}.*model\.path={run}"):
        kinoloom.train(recipe, change)
    assert len(metrics(run)) == 2


def test_changed_data_is_refused_by_name(recipe):
    kinoloom.train(recipe, "train.steps=2")
    write_clip(recipe.parent / "clips/new.mp4", 50, "new")
    (recipe.parent / "clips/1.txt").write_text("reworded")
    with pytest.raises(kinoloom.InputError, match=r"(?s)added: new\.mp4.*changed in content or caption: 1\.mp4"):
        kinoloom.train(recipe)


def test_a_moved_project_and_a_later_exclusion_resume(recipe, tmp_path_factory):
    kinoloom.train(recipe, "train.steps=2")
    moved = shutil.move(recipe.parent, tmp_path_factory.mktemp("elsewhere") / "project") / "recipe.toml"
    run = kinoloom.train(moved, "data.source=clips", "train.steps=8", 'train.exclude=[{clip="1.mp4", from_step=3}]')
    assert not any("1.mp4" in samples for (samples,) in metrics(run, "samples")[2:])


def test_a_branch_carries_on_with_the_optimizer_and_step(recipe):
    parent = kinoloom.train(recipe)
    branch = kinoloom.train(recipe, "output=runs/branch", f"train.branch_from={parent}/checkpoints/step-00000002")
    assert metrics(branch, *KEYS) == metrics(parent, *KEYS)


@pytest.mark.parametrize("first", [[], ["lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.parametrize("second", [[], ["lora={rank=4, alpha=1}"]], ids=["full", "lora"])
def test_a_new_run_starts_from_an_earlier_runs_weights_and_outlives_it(recipe, first, second):
    parent = kinoloom.train(recipe, *first, "train.learning_rate=0.02")
    expected = kinoloom.read_video(kinoloom.sample(parent, prompt="a", out=recipe.parent / "parent.mp4")[0])
    more = *second, "output=runs/child", "model.path=runs/recipe", "train.learning_rate=0"
    child = kinoloom.train(recipe, *more, "train.steps=1")
    shutil.rmtree(parent)
    kinoloom.train(recipe, *more, "train.steps=2")
    made = kinoloom.read_video(kinoloom.sample(child, prompt="a", out=recipe.parent / "child.mp4")[0])
    assert abs(made.astype(int) - expected).mean() < 1


def test_a_lora_checkpoint_holds_only_the_adapter(recipe):
    run = kinoloom.train(recipe, 'lora={rank=3, targets=["attn.to_q"]}')
    stored = weights(run, 4, "")
    assert all(".attn.to_q.lora_" in name and 3 in tensor.shape for name, tensor in stored.items())
    assert {name.partition("/")[0] for name in stored} == {"model", "optimizer"}
    assert json.loads((run / "checkpoints/step-00000004/checkpoint.json").read_text())["adapter_scale"] == 1
