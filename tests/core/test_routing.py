import numpy as np
import pytest

from kinoloom.core.errors import InputError
from kinoloom.core.routing import Routing


@pytest.mark.parametrize(
    ("depth", "ends", "skipped"),
    [(54, None, range(2, 51)), (6, None, range(2, 4)), (3, None, range(1, 2)), (40, (0, 10), range(30))],
)
def test_the_middle_blocks_are_skipped(depth, ends, skipped):
    assert Routing(0.5, ends).blocks(depth) == skipped


def test_ends_that_leave_no_middle_are_refused():
    with pytest.raises(InputError, match="the first 2 and the last 2 of the model's 4 see every token"):
        Routing(0.5, (2, 2)).blocks(4)


def test_each_token_is_kept_as_often_and_rows_differ():
    kept = np.stack([Routing(0.75, seed=seed).kept(2, 20) for seed in range(1000)])
    assert kept.shape == (1000, 2, 5)
    assert (np.diff(kept) > 0).all()
    assert np.bincount(kept.ravel()) / 2000 == pytest.approx([0.25] * 20, abs=0.04)
    assert (kept[:, 0] != kept[:, 1]).any(1).mean() > 0.99


def test_runs_stay_whole_and_spared_tokens_never_skip():
    (kept,) = Routing(0.5).kept(1, 19, together=4, spared=3)
    assert kept[8:].tolist() == [16, 17, 18]
    assert (kept[:8] % 4).tolist() == [0, 1, 2, 3] * 2
    assert len(set(kept[:8] // 4)) == 2


def test_one_token_is_always_kept():
    assert Routing(0.99).kept(1, 1).tolist() == [[0]]


def test_the_draw_of_a_seed_never_changes():
    assert Routing(0.5, seed=7).kept(1, 12).tolist() == [[0, 1, 5, 7, 8, 11]]
