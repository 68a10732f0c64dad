"""Runs that come from other runs, and checkpoints that are kept elsewhere."""

import pytest

import kinoloom
from tests.support import metrics


def advice(recipe, *overrides):
    """The two ways on that a refusal offers, as overrides."""
    with pytest.raises(kinoloom.InputError) as refused:
        kinoloom.train(recipe, *overrides, "train.steps=99", "seed=7")
    return [line.split() for line in str(refused.value).splitlines() if line.startswith("  output=")]


def video(run):
    return kinoloom.read_video(kinoloom.sample(run, prompt="a", out=run / "a.mp4")[0]).astype(int)


def test_another_runs_checkpoints_are_left_alone(recipe):
    kinoloom.train(recipe, "train.checkpoints=store")
    with pytest.raises(kinoloom.InputError, match="holds checkpoints, but not those of"):
        kinoloom.train(recipe, "train.checkpoints=store", "output=runs/other", "train.steps=9")


def test_a_run_does_not_start_again_because_its_checkpoints_are_elsewhere(recipe):
    run = kinoloom.train(recipe, "train.checkpoints=store")
    with pytest.raises(kinoloom.InputError, match="keeps its checkpoints in"):
        kinoloom.train(recipe)
    assert len(metrics(run)) == 4


def test_a_branch_from_a_store_gets_the_weights_that_its_trunk_inherited(recipe):
    kinoloom.train(recipe, "output=runs/base", "train.learning_rate=0.02")
    more = "model.path=runs/base", "lora.rank=2"
    trunk = kinoloom.train(recipe, *more, "train.checkpoints=store")
    branching = "output=runs/branch", "train.branch_from=store/step-00000002"
    with pytest.raises(kinoloom.InputError, match="did not begin from the run that"):
        kinoloom.train(recipe, "lora.rank=2", *branching)
    with pytest.raises(kinoloom.InputError, match="use its rank and alpha"):
        kinoloom.train(recipe, *more, *branching, "lora.alpha=64")
    assert metrics(kinoloom.train(recipe, *more, *branching, "train.ema=0.9"), "loss") == metrics(trunk, "loss")[2:]


def test_the_advice_of_a_refusal_works_for_a_branch_with_its_own_store(recipe):
    kinoloom.train(recipe, "output=runs/trunk", "train.steps=2")
    more = "train.branch_from=runs/trunk", "train.checkpoints=store", "train.learning_rate=0.02"
    run = kinoloom.train(recipe, *more)
    from_weights, _ = advice(recipe, *more)
    assert abs(video(kinoloom.train(recipe, *more, *from_weights, "train.learning_rate=0")) - video(run)).mean() < 1


def test_a_starting_adapter_is_not_applied_twice(recipe):
    first = kinoloom.train(recipe, "output=runs/first", "lora.rank=2", "train.learning_rate=0.05")
    kinoloom.export_weights(first, format="diffusers", out=recipe.parent / "start.safetensors")
    more = 'lora={rank=2, path="start.safetensors"}', "train.learning_rate=0"
    kinoloom.train(recipe, *more)
    from_weights, _ = advice(recipe, *more)
    assert abs(video(kinoloom.train(recipe, *more, *from_weights)) - video(first)).mean() < 1


def test_the_order_of_tasks_and_how_clips_are_fetched_may_change(recipe):
    whole = kinoloom.train(recipe, "output=runs/whole")
    kinoloom.train(recipe, "train.steps=1")
    resumed = kinoloom.train(recipe, "data.tasks={i2v=1, t2v=1}", "data.retries=20")
    assert metrics(resumed, "samples", "loss") == metrics(whole, "samples", "loss")
