from fractions import Fraction

import pytest

from kinoloom.core.errors import InputError
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.decode import decode
from tests.data.formats.cosmos.sets import drawn, faults, metas, scanned, video, wdinfo, write
from tests.io.media.clips import numbers

RIG = [{"name": "top", "id": 4, "prefix": "From above."}, {"name": "side", "id": 9, "prefix": "From the side."}]
NTSC = Fraction(30000, 1001)


def filmed(tmp_path, top, side, windows=((0, 40),), side_suffixes=("", "_short"), **keys):
    sample = {
        "video_top.mp4": top,
        "video_side.mp4": side,
        "metas_top.json": metas(*windows, label="top", suffixes=("", "_short")),
        "metas_side.json": metas(*windows, label="side", suffixes=side_suffixes),
    }
    return scanned(wdinfo(tmp_path, {"a": sample}), tmp_path, **{"rig": RIG, "windows": "caption_head"} | keys)


def shown(example):
    return [numbers(pixels) for pixels in decode(example.targets)]


def test_one_window_and_offset_serve_all_views_and_never_overrun_the_window(tmp_path):
    clip = video(fps=NTSC)
    source = filmed(tmp_path, clip, clip, [(0, 20), (20, 32)], offset_frames=[2, 5], frame_stride=2)
    starts = set()
    for example in drawn(source, 40):
        top, side = shown(example)
        assert top == side == list(range(top[0], top[0] + 10, 2)) and example.spec.fps == NTSC / 2
        starts.add(top[0])
    assert starts == {2, 3, 4, 5, 22, 23} and source.checks.alignment.skew[0] == 0


def test_mixed_rates_and_unequal_lengths_are_aligned_by_time(tmp_path):
    source = filmed(tmp_path, video(fps=30), video(13, fps=15), [(0, 40)], frames=[25])
    assert shown(drawn(source)[0]) == [list(range(25)), [number // 2 for number in range(25)]]
    assert 1 / 30 <= source.checks.alignment.skew[0] <= 1 / 15 + 1e-9


def test_a_window_must_fit_in_the_shortest_view(tmp_path):
    source = filmed(tmp_path, video(fps=30), video(13, fps=15), frames=[29])
    assert faults(source) == {"a": "too short"}
    assert "as side stops at 0.87 of 1.33 s" in summary(source)


def test_a_view_that_stops_early_is_named_though_its_clip_is_used(tmp_path):
    source = filmed(tmp_path / "short", video(fps=30), video(13, fps=15))
    assert "Cut to their shortest view: a (side stops at 0.87 of 1.33 s)" in summary(source)
    assert "shortest view" not in summary(filmed(tmp_path / "even", video(fps=30), video(20, fps=15)))


@pytest.mark.parametrize(("limit", "fault"), [(0.1, "skewed views"), (0.2, None)])
def test_dropped_frames_are_held_within_the_tolerance_and_rejected_past_it(tmp_path, limit, fault):
    times = tuple(40 * frame for frame in range(40) if frame not in (2, 3, 4))
    source = filmed(tmp_path, video(fps=25), video(37, fps=25, milliseconds=times), frames=[9], max_skew_seconds=limit)
    assert faults(source) == {"a": fault}
    assert source.checks.alignment.skew[0] == pytest.approx(0.16, abs=0.005)
    if fault:
        assert "0.160 s apart, as side drops" in source.refusal(0, source.index[0], "t2v").reason
    else:
        assert shown(drawn(source)[0]) == [list(range(9)), [0, 1, 1, 1, 1, 2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("top 0_short", "side 0_short")),
        ({"side_suffixes": ("",)}, ("top 0_short", "side 0")),
        ({"view_prefixes": True}, ("From above. top 0_short", "From the side. side 0_short")),
        ({"view_prefixes": {"top": "Up."}, "caption_camera": "side"}, ("Up.", "From the side. side 0_short")),
        ({"caption_camera": "top"}, ("top 0_short", "")),
    ],
)
def test_captions_and_prefixes(tmp_path, keys, expected):
    source = filmed(tmp_path, video(), video(), caption_styles={"short": 1}, **keys)
    assert drawn(source)[0].spec.captions == expected


def test_every_view_has_its_own_given_frame_and_the_same_edge_thresholds(tmp_path):
    (example,) = drawn(filmed(tmp_path / "i2v", video(), video(first=100), tasks={"i2v": 1}))
    assert [numbers(pixels) for pixels in decode(example.spec.conditions[0].slices)] == [[0], [100]]
    (example,) = drawn(filmed(tmp_path / "edge", video(), video(first=100), tasks={"control": 1}, controls=["edge"]))
    top, side = example.spec.conditions[0].slices
    assert top.effect == side.effect and (top.stream.view, side.stream.view) == ("top", "side")


def test_a_rig_refuses_clips_of_one_view(tmp_path):
    folder = write(tmp_path / "clips", {"a.mp4": video(), "a.txt": "alone"})
    assert faults(scanned(folder, tmp_path, rig=RIG)) == {"a.mp4": "wrong views"}


def test_a_short_camera_does_not_make_a_clip_count_as_retimed(tmp_path):
    assert "Retimed" not in summary(filmed(tmp_path, video(fps=NTSC), video(20, fps=NTSC)))


def test_a_camera_that_the_set_lacks_is_named_with_a_remedy(tmp_path):
    with pytest.raises(InputError, match=r"needs its video_rear; .* leave out the camera"):
        filmed(tmp_path, video(), video(), rig=[*RIG, {"name": "rear", "id": 2}])
