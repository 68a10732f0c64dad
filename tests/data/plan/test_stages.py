"""An epoch shows each window once, whatever changes in the middle of it."""

import pickle
from collections import Counter
from fractions import Fraction
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import Caption, Clip, Stream
from kinoloom.data.index.table import Index
from kinoloom.data.plan.draws import DrawSettings
from kinoloom.data.plan.order import Plan
from kinoloom.data.plan.stages import StagedDraws
from kinoloom.data.settings import DataSettings


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Makes a source of numbered clips, which have one to three windows and one of two shapes."""
    folder, names = tmp_path_factory.mktemp("indexes"), count()

    def clip(number, caption, name):
        frames, size = 9 * (1 + number % 3), {"width": 64 >> number % 2, "height": 32}
        video = Stream(
            name, digest=f"d{number}", frames=frames, fps=Fraction(24), duration=Fraction(frames, 24), **size
        )
        return Clip(name, (video,), (Caption(caption),))

    def make(numbers, caption="a clip", name="{}", **keys):
        index = Index.write(folder / f"{next(names)}.arrow", [clip(n, caption, name.format(n)) for n in numbers])
        table = DataSettings.parse({"source": "clips", "resolution": [64, 64], "frames": [9], "fps": 24} | keys)
        return Source(table, index, Geometry(frames=9))

    return make


def staged(*stages):
    draws = StagedDraws()
    for step, sources, batch in stages:
        draws = draws.then(step, Corpus([[each] for each in sources]), DrawSettings(batch=batch), 7, ((0, 1),))
    return draws


def windows(draws, step):
    """The clip and first frame of each window of a step."""
    pool, found = draws.of(step).plan.at(step)
    index = draws.of(step).sources[pool.source].index
    return [(int(index[each.row].target.digest[1:]), each.start) for each in found]


def every_window(numbers, repeats=1):
    return Counter({(number, 9 * place): repeats for number in numbers for place in range(1 + number % 3)})


CHANGE = st.tuples(
    st.lists(st.integers(0, 9), min_size=1, unique=True),
    st.integers(1, 5),
    st.sampled_from([[64, 64], [128, 128]]),
    st.integers(1, 7),
)


@settings(max_examples=40)
@given(st.lists(CHANGE, min_size=2, max_size=4))
def test_an_epoch_shows_each_window_once_through_any_changes(source, changes):
    """The reference is a plain ledger of what the epoch has shown."""
    stages, step = [], 1
    for place, (numbers, batch, size, steps) in enumerate(changes):
        stages.append((step, [source(numbers, f"caption {place}", f"{place}-{{}}", resolution=size)], batch))
        step += steps
    draws, shown = staged(*stages), Counter()
    for (first, _, _), (numbers, _, _, steps) in zip(stages, changes, strict=True):
        shown &= every_window(numbers)
        for window in (each for step in range(first, first + steps) for each in windows(draws, step)):
            if shown == every_window(numbers):
                shown = Counter()
            assert window in every_window(numbers) - shown
            shown[window] += 1
        if shown == every_window(numbers):
            shown = Counter()


def test_added_clips_lengthen_the_epoch_that_they_join(source):
    draws = staged((1, [source(range(6))], 2), (9, [source(range(9))], 2))
    assert [draws.epoch_of(step) for step in range(1, 26)] == [1] * 6 + [2] * 9 + [3] * 9 + [4]
    assert [draws.last_step(epoch) for epoch in (1, 2, 3)] == [6, 15, 24]
    assert Counter(each for step in range(7, 16) for each in windows(draws, step)) == every_window(range(9))


def test_more_repeats_join_the_epoch_and_fewer_leave_it(source):
    more = staged((1, [source(range(6))], 2), (4, [source(range(6), repeats=2)], 2))
    assert Counter(each for step in range(1, 13) for each in windows(more, step)) == every_window(range(6), 2)
    fewer = staged((1, [source(range(6), repeats=2)], 2), (4, [source(range(6))], 2))
    assert {each for step in range(1, fewer.last_step(1) + 1) for each in windows(fewer, step)} == {
        *every_window(range(6))
    }


def test_a_stage_that_leaves_the_windows_and_batch_leaves_the_order(source):
    before, after = ([source(range(7), caption), source(range(7, 10), caption)] for caption in ("one", "another"))
    plain, changed = staged((1, before, 3)), staged((1, before, 3), (3, after, 3), (12, before, 3))
    assert [windows(changed, step) for step in range(1, 30)] == [windows(plain, step) for step in range(1, 30)]
    assert list(map(changed.epoch_of, range(1, 30))) == list(map(plain.epoch_of, range(1, 30)))


def test_a_source_goes_on_with_its_epoch_after_a_rest_or_a_move(source):
    first, resting, other = source(range(6)), source(range(6), weight=0), source(range(6, 10))
    draws = staged((1, [first, other], 1), (6, [resting, other], 1), (12, [other, first, source([20])], 1))
    drawn = {step: windows(draws, step)[0] for step in range(1, 60)}
    assert all(drawn[step][0] >= 6 for step in range(6, 12))
    assert Counter([each for each in drawn.values() if each[0] < 6][:12]) == every_window(range(6))


def test_sources_that_change_places_each_go_on_with_their_epoch(source):
    first, other = source(range(6)), source(range(6, 12))
    draws = staged((1, [first, other], 1), (13, [other, first], 1))
    assert Counter(windows(draws, step)[0] for step in range(1, 25)) == every_window(range(12))


def test_two_tables_of_the_same_clips_keep_their_own_epochs_when_a_source_is_added(source):
    short, long = source(range(12)), source(range(12), frames=[17])
    draws = staged((1, [short, long], 1), (17, [short, long, source([20])], 1))
    drawn = [windows(draws, step)[0] for step in range(1, 60) if draws.of(step).plan.at(step)[0].source == 1]
    assert len(set(drawn[: long.window_count])) == long.window_count


def test_a_stage_with_other_windows_does_not_work_out_those_that_were_shown(source, monkeypatch):
    monkeypatch.setattr(Plan, "_order", lambda *_: pytest.fail("It takes seconds for millions of windows."))
    draws = staged((1, [source(range(6))], 1), (9, [source(range(6), frames=[17])], 1))
    assert draws.stages[1].epochs.shown == 0


def test_a_worker_gets_the_same_far_step_from_its_stage_alone(source):
    draws = staged((1, [source(range(6))], 2), (10**12, [source(range(9))], 4))
    alone = StagedDraws([pickle.loads(pickle.dumps(draws.stages[-1]))])
    for step in (10**12, 10**12 + 1, 10**14):
        assert windows(alone, step) == windows(draws, step)


def test_a_stage_of_wholly_new_windows_begins_with_other_clips(source):
    def clips(first):
        return [draws.at(step, slot).example.clip for step in range(first, first + 3) for slot in range(2)]

    numbers = range(0, 300, 6)
    draws = staged((1, [source(numbers, frames=[7])], 2), (4, [source(numbers, frames=[9])], 2))
    assert len(set(clips(1)) & set(clips(4))) <= 2
