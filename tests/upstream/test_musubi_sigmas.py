"""Noise levels, loss weights and learning rates, against numbers recorded from musubi-tuner."""

import numpy as np
import pytest
import torch

from kinoloom.core.flow import loss_weight
from kinoloom.engine.training.settings import TrainSettings
from tests.upstream.support import vectors

RECORDED = vectors("musubi_training")
QUANTILES = RECORDED["quantiles"]
LATENT_SIZE = (104, 60)


@pytest.mark.parametrize("case", RECORDED["samplers"], ids=lambda case: case["flags"])
def test_a_sampler_has_its_quantiles(case):
    settings = TrainSettings(**case["train"])
    sigmas = sorted(settings.draw_sigma(np.random.default_rng(0), LATENT_SIZE, quantile=each) for each in QUANTILES)
    on_a_grid = "sampling sigma" in case["flags"]  # of 1000 levels, which the shift spreads
    assert sigmas == pytest.approx(case["sigmas"], abs=1e-3 * settings.shift + 1e-5 if on_a_grid else 1e-4)


def test_a_thousand_levels_are_its_sigma_samplers():
    settings, recorded = TrainSettings(timesteps="uniform", shift=1, sigma_levels=1000), RECORDED["levels"]
    rng, quantiles = np.random.default_rng(0), recorded["quantiles"]
    sigmas = [settings.draw_sigma(rng, LATENT_SIZE, quantile=1 - each) for each in quantiles]
    assert sigmas == pytest.approx(recorded["sigmas"], abs=1e-6)


@pytest.mark.parametrize("case", RECORDED["sampled"], ids=lambda case: case["flags"])
def test_mixed_and_truncated_samplers_have_its_distribution(case):
    settings, rng, draws = TrainSettings(**case["train"]), np.random.default_rng(0), 20_000
    sigmas = np.array([settings.draw_sigma(rng, LATENT_SIZE) for _ in range(draws)])
    for share, sigma in zip(QUANTILES, case["sigmas"], strict=True):
        assert (sigmas < sigma).mean() == pytest.approx(share, abs=4 * np.sqrt(share * (1 - share) / draws))


@pytest.mark.parametrize("weighting", ["sigma_sqrt", "cosmap"])
def test_loss_weights_are_its_own(weighting):
    recorded = RECORDED["loss_weights"]
    weights = loss_weight(weighting, torch.tensor(recorded["sigmas"]))
    assert weights.tolist() == pytest.approx(recorded[weighting], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("constant_with_warmup --lr_warmup_steps 3", {"warmup_steps": 3}),
        ("cosine --lr_warmup_steps 3", {"schedule": "cosine", "warmup_steps": 3, "final_rate_share": 0}),
        ("linear --lr_warmup_steps 3", {"schedule": "linear", "warmup_steps": 3, "final_rate_share": 0}),
        ("cosine_with_min_lr --lr_scheduler_min_lr_ratio 0.2", {"schedule": "cosine", "final_rate_share": 0.2}),
        (
            "cosine_with_restarts --lr_scheduler_num_cycles 2 --lr_warmup_steps 2",
            {"schedule": "cosine", "schedule_cycles": 2, "warmup_steps": 2, "final_rate_share": 0},
        ),
        (
            "polynomial --lr_scheduler_power 3 --lr_warmup_steps 2",
            {"schedule": "polynomial", "schedule_power": 3, "warmup_steps": 2, "final_rate_share": 1e-7},
        ),
        ("inverse_sqrt --lr_warmup_steps 2", {"schedule": "inverse_sqrt", "warmup_steps": 2}),
        ("inverse_sqrt --lr_scheduler_timescale 5", {"schedule": "inverse_sqrt", "schedule_timescale": 5}),
        (
            "warmup_stable_decay --lr_warmup_steps 2 --lr_decay_steps 4 --lr_scheduler_min_lr_ratio 0.2",
            {
                "schedule": "cosine",
                "warmup_steps": 2,
                "stable_steps": 4,
                "first_rate_share": 0.2,
                "final_rate_share": 0.2,
            },
        ),
        ("rex", {"schedule": "rex", "final_rate_share": 0.01}),
    ],
)
def test_rates_follow_its_schedules(flags, keys):
    settings = TrainSettings(steps=10, learning_rate=1, warmup_from_zero=True, **keys)
    rates = [settings.learning_rate_at(step) for step in range(1, 11)]
    assert rates == pytest.approx(RECORDED["rates"][f"--lr_scheduler {flags}"], abs=1e-6)
