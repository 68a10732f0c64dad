from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from kinoloom.data import controls
from kinoloom.data.decode import decode
from kinoloom.data.plan.examples import every_example
from kinoloom.data.settings import DataSettings
from tests.data.controls.objects import coded
from tests.data.formats.cosmos.sets import (
    drawn,
    encoded,
    faults,
    first_window,
    imagined,
    metas,
    png,
    scanned,
    source_frames,
    source_of,
    video,
    wdinfo,
    write,
)
from tests.io.media.clips import numbers

CONTROL = {"tasks": {"control": 1}}


def by_name(example):
    return {condition.name: condition.slices[0] for condition in example.spec.conditions}


def test_stored_and_computed_controls_show_the_targets_own_moments(tmp_path):
    sample = {
        "video.mp4": video(),
        "metas.json": metas((0, 40)),
        "depth_pervideo_video_depth_anything.mp4": video(first=100),
        "hdmap_bbox.mp4": video(80, first=200, fps=20),
    }
    keys = {"controls": ["edge", "depth", "hdmap"], "control": {"edge": "low"}, "windows": "section_strided"}
    for example in drawn(scanned(wdinfo(tmp_path, {"a": sample}), tmp_path, **CONTROL, **keys), 3):
        assert list(by_name(example)) == keys["controls"]
        target, edge, depth, hdmap = decode([*example.targets, *by_name(example).values()])
        assert numbers(target) == source_frames(example.targets[0])
        assert numbers(depth) == [100 + number for number in numbers(target)]
        assert numbers(hdmap) == [200 + 2 * number for number in numbers(target)]
        assert np.array_equal(edge, controls.edges(target, "low"))


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    """A wide white bar that moves right, as a video and as objects: the bar, and a dot of the black around it."""
    bar, dot = np.zeros((2, 12, 64, 144), bool)
    for frame in range(12):
        bar[frame, 16:48, 8 + 4 * frame : 88 + 4 * frame] = True
    dot[:, :8, 64:72] = True
    sample = {
        "video.mp4": encoded(list(np.uint8(255) * bar[..., None].repeat(3, -1)), fps=10),
        "metas.json": metas((0, 12)),
        "segmentation_sam2.json": [coded(dot), coded(bar)],
    }
    return wdinfo(tmp_path_factory.mktemp("moving"), {"a": sample})


