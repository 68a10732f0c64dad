"""Noise levels, the loss, the schedule and the optimizer, each against its definition or torch's own."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from kinoloom.core.errors import InputError
from kinoloom.engine.training.objectives.base import Objective
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.engine.training.optimizer import Optimizer
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.families.batch import Batch, Conditioning
from kinoloom.families.network import Network


def lognorm(t):
    return stats.norm.cdf(special.logit(t))


def mode(t):
    u = np.linspace(1, 0, 10_001)
    return 1 - np.interp(t, 1 - u - 1.29 * (np.cos(np.pi * u / 2) ** 2 - 1 + u), u)


CDFS = {"uniform": lambda t: t, "lognorm": lognorm, "mix": lambda t: 0.7 * lognorm(t) + 0.3 * t, "mode": mode}


@pytest.mark.parametrize("shift", [1, 3])
@pytest.mark.parametrize("sampler", CDFS)
def test_sigma_has_its_distribution_and_no_other(sampler, shift):
    rng = np.random.default_rng(0)
    settings = TrainSettings(timesteps=sampler, shift=shift)
    sigmas = np.array([settings.draw_sigma(rng, (4, 4)) for _ in range(12_000)])
    times = sigmas / (shift - (shift - 1) * sigmas)
    assert [name for name, cdf in CDFS.items() if stats.kstest(times, cdf, method="asymp").pvalue > 0.001] == [sampler]
    assert 0 < sigmas.min() < sigmas.max() < 1


class Echo(Network):
    def forward(self, noisy, sigma, conditionings):
        return noisy

    def blocks(self):
        return []


def test_the_loss_is_the_velocity_error_where_the_mask_allows():
    clean, noise = torch.randn(2, 1, 1, 3, 2, 2, 2)
    mask = torch.tensor([1.0, 0]).view(1, 1, 1, 2, 1, 1).expand(1, 1, 1, 2, 2, 2)
    errors = (0.75 * clean + 0.25 * noise - (noise - clean)) ** 2
    for loss_mask, expected in ((None, errors.mean()), (mask, errors[:, :, :, 0].mean())):
        batch = Batch(clean, noise, torch.tensor([0.25]), [Conditioning("t2v", ())], loss_mask)
        torch.testing.assert_close(FlowMatching()(Echo(), batch, torch.float32)["velocity"][0], expected)


@pytest.mark.parametrize("losses", [{}, {"mean": torch.tensor(1.0)}, {"one": torch.ones(1), "two": torch.ones(2)}])
def test_an_objective_must_give_a_loss_for_each_sample(losses):
    class Careless(Objective):
        name = "careless"

        def losses(self, network, batch, dtype):
            return losses

    batch = Batch(*torch.randn(2, 1, 1, 3, 2, 2, 2), torch.tensor([0.25]), [Conditioning("t2v", ())])
    with pytest.raises(InputError, match=r"The objective careless returned .* of shape \[1\]"):
        Careless()(Echo(), batch, torch.float32)


def test_an_objective_that_is_not_installed_is_refused():
    with pytest.raises(
        InputError, match=r"train\.objective is 'flow', which is not installed; use one of flow_matching"
    ):
        TrainSettings(objective="flow").check(1)


def test_the_rate_warms_up_and_then_follows_its_schedule():
    cosine = TrainSettings(learning_rate=1.0, warmup_steps=10, steps=110, schedule="cosine")
    assert [cosine.learning_rate_at(step) for step in (1, 10, 60, 110, 500)] == pytest.approx([0.1, 1, 0.55, 0.1, 0.1])
    assert cosine.replace(schedule="constant").learning_rate_at(60) == 1


@pytest.mark.parametrize(
    ("kind", "keys", "adamw"),
    [
        ("muon", {}, {"betas": (0.95, 0.95)}),
        ("adamw", {}, {}),
        ("adamw", {"betas": (0.5, 0.8), "epsilon": 0.1}, {"betas": (0.5, 0.8), "eps": 0.1}),
    ],
)
def test_updates_are_those_of_torchs_optimizers(kind, keys, adamw):
    torch.manual_seed(0)
    start = {
        "tall": torch.randn(24, 8),
        "wide": torch.randn(8, 24),
        "square": torch.randn(16, 16),
        "bias": torch.randn(8),
    }
    ours, theirs = ({name: value.clone().requires_grad_() for name, value in start.items()} for _ in range(2))
    optimizer = Optimizer(ours, TrainSettings(optimizer=kind, weight_decay=0.1, **keys), None)
    matrices = [weight for weight in theirs.values() if weight.ndim == 2 and kind == "muon"]
    references = [torch.optim.AdamW([theirs["bias"]] if matrices else theirs.values(), 0.01, weight_decay=0.1, **adamw)]
    if matrices:
        references.append(torch.optim.Muon(matrices, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"))
    for _ in range(5):
        for name in start:
            theirs[name].grad = torch.randn_like(start[name])
            ours[name].grad = theirs[name].grad.clone()
        optimizer.step(0.01)
        for reference in references:
            reference.step()
    for name in start:
        error = (ours[name] - theirs[name]).norm() / (theirs[name] - start[name]).norm()
        assert error < (0.03 if kind == "muon" and name != "bias" else 1e-4)  # torch's Muon works in bfloat16
