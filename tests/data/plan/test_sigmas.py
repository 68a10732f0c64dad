from statistics import NormalDist

import numpy as np
import pytest

from kinoloom.core.errors import InputError
from kinoloom.data.plan.sigmas import SigmaSettings
from tests.data.plan.test_order import draws_of
from tests.support import write_clips


def test_each_run_of_samples_has_one_sigma_from_every_bucket(tmp_path):
    draws = draws_of(write_clips(tmp_path, 2), batch=3, timesteps="uniform", shift=1, timestep_buckets=5)
    buckets = [int(5 * draws.at(step, slot).sigma) for step in range(1, 11) for slot in range(3)]
    runs = [tuple(buckets[start : start + 5]) for start in range(0, 30, 5)]
    assert all(sorted(run) == [0, 1, 2, 3, 4] for run in runs)
    assert len(set(runs)) > 1


@pytest.mark.parametrize(
    ("limits", "fault"),
    [({"min_sigma": 0.6, "max_sigma": 0.5}, "swap them"), ({"max_sigma": 0.8}, "serves 0.875 to 1")],
)
def test_limits_that_leave_an_expert_nothing_are_refused(limits, fault):
    with pytest.raises(InputError, match=fault):
        SigmaSettings(**limits).check_sigmas([(0.875, 1.0), (0.0, 0.875)])


@pytest.mark.parametrize(("tokens", "mean"), [(93, 0.617), (1024, 0.95), (6120, 2.775), (32_640, 12.27)])
def test_token_shift_is_a_stretched_logit_normal_with_a_tenth_uniform(tokens, mean):
    settings, generator = SigmaSettings(timesteps="token_shift"), np.random.default_rng(0)
    drawn = np.array([settings.draw_sigma(generator, (1, 1), tokens=tokens) for _ in range(4000)])
    assert drawn.min() >= 0.001 and drawn.max() <= 1
    first, last = (1 / (1 + np.exp(-mean - z)) for z in (-2.5758, 3.0902))
    for sigma in (0.1, 0.3, 0.5, 0.7, 0.9, 0.97):
        unstretched = first + sigma * (last - first)
        below = 0.9 * NormalDist(mean).cdf(np.log(unstretched / (1 - unstretched))) + 0.1 * sigma
        assert (drawn < sigma).mean() == pytest.approx(below, abs=0.025)
