"""What each task is given, and which rows can serve it."""

import json

import numpy as np
import pytest

import kinoloom
from kinoloom.data.decode import decode
from tests.data.plan.test_order import draws_of
from tests.support import write_clip, write_recipe


def example_of(tmp_path, task, **row):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"video": "a.mp4", "caption": "a", **row}))
    data = {"source": str(tmp_path / "rows.jsonl"), "tasks": {task: 1}}
    draws = draws_of(tmp_path, data, batch=2, caption_dropout=0.0)
    return max((draws.at(1, slot).example for slot in (0, 1)), key=lambda example: example.targets[0].frames[0])


def test_key_frames_come_from_the_trained_window(tmp_path):
    write_clip(tmp_path / "a.mp4", 0, frames=18)
    example = example_of(tmp_path, "key_frames_to_v")
    target, first, last = decode([*example.targets, *(condition.slices[0] for condition in example.spec.conditions)])
    assert example.targets[0].frames[0] == 9
    assert [condition.at for condition in example.spec.conditions] == [0, 2]
    assert np.array_equal(np.concatenate([first, last]), target[[0, -1]])


def test_a_row_may_give_its_own_key_frames_and_times(tmp_path):
    write_clip(tmp_path / "a.mp4", 0, frames=18)
    write_clip(tmp_path / "key.png", 1, frames=1)
    (condition,) = example_of(
        tmp_path, "key_frames_to_v", key_frames=[{"image": "key.png", "time": 13 / 24}]
    ).spec.conditions
    assert (condition.at, condition.slices[0].stream.location) == (1, str(tmp_path / "key.png"))


def test_a_source_video_is_sliced_and_cropped_as_its_target(tmp_path):
    write_clip(tmp_path / "a.mp4", 0, frames=18, size=(80, 48))
    example = example_of(
        tmp_path, "v2v", source_video=write_clip(tmp_path / "b.mp4", 0, frames=30, size=(80, 48)).name, caption=""
    )
    target, source = decode([*example.targets, *example.spec.conditions[0].slices])
    assert np.abs(target.astype(int) - source).mean() < 1


def test_scan_says_by_row_what_cannot_serve_a_task(tmp_path):
    for name, frames in (("a.mp4", 9), ("short.mp4", 5), ("x.png", 1)):
        write_clip(tmp_path / name, 0, frames=frames)
    rows = {
        "whole": {"source_video": "a.mp4", "references": ["x.png"]},
        "missing": {"source_video": "a.mp4", "references": ["gone.png"]},
        "crowded": {"source_video": "a.mp4", "references": ["x.png"] * 3},
        "uncovered": {"source_video": "short.mp4", "references": ["x.png"]},
    }
    lines = [json.dumps({"id": name, "video": "a.mp4", "caption": name, **row}) for name, row in rows.items()]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    recipe = write_recipe(tmp_path, "rows.jsonl", data={"tasks": {"t2v": 1, "tiv2v": 1}})
    clips = {clip["id"]: clip for clip in kinoloom.scan(recipe)["clips"]}
    assert [clip["tasks"] for clip in clips.values()] == [["t2v", "tiv2v"], ["t2v"], ["t2v"], ["t2v"]]
    assert "gone.png" in clips["missing"]["not_for"]["tiv2v"]
    assert "do not fit in a window of 9 frames" in clips["crowded"]["not_for"]["tiv2v"]
    assert "lasts 0.21 s" in clips["uncovered"]["not_for"]["tiv2v"]


@pytest.mark.parametrize("command", [kinoloom.scan, kinoloom.train])
def test_a_task_that_no_row_can_serve_is_an_error(tmp_path, command):
    write_clip(tmp_path / "clips/a.mp4", 0, "a")
    with pytest.raises(kinoloom.InputError, match=r"no usable clip for v2v:\n  a.mp4 has no source"):
        command(write_recipe(tmp_path, "clips", data={"tasks": {"t2v": 1, "v2v": 1}}))


@pytest.mark.parametrize(("frames", "shares"), [(9, [0.4, 0.4, 0.2]), (5, [0.4, 0.6, 0])])
def test_a_control_sample_opens_with_a_drawn_number_of_its_own_frames(tmp_path, frames, shares):
    write_clip(tmp_path / "clips/a.mp4", 0, "a", frames=18)
    data = {"source": str(tmp_path / "clips"), "frames": [frames], "tasks": {"control": 1}, "controls": ["edge"]}
    draws = draws_of(tmp_path, data, batch=1, clean_frames=[2, 2, 1])
    given = []
    for example in (draws.at(step, 0).example for step in range(1, 401)):
        opening = [frame for each in example.spec.of_kind("frames") for frame in each.slices[0].frames]
        assert opening == list(example.targets[0].frames[: len(opening)])
        given.append(len(opening))
    assert [given.count(length) / len(given) for length in (0, 1, 5)] == pytest.approx(shares, abs=0.07)
