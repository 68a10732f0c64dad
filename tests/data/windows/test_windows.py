"""Buckets and window modes, against what musubi-tuner was recorded doing."""

import json
from pathlib import Path

import numpy as np
import pytest

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry, exact_rate
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.buckets import choose_bucket
from kinoloom.data.windows.numbering import Windows

VECTORS = json.loads((Path(__file__).parents[2] / "vectors/musubi.json").read_text())


def windows_of(available, sizes=None, **settings):
    count = len(available)
    sizes = np.array(sizes or [(64, 64)] * count)
    settings = DataSettings.parse({"source": "unused", "resolution": [64, 64], **settings})
    return Windows(settings, Geometry(), np.arange(count), np.array(available), np.ones(count, int), sizes)


@pytest.mark.parametrize("case", [case for case in VECTORS["buckets"] if case["enable_bucket"]])
def test_buckets_are_musubis(case):
    step = 32 if case["architecture"] == "ho1" else 16
    bucket = choose_bucket(tuple(case["source_size"]), tuple(case["resolution"]), step, upscale=not case["no_upscale"])
    assert list(bucket) == [side or step for side in case["bucket"]]  # musubi's side of 0 is a defect


@pytest.mark.parametrize("case", [case for case in VECTORS["buckets"] if not case["enable_bucket"]])
def test_without_buckets_every_clip_gets_the_resolution(case):
    windows = windows_of([0], [case["source_size"]], resolution=case["resolution"], buckets=False)
    assert windows.shapes == [(tuple(case["bucket"]), 1)]


@pytest.mark.parametrize("case", VECTORS["frame_extraction"])
def test_windows_are_musubis(case):
    asked = [case["max_frames"]] if case["mode"] == "full" else case["target_frames"]
    windows = windows_of(
        [case["frame_count"]],
        windows=case["mode"],
        frames=list(map(Geometry().round_frames, asked)),
        window_stride=case["frame_stride"],
        window_count=case["frame_sample"],
    )
    assert [[each.start, each.frames] for clip in windows.by_clip() for each in clip] == case["clips"]


def test_by_default_a_long_clip_gives_more_than_its_opening():
    assert [window.start for window in next(windows_of([100], frames=[33]).by_clip())] == [0, 33, 66]


def test_an_image_is_one_window_of_one_frame_whatever_the_lengths():
    windows = windows_of([0, 20], frames=[9, 17], windows="slide", window_stride=50)
    assert [[(each.row, each.frames) for each in clip] for clip in windows.by_clip()] == [[(0, 1)], [(1, 9), (1, 17)]]


def test_an_impossible_length_names_the_two_nearest():
    with pytest.raises(InputError, match=r"50 frames.*use 49 or 53"):
        Geometry().check_frames(50, "frames")


@pytest.mark.parametrize(
    ("typed", "meant"), [(29.97, "30000/1001"), (23.976, "24000/1001"), (24, "24"), (12.5, "25/2")]
)
def test_rates_mean_what_people_mean(typed, meant):
    assert str(exact_rate(typed)) == meant
