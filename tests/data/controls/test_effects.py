import subprocess
import sys
from collections import Counter

import cv2
import numpy as np
import pytest

from kinoloom.core.errors import InputError
from kinoloom.data import controls
from kinoloom.data.controls.effects import Blur, Edges, effect

_COARSE = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)
FRAMES = np.stack([cv2.resize(frame, (64, 48), interpolation=cv2.INTER_CUBIC) for frame in _COARSE])


@pytest.mark.parametrize(
    ("preset", "thresholds"),
    [
        ("none", (20, 50)),
        ("very_low", (20, 50)),
        ("low", (50, 100)),
        ("medium", (100, 200)),
        ("high", (200, 300)),
        ("very_high", (300, 400)),
        ((33, 277), (33, 277)),
    ],
)
def test_edges_are_cannys_in_three_channels(preset, thresholds):
    expected = np.stack([cv2.Canny(frame, *thresholds) for frame in FRAMES])
    assert expected.any() and np.array_equal(controls.edges(FRAMES, preset), np.stack([expected] * 3, axis=-1))


@pytest.mark.parametrize(
    ("preset", "first", "second"),
    [("very_low", 1, 4), ("low", 4, 4), ("medium", 2, 10), ("high", 1, 16), ("very_high", 4, 16)],
)
def test_blur_presets_match_opencv_and_torchs_antialiased_bicubic(preset, first, second):
    import torch

    small = cv2.resize(FRAMES[0], (64 // first, 48 // first), interpolation=cv2.INTER_AREA)
    filtered = cv2.resize(cv2.bilateralFilter(small, 30, 150, 100), (64, 48), interpolation=cv2.INTER_LINEAR)
    expected = torch.from_numpy(filtered).permute(2, 0, 1)[None].float()
    for size in ((48 // second, 64 // second), (48, 64)):
        expected = torch.nn.functional.interpolate(expected, size, mode="bicubic", antialias=True)
    difference = controls.blur(FRAMES[:1], preset)[0] - expected[0].permute(1, 2, 0).clamp(0, 255).numpy()
    assert np.abs(difference).max() < 2  # ours rounds to 8 bits between passes


def test_the_gaussian_follows_the_bilateral_filter_and_none_copies():
    expected = cv2.GaussianBlur(cv2.bilateralFilter(FRAMES[0], 15, 120, 60), (21, 21), 11.5)
    assert np.array_equal(Blur(bilateral=(15, 120, 60), gaussian=(21, 11.5))(FRAMES[:1])[0], expected)
    assert np.array_equal(controls.blur(FRAMES, "none"), FRAMES)


def test_training_draws_cover_cosmoss_ranges():
    def span(values):
        values = list(values)
        return min(values), max(values)

    chance = np.random.default_rng(0)
    edges, blurs = ([kind.drawn(chance) for _ in range(3000)] for kind in (Edges, Blur))
    assert (span(each.low for each in edges), span(each.high - each.low for each in edges)) == ((20, 99), (50, 149))
    assert (span(each.filter_shrink for each in blurs), span(each.shrink for each in blurs)) == ((1, 4), (4, 17))
    bilaterals = zip(*(each.bilateral for each in blurs if each.bilateral), strict=True)
    assert list(map(span, bilaterals)) == [(15, 49), (100, 299), (50, 149)]
    assert {each.gaussian[0] for each in blurs if each.gaussian} == {21, 23, 25, 27, 29}
    used = Counter((bool(each.bilateral), bool(each.gaussian)) for each in blurs)
    assert [used[True, False], used[False, True], used[True, True]] == pytest.approx([900, 1500, 600], abs=90)


@pytest.mark.parametrize(("name", "preset", "remedy"), [("depth", "low", "edge or blur"), ("blur", "max", "very_high")])
def test_an_unknown_effect_is_refused(name, preset, remedy):
    with pytest.raises(InputError, match=remedy):
        effect(name, preset)


def test_a_forked_worker_finds_edges_after_its_parent_has_used_opencvs_threads():
    script = """
import cv2, numpy as np
from kinoloom.data.controls import edges
from kinoloom.core.workers import ordered_map
cv2.setNumThreads(2)
cv2.GaussianBlur(np.zeros((900, 900, 3), np.uint8), (9, 9), 2)
with ordered_map(edges, [np.zeros((1, 8, 8, 3), np.uint8)], 1) as results:
    print(next(results).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "(1, 8, 8, 3)\n"
