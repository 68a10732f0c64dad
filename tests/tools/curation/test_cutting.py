import cv2
import numpy as np
import pytest

from benchmarks.curation import BIKES_CUTS, footage
from benchmarks.splicing import blend, flash, pan
from kinoloom import read_video
from kinoloom.tools.curation.cutting.gradual import runs
from kinoloom.tools.curation.cutting.labels import Label, label_frames
from kinoloom.tools.curation.cutting.thumbnails import SIZE, Thumbnails
from tests.tools.curation.footage import shot


def found(frames, fps=25):
    """The hard cuts, and each run of frames that is not of a shot."""
    pixels = np.stack([cv2.resize(np.ascontiguousarray(each), SIZE, interpolation=cv2.INTER_AREA) for each in frames])
    labels, cuts = label_frames(Thumbnails(pixels, fps))
    others = [(label.name, run) for label in list(Label)[1:] for run in runs(labels == label)]
    return np.flatnonzero(cuts).tolist(), others


def test_real_footage_has_the_cuts_that_its_publisher_asserts():
    assert found(read_video(footage("bikes"), size=(128, 54))) == (BIKES_CUTS, [])


def test_a_jump_cut_within_one_scene_is_a_cut():
    assert found(shot(0, 130)[:40] + shot(0, 130)[90:]) == ([40], [])


def test_a_cut_that_changes_only_the_colour_is_found():
    tinted = [[each // 4 + np.uint8(tint) for each in shot(0, 20, speed=0)] for tint in ((0, 130, 0), (0, 0, 130))]
    assert found([*tinted[0], *tinted[1]]) == ([20], [])


def test_each_cut_of_a_rapid_montage_is_found():
    frames = shot(0, 20) + shot(1, 3) + shot(2, 2) + shot(3, 1) + shot(4, 20)
    assert found(frames)[0] == [20, 23, 25, 26]


def test_a_cut_is_found_between_dark_letterboxed_shots():
    frames = [np.pad(each // 4, ((20, 20), (0, 0), (0, 0))) for each in shot(0, 30) + shot(1, 30)]
    assert found(frames) == ([30], [])


@pytest.mark.parametrize(("length", "levels"), [(1, 255), (3, 255), (2, 90), (5, 150)])
def test_a_flash_is_not_a_cut(length, levels):
    assert found(flash(shot(1, 50), 20, length, levels)) == ([], [])


@pytest.mark.parametrize("length", [4, 8])
def test_a_fast_pan_is_not_a_cut(length):
    assert found(pan(shot(0, 50), 20, length)) == ([], [])


def test_animation_that_holds_each_drawing_has_no_cuts():
    assert found([each for each in shot(0, 25, speed=6) for _ in range(3)]) == ([], [])


def test_a_change_of_light_is_not_a_dissolve():
    gains = np.interp(np.arange(60), [20, 35], [1, 0.5])
    assert found([(each * gain).astype(np.uint8) for each, gain in zip(shot(1), gains, strict=True)]) == ([], [])


@pytest.mark.parametrize("length", [4, 12, 45])
def test_all_of_a_dissolve_is_left_out_and_little_else(length):
    going, coming = shot(0, 30 + length), shot(1, 30 + length)
    cuts, [(label, run)] = found(going[:30] + blend(going[30:], coming[:length]) + coming[length:])
    assert (label, cuts) == ("DISSOLVE", [])
    assert 22 <= run.start <= 30 and 30 + length <= run.stop <= 38 + length


@pytest.mark.parametrize(("level", "blank"), [(0, 0), (0, 2), (255, 1)])
def test_all_of_a_fade_is_left_out_and_little_else(level, blank):
    going, coming, flat = shot(1, 40), shot(2, 40), [np.full_like(shot(0, 1)[0], level)] * 10
    frames = going[:30] + blend(going[30:], flat) + flat[:blank] + blend(flat, coming[:10]) + coming[10:]
    _, [(label, run)] = found(frames)
    assert label == "FADE"
    assert 25 <= run.start <= 30 and 50 + blank <= run.stop <= 55 + blank
