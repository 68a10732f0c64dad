"""The order of training."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from kinoloom.core import rng
from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.corpus import Corpus, Pool
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.plan.order import Plan
from kinoloom.data.settings import DataSettings
from tests.data.windows.test_windows import windows_of
from tests.support import write_clip, write_clips

clips = st.lists(
    st.tuples(st.sampled_from([0, 9, 20, 45]), st.sampled_from([(64, 64), (160, 90), (90, 160)])),
    min_size=1,
    max_size=25,
)


def plan_of(available, batch, seed=0, sizes=None):
    return Plan([Pool(0, "t2v", 1, windows_of(available, sizes, frames=[9, 17]))], batch, seed)


def draws_of(folder, data=None, **train):
    table = DataSettings.parse({"source": str(folder), "frames": [9], "resolution": [32, 32], **(data or {})})
    return Draws(Corpus.scan([table], Geometry(), Scanner(folder / ".index")), DrawSettings.parse(train), 0)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(clips, st.integers(1, 12), st.integers(0, 99))
def test_every_epoch_shows_every_window_once(clips, batch, seed):
    available, sizes = map(list, zip(*clips, strict=True))
    plan = plan_of(available, batch, seed, sizes)
    everything = Counter(window for clip in plan.pools[0].windows.by_clip() for window in clip)
    total = everything.total()
    shown = [window for step in range(1, -(-3 * total // batch) + 1) for window in plan.at(step)[1]]
    assert [Counter(shown[start : start + total]) for start in (0, total, 2 * total)] == [everything] * 3


def test_the_cheapest_windows_fill_the_step_that_two_epochs_share():
    """The example in the docstring of `Plan._order`."""
    plan = plan_of([9] * 10, 4, sizes=[(90, 160)] * 6 + [(64, 64)] * 4)
    assert plan.pools[0].windows.shape_bounds.tolist() == [0, 6, 10]
    steps = [plan._numbers(step)[1].tolist() for step in range(1, 6)]
    for full, shared in ((steps[:2], steps[2][:2]), (steps[3:], steps[2][2:])):
        cheap, costly = sorted(map(sorted, full))
        assert sorted(cheap + shared) == [0, 1, 2, 3, 4, 5] and costly == [6, 7, 8, 9]


def test_a_step_needs_no_history():
    assert plan_of([45] * 30, 4).at(10**9)[1] == plan_of([45] * 30, 4).at(10**9)[1]


def test_epochs_and_seeds_have_orders_of_their_own():
    orders = [[w.row for w in plan_of([9] * 32, 32, seed).at(step)[1]] for seed in (0, 1) for step in (1, 2)]
    assert len(set(map(tuple, orders))) == 4


def test_only_borders_mix_buckets():
    plan = plan_of([0] * 203 + [9] * 198 + [17] * 100, 8)
    mixed = [len({window.frames for window in plan.at(step)[1]}) > 1 for step in range(1, 76)]
    assert sum(mixed) <= 2


def test_cheap_and_costly_steps_are_shuffled_together():
    plan = plan_of([0] * 400 + [9] * 400, 8)
    frames = [plan.at(step)[1][0].frames for step in range(1, 101)]
    assert 15 < frames[:50].count(1) < 35


def test_pools_get_their_share_of_any_stretch_of_steps():
    weights = [0.5, 0.3, 0.15, 0.05]
    plan = Plan(
        [Pool(place, "t2v", weight, windows_of([9] * 5, frames=[9])) for place, weight in enumerate(weights)], 2, 0
    )
    counts = Counter(plan.at(step)[0].source for step in range(1234, 1434))
    assert [counts[place] for place in range(4)] == [100, 60, 30, 10]


def test_a_shuffle_sends_a_position_anywhere_with_equal_chance():
    keys = rng.mix(7, np.arange(7000))
    landed = rng.permute(np.zeros(7000, np.int64), np.full(7000, 7), keys)
    assert stats.chisquare(np.bincount(landed)).pvalue > 0.01


def test_random_windows_start_anew_in_each_epoch(tmp_path):
    write_clip(tmp_path / "long.mp4", 0, "long", frames=20)
    draws = draws_of(tmp_path, {"windows": "random"})
    assert {draws.at(step, 0).example.targets[0].frames[0] for step in range(1, 120)} == set(range(12))


def test_excluding_a_clip_changes_no_other_draw(tmp_path):
    write_clips(tmp_path)
    plain, excluding = (
        draws_of(tmp_path, batch=3),
        draws_of(tmp_path, batch=3, exclude=[{"clip": "2.mp4", "from_step": 5}]),
    )
    replaced = 0
    for step in range(1, 13):
        for slot in range(3):
            before, after = plain.at(step, slot), excluding.at(step, slot)
            if step >= 5 and before.example.clip == "2.mp4":
                assert after.example.clip != "2.mp4"
                replaced += 1
            else:
                assert after == before
    assert replaced == 4


def test_captions_and_conditions_drop_at_their_own_rates(tmp_path):
    draws = draws_of(
        write_clips(tmp_path, 2),
        {"tasks": {"i2v": 1}},
        batch=600,
        caption_dropout=0.2,
        condition_dropout={"frames": 0.5},
    )
    specs = [draws.at(1, slot).example.spec for slot in range(600)]
    assert stats.binomtest(sum(spec.captions == ("",) for spec in specs), 600, 0.2).pvalue > 0.01
    assert stats.binomtest(sum(not spec.conditions for spec in specs), 600, 0.5).pvalue > 0.01
