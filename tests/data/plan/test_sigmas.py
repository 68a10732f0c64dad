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
