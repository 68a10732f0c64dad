from collections import Counter
from fractions import Fraction

import pytest

from kinoloom.core.errors import InputError
from kinoloom.data.index.clip import Caption
from kinoloom.data.plan.examples import every_example
from tests.data.formats.cosmos.sets import drawn, faults, first_window, imagined, source_frames, source_of

WINDOWS = [(0, 100), (100, 130), (130, 193), (193, 300)]


def taken(source, count):
    return [source_frames(example.targets[0]) for example in drawn(source, count)]


def test_a_caption_window_is_strided_and_centred_and_the_brief_and_last_ones_are_passed_over(tmp_path):
    source = source_of(tmp_path, [imagined("a", 300, windows=WINDOWS)], windows="caption", frames=[13])
    found = {
        (each.spec.captions, each.part, each.spec.fps, *source_frames(each.targets[0])) for each in drawn(source, 20)
    }
    assert found == {
        (("window 0",), 0, Fraction(10, 7), *range(4, 95, 7)),
        (("window 2",), 2, Fraction(10, 4), *range(135, 187, 4)),
    }


def test_a_lone_window_is_used_and_an_offset_skips_its_first_frames(tmp_path):
    clips = [imagined("a", 60, windows=[(10, 60)])]
    assert taken(source_of(tmp_path, clips, windows="caption", offset_frames=[5, 5]), 1) == [[15, 24, 33, 42, 51]]


def test_a_whole_window_has_its_own_length(tmp_path):
    source = source_of(tmp_path, [imagined("a", 300, windows=WINDOWS)], windows="caption_whole")
    assert {(frames[0], len(frames)) for frames in taken(source, 20)} == {(0, 97), (130, 61)}


def test_caption_windows_follow_a_change_of_rate(tmp_path):
    clips = [imagined("a", 300, Fraction(30000, 1001), windows=[(150, 300)])]
    (example,) = drawn(source_of(tmp_path, clips, windows="caption_head", fps=10))
    assert (example.targets[0].start, example.spec.fps) == (Fraction(51, 10), 10)


def test_an_ordinary_window_gets_the_caption_that_covers_most_of_it(tmp_path):
    source = source_of(tmp_path, [imagined("a", 200, windows=WINDOWS[:3])], frames=[45], fps="source")
    (windows,) = source.windows("t2v", source.used).by_clip()
    captions = [example.spec.captions[0] for window in windows for example in every_example(source, window, "t2v")]
    assert captions == ["window 0", "window 0", "window 1", "window 2"]


@pytest.mark.parametrize(("total", "bounds"), [(15, [0, 15]), (49, [0, 20, 49]), (50, [0, 20, 40, 50])])
def test_sections_are_chosen_evenly_and_windows_reach_both_of_their_ends(tmp_path, total, bounds):
    source = source_of(tmp_path, [imagined("a", total)], windows="section", section_frames=20, frames=[9])
    by_part = {}
    for example in drawn(source, 300):
        by_part.setdefault(example.part, []).extend(source_frames(example.targets[0]))
    assert [min(by_part[part]) for part in sorted(by_part)] == bounds[:-1]
    assert [max(by_part[part]) + 1 for part in sorted(by_part)] == bounds[1:]
    assert all(len(frames) / 9 == pytest.approx(300 / len(by_part), rel=0.25) for frames in by_part.values())


def test_a_section_of_exactly_one_window_serves_and_repeats(tmp_path):
    (example,) = drawn(source_of(tmp_path, [imagined("a", 9)], windows="section", frames=[9]))
    assert source_frames(example.targets[0]) == list(range(9)) and example.repeatable


def test_a_strided_section_nearly_always_takes_the_lowest_rate_within_limits(tmp_path):
    source = source_of(tmp_path, [imagined("a", 200, 30)], windows="section_strided", fps_limits=[10, 60])
    rates = Counter(example.spec.fps for example in drawn(source, 400))
    assert set(rates) == {10, 15} and rates[15] < 12


def test_a_whole_section_lasts_four_to_eight_seconds(tmp_path):
    clips = [imagined("long", 200), imagined("brief", 39)]
    source = source_of(tmp_path, clips, windows="section_whole")
    assert taken(source, 1) == [list(range(77))]  # 80 frames, less what the model's 4n+1 cannot take
    assert faults(source) == {"long": None, "brief": "brief sections"}


def test_every_clip_left_out_has_its_reason(tmp_path):
    clips = [
        imagined("fine", 300, windows=WINDOWS),
        imagined("slow", 300, 9, windows=WINDOWS),
        imagined("fast", 900, 61, windows=[(0, 900)]),
        imagined("brief", 300, windows=[(0, 39), (39, 300)]),
        imagined("cramped", 300, windows=[(0, 45), (45, 300)]),
        imagined("tiny", 45),
    ]
    assert faults(source_of(tmp_path, clips, windows="caption", frames=[49], fps_limits=[10, 60])) == {
        "fine": None,
        "slow": "frame rate out of limits",
        "fast": "frame rate out of limits",
        "brief": "brief caption windows",
        "cramped": "short caption windows",
        "tiny": "too short",
    }


STYLES = [Caption("long", 7, "long"), Caption("medium", 2, "medium"), Caption("short", 1, "short")]


@pytest.mark.parametrize(
    ("styles", "shares"),
    [(None, [0.7, 0.2, 0.1]), ({"long": 1, "short": 3}, [0.25, 0, 0.75]), ({"user": 1}, [0.7, 0.2, 0.1])],
)
def test_styles_are_drawn_by_weight_among_those_present(tmp_path, styles, shares):
    source = source_of(tmp_path, [imagined("a", 20, captions=STYLES)], caption_styles=styles)
    counts = Counter(example.spec.captions[0] for example in drawn(source, 500))
    assert [counts[each.text] / 500 for each in STYLES] == pytest.approx(shares, abs=0.06)


def test_all_that_repeats_is_listed_and_random_starts_do_not_repeat(tmp_path):
    captions = [Caption(f"{w} {c.text}", c.weight, c.style, "", *w) for w in WINDOWS for c in STYLES]
    clips = [imagined("a", 300, captions=captions)]
    source = source_of(tmp_path, clips, windows="caption")
    listed = list(every_example(source, first_window(source), "t2v"))
    assert len(listed) == 6 and set(listed) == set(drawn(source, 200)) and all(each.repeatable for each in listed)
    for windows in ("random", "section"):
        assert not drawn(source_of(tmp_path, clips, windows=windows))[0].repeatable


def test_extend_is_given_as_many_frames_as_the_recipe_says(tmp_path):
    keys = {"tasks": {"extend": 1}, "frames": [13]}
    (example,) = drawn(source_of(tmp_path, [imagined("a", 30)], context_frames=9, **keys))
    assert list(example.spec.conditions[0].slices[0].frames) == list(range(9))
    assert faults(source_of(tmp_path, [imagined("a", 30)], context_frames=13, **keys)) == {"a": "windows too short"}
    with pytest.raises(InputError, match="use 5 or 9"):
        source_of(tmp_path, [imagined("a", 30)], context_frames=6, **keys)
