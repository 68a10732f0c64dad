"""Clips that go bad, and stores that go away, after the scan."""

import os

import pytest

import kinoloom
from kinoloom.core.errors import OutageError, UnusableError
from kinoloom.data.formats import base
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.training.trainer import Trainer
from tests.support import metrics


def failing(monkeypatch, error, *names):
    read = base.open_stream

    def open_stream(stream):
        if stream.location.endswith(names):
            raise error
        return read(stream)

    monkeypatch.setattr(base, "open_stream", open_stream)


def samples(run):
    return [clip for (step,) in metrics(run, "samples") for clip in step]


def test_a_damaged_clip_is_replaced_and_a_resume_repeats_that(recipe, monkeypatch):
    more = "cache.mode=off", "train.steps=8"
    clean = samples(kinoloom.train(recipe, *more, "output=runs/clean"))
    with monkeypatch.context() as patch:
        failing(patch, UnusableError("damaged", "It is cut short."), "2.mp4")
        run = kinoloom.train(recipe, *more)
    replaced, logged = samples(run), metrics(run, "samples", "loss")
    assert "2.mp4" in clean
    assert [ours != theirs for ours, theirs in zip(replaced, clean, strict=True)] == [clip == "2.mp4" for clip in clean]
    assert {entry["clip"] for entry in Run(run).damage.read()} == {"2.mp4"}

    Run(run).checkpoints.set_aside_after(4)  # as if killed before these were saved; the clip reads well again
    assert metrics(kinoloom.train(recipe, *more), "samples", "loss") == logged
    planned = [[each["id"] for each in kinoloom.plan(recipe, step=step)["samples"]] for step in range(1, 9)]
    assert planned == [step for step, _ in logged]


def test_too_much_damage_saves_and_stops(recipe, monkeypatch):
    failing(monkeypatch, UnusableError("damaged", "It is cut short."), "2.mp4")
    with pytest.raises(kinoloom.KinoloomError, match=r"train\.damage_limit.*saved at step (\d+)") as stopped:
        kinoloom.train(recipe, "cache.mode=off", "train.steps=99", "train.save_every=99", "train.damage_limit=0.01")
    run = Run(recipe.parent / "runs/recipe")
    assert f"saved at step {run.checkpoints.steps()[-1]}." in str(stopped.value)


def test_an_outage_replaces_nothing(recipe, monkeypatch):
    clean = kinoloom.train(recipe, "cache.mode=off", "train.steps=6", "output=runs/clean")
    last = max(set(samples(clean)), key=samples(clean).index)
    with monkeypatch.context() as patch:
        failing(patch, OutageError("The store is down."), last)
        with pytest.raises(kinoloom.KinoloomError, match=r"The store is down\. The run is saved at step [1-5]"):
            kinoloom.train(recipe, "cache.mode=off", "train.steps=6", "train.save_every=9")
    assert metrics(kinoloom.train(recipe, "train.steps=6"), "samples", "loss") == metrics(clean, "samples", "loss")


def test_a_killed_worker_saves_and_stops(recipe, monkeypatch):
    monkeypatch.setattr("kinoloom.engine.training.fetcher.Fetcher._slot", lambda *_: os._exit(9))
    with pytest.raises(kinoloom.KinoloomError, match="worker process was killed"):
        kinoloom.train(recipe, "cache.workers=1")


def test_plan_writes_a_steps_samples_as_videos(recipe):
    shown = kinoloom.plan(recipe, step=2, out=recipe.parent / "step")["samples"]
    for sample in shown:
        written = kinoloom.read_video(recipe.parent / f"step/{sample['slot']:04d}.mp4")
        assert abs(written.astype(int) - kinoloom.read_video(sample["path"])).mean() < 4  # H.264 twice
    assert [sample["conditions"] for sample in shown] == [["first_frame"]] * 2


def test_a_run_resumes_after_a_file_really_goes_bad(recipe, monkeypatch):
    step = Trainer.step

    def spoiling(self, number, share):
        (recipe.parent / "clips/2.mp4").write_bytes(b"spoilt")
        return step(self, number, share)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", spoiling)
        run = kinoloom.train(recipe, "cache.mode=off", "train.steps=12")
    logged = metrics(run, "samples", "loss")
    Run(run).checkpoints.set_aside_after(8)
    assert metrics(kinoloom.train(recipe, "cache.mode=off", "train.steps=12"), "samples", "loss") == logged


def test_a_deleted_clip_may_be_excluded_from_then_on(recipe, capsys):
    kinoloom.train(recipe)
    (recipe.parent / "clips/2.mp4").unlink()
    with pytest.raises(kinoloom.InputError, match=r"(?s)removed: 2\.mp4.*from_step = 5"):
        kinoloom.train(recipe, "train.steps=12")
    exclude = 'train.exclude=[{clip="2.mp4", from_step=5}, {clip="clips/2.mp4", from_step=5}]'
    assert "2.mp4" not in samples(kinoloom.train(recipe, "train.steps=12", exclude))[8:]
    assert "train.exclude names clips/2.mp4, but no clip has that id" in capsys.readouterr().err
