"""The held-out loss of a model with two experts measures those that learn."""

import pytest

import kinoloom
from kinoloom.tools.evaluation.loss import trained_sigmas
from tests.miniatures import wan
from tests.support import write_clips, write_recipe

HIGH, LOW = (0.875, 1.0), (0.0, 0.875)


@pytest.mark.parametrize(
    ("sigmas", "experts", "expected"),
    [
        ((0.9, 0.1), [(0.0, 1.0)], [0.1, 0.9]),
        ((0.1, 0.9), [HIGH, LOW], [0.1, 0.9]),
        ((0.1, 0.9), [HIGH], [0.8875, 0.9875]),
        ((0.1, 0.9), [LOW], [0.0875, 0.7875]),
        ((0.9, 0.95), [HIGH], [0.9, 0.95]),
    ],
)
def test_noise_levels_are_kept_unless_one_is_a_frozen_experts(sigmas, experts, expected, capsys):
    assert trained_sigmas(sigmas, experts) == expected
    assert "misses" not in capsys.readouterr().err


def test_an_expert_that_no_noise_level_reaches_is_named(capsys):
    assert trained_sigmas([0.5], [HIGH, LOW]) == [0.5]
    assert "misses the expert for noise levels 0.875 to 1" in capsys.readouterr().err


@pytest.mark.slow
def test_every_noise_level_of_a_run_on_one_expert_shows_its_training(tmp_path):
    model = wan.make(tmp_path / "model", "2.2-t2v") | {"trains": "high"}
    train = {"steps": 2, "save_every": 1, "warmup_steps": 0, "optimizer": "adamw", "learning_rate": 0.02}
    tables = {"model": model, "train": train, "data": {"held_out": 0.4, "fps": 24}, "eval": {"window_count": 1}}
    run = kinoloom.train(write_recipe(tmp_path, write_clips(tmp_path / "clips", 8), **tables))
    first, second = (each["sigmas"] for each in kinoloom.evaluate(run, videos=0, all_steps=True)["losses"])
    assert list(first) == ["0.8875", "0.9125", "0.9375", "0.9625", "0.9875"]
    assert all(first[sigma] != second[sigma] for sigma in first)
