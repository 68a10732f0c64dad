"""Runs counted in epochs, and what a run says of its experts."""

import re
import tomllib

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kinoloom
from tests.miniatures import wan
from tests.support import metrics, write_clips, write_recipe


@pytest.fixture
def recipe(tmp_path):
    """Five windows at batch 2, so that an epoch is 3 steps. The file counts in steps."""
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 5), model={"family": "nano", "blocks": 1, "heads": 1})


def test_a_run_in_epochs_saves_logs_and_goes_on_by_them(recipe, capsys):
    run = kinoloom.train(recipe, "train.epochs=2", "train.save_every_epochs=1", "train.schedule=cosine")
    assert metrics(run, "step", "epoch") == [[1, 1], [2, 1], [3, 1], [4, 2], [5, 2], [6, 2]]
    assert sorted(path.name[-1] for path in run.glob("checkpoints/step-*")) == ["3", "6"]
    printed = capsys.readouterr().err
    assert "Epoch: 3 steps, for 5 windows at batch 2" in printed
    assert re.search(r"Training 6/6, 0:00:00 left  epoch 2/2  loss [\d.]+  [\d.]+ s/step", printed)
    assert "each of 3 steps" in (run / "report.html").read_text()

    saved = run / "recipe.toml"
    train = tomllib.loads(saved.read_text())["train"]
    assert (train["epochs"], train["decay_steps"], train.keys() & {"steps", "save_every"}) == (2, 6, set())
    kinoloom.train(saved)
    assert "has already trained 6 steps; raise train.epochs" in capsys.readouterr().err
    assert metrics(kinoloom.train(saved, "train.steps=7", "data.weight=1"), "epoch")[6:] == [[3]]


@pytest.mark.parametrize("keys", [{"epochs": 2}, {"save_every_epochs": 1}])
def test_a_file_that_counts_in_both_steps_and_epochs_is_refused(tmp_path, keys):
    with pytest.raises(kinoloom.InputError, match=rf"and train\.{next(iter(keys))} are both set; leave one out"):
        kinoloom.load_recipe(write_recipe(tmp_path, "clips", train=keys))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A recipe whose first two steps train the low-noise expert, and whose third trains the other."""
    folder = tmp_path_factory.mktemp("experts")
    train = {"steps": 3, "save_every": 1, "batch": 1, "high_noise_share": 0.5, "warmup_steps": 0}
    model = wan.make(folder / "model", "2.2-t2v")
    data = {"frames": [1], "fps": 24, "windows": "head"}
    return write_recipe(
        folder, write_clips(folder / "clips", 1), model=model, data=data, train=train, lora={"rank": 2}, seed=6
    )


@pytest.mark.parametrize(
    "optimizer", ["adamw", *(pytest.param(each, marks=pytest.mark.slow) for each in ("muon", "prodigy"))]
)
def test_each_expert_has_its_loss_and_one_that_never_trained_is_named_on_export(experts, optimizer, tmp_path):
    run = kinoloom.train(experts, f"train.optimizer={optimizer}", f"output={tmp_path / 'run'}")
    assert metrics(run, "expert") == [["low_noise"], ["low_noise"], ["high_noise"]]
    (event,) = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss/high_noise")
    assert (event.step, event.value) == (3, pytest.approx(metrics(run)[2]["loss"]))
    assert re.search(r"Loss by expert.*high_noise.*low_noise", (run / "report.html").read_text(), re.DOTALL)
    assert "after 2 steps of its own" in (run / "report.html").read_text()

    def warnings(step):
        found = kinoloom.export_weights(run, format="comfyui", out=tmp_path / str(step), step=step)["warnings"]
        return [each.partition(",")[0] for each in found if "expert" in each]

    assert warnings(2) == ["The high_noise expert got none of the first 2 steps"]
    assert warnings(3) == []