@pytest.mark.parametrize(("fit", "size"), [("crop", (48, 32)), ("stretch", (72, 64)), ("pad", (72, 48))])
def test_painted_objects_lie_over_their_pixels_however_the_clip_is_fitted(tmp_path, moving, fit, size):
    keys = {"controls": ["seg"], "control": {"seg": "rle"}, "fit": fit, "resolution": size, "windows": "random"}
    colours = set()
    for example in drawn(scanned(moving, tmp_path, **CONTROL, **keys), 3):
        target, seg = decode([*example.targets, by_name(example)["seg"]])
        colour = seg[0, size[1] // 2, size[0] // 2]
        assert np.array_equal((seg == colour).all(axis=-1), target[..., 0] > 127)
        assert len(np.unique(seg.reshape(-1, 3), axis=0)) == 3 and not example.repeatable
        colours.add(tuple(colour))
    assert len(colours) == 3


def test_a_control_mask_keeps_one_object_that_covers_a_fifth(tmp_path, moving):
    keys = {"controls": ["blur"], "control": {"blur": "none", "mask_probability": 0.5}}
    examples = drawn(scanned(moving, tmp_path, **CONTROL, **keys), 12)
    masked = [example for example in examples if by_name(example)["blur"].mask]
    assert 2 < len(masked) < 10 and [each for each in examples if not each.repeatable] == masked
    for example in masked:
        frame_slice = by_name(example)["blur"]
        target, mask, control = decode([*example.targets, frame_slice.mask, frame_slice])
        assert np.array_equal(mask > 127, target > 127) and np.array_equal(control, np.where(mask, target, 0))
        assert frame_slice.identity() != replace(frame_slice, mask=None).identity()


def test_inpainting_hides_an_object_or_all_but_it(tmp_path, moving):
    examples = drawn(scanned(moving, tmp_path, **CONTROL, controls=["inpaint"]), 24)
    areas = {int((decode([by_name(example)["inpaint"].mask])[0][0, ..., 0] > 0).sum()) for example in examples}
    assert areas == {8 * 8, 32 * 80, 144 * 64 - 8 * 8, 144 * 64 - 32 * 80}


def test_a_stored_segmentation_is_scaled_without_blending_its_colours(tmp_path):
    stripes = np.tile(np.array([[255, 0, 0], [0, 0, 255]], np.uint8).repeat(5, axis=0), (50, 5, 1))
    row = {"image": "a.png", "caption": "stripes", "controls": {"seg": "a.png"}}
    write(tmp_path, {"a.png": png(stripes), "rows.jsonl": row})
    (example,) = drawn(scanned(tmp_path / "rows.jsonl", tmp_path, **CONTROL, resolution=(32, 32)))
    target, seg = decode([*example.targets, by_name(example)["seg"]])
    assert len(np.unique(seg.reshape(-1, 3), axis=0)) == 2 < len(np.unique(target.reshape(-1, 3), axis=0))


def stored(name, frames=20, size=(144, 64), fault=""):
    return replace(imagined(name, frames, size=size).target, role="control", name=name, fault=fault)


def test_the_number_of_active_controls_is_drawn_and_every_set_is_listed(tmp_path):
    options = {"edge": [10, 20], "blur": "low", "active": [3, 1]}
    clips = [imagined("a", 20, streams=[stored("depth")])]
    source = source_of(tmp_path, clips, **CONTROL, controls=["edge", "blur", "depth"], control=options)
    examples = drawn(source, 600)
    for names, count in Counter(tuple(by_name(example)) for example in examples).items():
        assert count == pytest.approx({1: 150, 2: 50}[len(names)], abs=30)
    listed = list(every_example(source, first_window(source), "control"))
    assert len(listed) == 6 and set(listed) == set(examples) and all(each.repeatable for each in listed)


def test_random_thresholds_are_a_function_of_the_draw_and_never_cached(tmp_path):
    source = source_of(tmp_path, [imagined("a", 20)], **CONTROL, controls=["edge", "blur"])
    examples = drawn(source, 5)
    assert examples == drawn(source, 5) and len(set(examples)) == 5 and not any(each.repeatable for each in examples)


def test_image_context_comes_from_another_usable_window(tmp_path):
    clips = [imagined("a", 150, windows=[(0, 50), (50, 100), (100, 150)])]
    source = source_of(
        tmp_path, clips, **CONTROL, controls=["edge"], control={"image_context": True}, windows="caption"
    )
    for example in drawn(source, 20):
        (frame,) = source_frames(by_name(example)["image_context"])
        assert frame // 50 == 1 - example.part


def test_a_clip_whose_controls_would_not_line_up_is_left_out(tmp_path):
    clips = [
        imagined("fine", 20, streams=[stored("depth"), stored("unused", 3, fault="damaged")]),
        imagined("none", 20, streams=[stored("seg")]),
        imagined("short", 20, streams=[stored("depth", 19)]),
        imagined("square", 20, streams=[stored("depth", size=(64, 64))]),
        imagined("damaged", 20, streams=[stored("depth", fault="damaged")]),
    ]
    found = faults(source_of(tmp_path, clips, **CONTROL, controls=["depth"]))
    assert list(found.values()) == [None, "no depth", "short control", "misshapen control", "unusable control"]
    assert faults(source_of(tmp_path, clips[:1], **CONTROL, controls=["inpaint"])) == {"fine": "no objects"}
    assert faults(source_of(tmp_path, [imagined("bare", 20)], **CONTROL)) == {"bare": "no control"}


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"controls": ["vis"]}, "'blur' here"),
        ({"controls": ["edge", "edge"]}, "each once"),
        ({"controls": ["edge"], "control": {"edge": [200, 100]}}, "reversed"),
        ({"controls": ["edge"], "control": {"active": [0, 1]}}, "no weight"),
        ({"controls": ["edge"], "tasks": {"t2v": 1}}, "control task"),
    ],
)
def test_a_recipe_that_contradicts_itself_is_refused(keys, remedy):
    with pytest.raises(ValidationError, match=remedy):
        DataSettings.parse({"source": "clips"} | CONTROL | keys)
