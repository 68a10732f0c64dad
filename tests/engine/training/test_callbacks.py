"""What `train` tells its callbacks, and what happens when one stops the run or fails."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import kinoloom
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.training.callbacks import Callback, StopTraining
from tests.engine.parallel.ranks import on_ranks
from tests.support import metrics, write_clips, write_recipe


class Recorder(Callback):
    """Keeps what it is told, and raises `error` from the method `event` at `step`."""

    def __init__(self, event=None, step=None, error=None):
        self.told = {"on_step": [], "on_checkpoint": [], "on_held_out_loss": [], "on_validation": []}
        self.trigger, self.error = (event, step), error

    def note(self, event, value):
        self.told[event].append(value)
        if (event, value["step"]) == self.trigger:
            raise self.error

    def steps(self, event):
        return [value["step"] for value in self.told[event]]

    def on_step(self, metrics):
        self.note("on_step", metrics)

    def on_checkpoint(self, checkpoint):
        assert Path(checkpoint["location"], "checkpoint.json").exists()
        self.note("on_checkpoint", checkpoint)

    def on_held_out_loss(self, metrics):
        self.note("on_held_out_loss", metrics)

    def on_validation(self, videos):
        self.note("on_validation", videos)


class Meddler(Callback):
    def on_step(self, metrics):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(metrics["step"])
        metrics["samples"].clear()

    def on_held_out_loss(self, metrics):
        metrics.clear()


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callbacks")
    tables = {"train": {"keep": 1}, "validation": {"prompts": ["a square"], "every": 2}, "sampling": {"steps": 1}}
    return write_recipe(folder, write_clips(folder / "clips"), data={"held_out": 0.3}, **tables)


@pytest.fixture(scope="module")
def plain_steps(recipe):
    return metrics(kinoloom.train(recipe), "samples", "loss")


def test_callbacks_hear_of_everything_and_change_nothing(recipe, plain_steps, tmp_path):
    recorder = Recorder()
    run = kinoloom.train(recipe, f"output={tmp_path}", callbacks=[Meddler(), recorder])
    assert metrics(run, "samples", "loss") == plain_steps
    assert recorder.told["on_step"] == metrics(run)
    assert recorder.told["on_held_out_loss"] == Run(run).held_out.read()
    assert [recorder.steps(event) for event in ("on_checkpoint", "on_held_out_loss")] == [[2, 4]] * 2
    assert recorder.steps("on_validation") == [0, 2, 4]
    file = run / "samples/step-00000004/0000.mp4"
    assert recorder.told["on_validation"][-1] == {"step": 4, "files": [str(file)], "prompts": ["a square"]}
    assert file.exists()


@pytest.mark.parametrize(("event", "step"), [("on_step", 1), ("on_held_out_loss", 2)])
def test_a_callback_stops_the_run_with_a_checkpoint_that_resumes(recipe, plain_steps, tmp_path, event, step):
    stopper = Recorder(event, step, StopTraining())
    run = kinoloom.train(recipe, f"output={tmp_path}", callbacks=[stopper])
    assert stopper.steps("on_step")[-1] == step
    assert stopper.steps("on_checkpoint") == Run(run).checkpoints.steps() == [step]
    assert metrics(kinoloom.train(recipe, f"output={tmp_path}"), "samples", "loss") == plain_steps


@pytest.mark.parametrize(
    ("event", "step", "error"),
    [("on_step", 1, SystemExit(3)), ("on_validation", 2, ValueError("mine")), ("on_checkpoint", 4, OSError("mine"))],
)
def test_a_failing_callback_costs_no_step_and_the_others_hear_of_the_save(recipe, tmp_path, event, step, error):
    failing, other = Recorder(event, step, error), Recorder()
    with pytest.raises(type(error)) as raised:
        kinoloom.train(recipe, f"output={tmp_path}", callbacks=[failing, other])
    assert raised.value is error
    assert error.__notes__ == [f"The run is saved at step {step}."]
    assert Run(tmp_path).checkpoints.steps() == other.steps("on_checkpoint")[-1:] == [step]
    assert other.steps("on_step") == list(range(1, step + 1))
    if event == "on_step":
        assert failing.steps("on_checkpoint") == []


@pytest.mark.parametrize("callbacks", [Recorder(), [Recorder], [print]])
def test_what_is_not_a_list_of_callbacks_is_refused_first(callbacks):
    with pytest.raises(kinoloom.InputError, match=r"^callbacks.*; pass "):
        kinoloom.train("absent.toml", callbacks=callbacks)


def stop_and_then_fail(recipe, output):
    """The first call is given callbacks on every rank, and the second on rank 0 alone."""
    rank, stopper = os.environ["RANK"], Recorder("on_step", 1, StopTraining())
    kinoloom.train(recipe, f"output={output}", callbacks=[stopper])
    failing = [Recorder("on_step", 3, ValueError("mine"))] if rank == "0" else []
    with pytest.raises(ValueError if rank == "0" else kinoloom.KinoloomError, match="mine"):
        kinoloom.train(recipe, f"output={output}", "validation.prompts=", callbacks=failing)
    seen = {"steps": stopper.steps("on_step"), "saved": Run(output).checkpoints.steps()}
    (output / f"{rank}.json").write_text(json.dumps(seen))


def test_only_rank_0_is_told_and_all_ranks_stop_or_raise_together_after_the_save(recipe, tmp_path):
    on_ranks(2, stop_and_then_fail, recipe, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert seen == [{"steps": [1], "saved": [3]}, {"steps": [], "saved": [3]}]
