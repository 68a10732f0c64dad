"""Training from the columns that `curate` writes: rejections, crops, scores and groups."""

import json

import numpy as np
import pytest
from PIL import Image

import kinoloom
from kinoloom.data.corpus.accounts import accounts, summary
from kinoloom.data.decode import decode
from kinoloom.data.index.table import lot_of
from kinoloom.data.plan.examples import every_example
from kinoloom.io.media import write_video
from tests.data.plan.test_augmenting import slices_of
from tests.support import write_clip


def manifest(root, *rows):
    (root / "clips.jsonl").write_text(
        "".join(json.dumps({"video": "a.mp4", "caption": "a"} | row) + "\n" for row in rows)
    )
    return root / "clips.jsonl"


def faults(source):
    return [entry.get("fault") for entry in accounts(source, windows=False)]


def examples(source, task="t2v"):
    windows = (window for found in source.windows(task, source.used).by_clip() for window in found)
    return [next(every_example(source, window, task)) for window in windows]


def boxed(scale=1):
    """A white picture of 64×32 at (16, 8) in a black one of 96×64."""
    return np.pad(np.full((32, 64, 3), 255, np.uint8), ((8, 24), (16, 16), (0, 0))).repeat(scale, 0).repeat(scale, 1)


def test_rejected_rows_are_left_out_and_accounted_for(root, scan):
    write_clip(root / "a.mp4", 0)
    source = scan(manifest(root, *({"rejected": each} for each in (None, "", False, "FALSE", 0, True, "too short"))))
    assert faults(source) == [None] * 5 + ["marked rejected", "marked rejected (too short)"]
    assert "1 marked rejected (too short)" in summary(source) and "clips.jsonl line 7" in summary(source)
    assert scan(root / "clips.jsonl", columns={"rejected": ""}).used.all()


@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_a_crop_decides_the_bucket_and_holds_for_all_that_lines_up_with_the_target(root, scan, fit):
    write_video(root / "a.mp4", [boxed()] * 5, 24)
    write_video(root / "large.mp4", [boxed(2)] * 5, 24)
    Image.fromarray(boxed()).save(root / "first.png")
    row = {"crop": [16, 8, 64, 32], "control": "large.mp4", "mask": "large.mp4", "first_frame": "first.png"}
    source = scan(manifest(root, row), fit=fit, tasks={"control": 1, "i2v": 1})
    for task in source.tasks:
        [example] = examples(source, task)
        pixels = decode(slices_of(example))
        assert len(pixels) == 3 and all(each.shape[1:3] == (32, 64) and each.min() > 235 for each in pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_is_of_the_picture_as_displayed(root, scan, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 112, 3), np.uint8)).save(root / "a.png", exif=exif)
    [example] = examples(scan(manifest(root, {"video": "a.png", "crop": [6, 10, 64, 32]})))
    assert np.array_equal(decode(example.targets)[0], kinoloom.read_video(root / "a.png")[:, 10:42, 6:70])


def test_a_crop_is_in_the_cache_key_and_the_fingerprint(root, scan):
    write_video(root / "a.mp4", [boxed()] * 5, 24)
    source = scan(manifest(root, {"crop": [16, 8, 64, 32]}, {"crop": "18, 8, 64, 32"}, {"crop": "[16, 8, 64, 32]"}))
    first, moved, same = (each.targets[0].identity() for each in examples(source))
    assert first == same != moved
    assert len(set(source.index.column("content"))) == 2


def test_a_bad_crop_is_listed(root, scan):
    write_clip(root / "a.mp4", 0)
    crops = [0, 0, 32, 32], [1, 0, 32, 32], [0, 0, 32], [0, 0, 0, 8], [0.1, 0.1, 0.8, 0.8], [-1, 0, 8, 8]
    source = scan(manifest(root, *({"crop": each} for each in crops)))
    assert faults(source) == [None, "crop outside the picture", *["malformed row"] * 4]


def test_a_window_never_takes_the_first_frame_of_the_next_shot(root, scan):
    write_video(root / "a.mp4", [np.full((32, 64, 3), 255 * (at >= 13), np.uint8) for at in range(30)], 25)
    # At 16 fps the ninth frame is due at 0.5 s, halfway between the last of this shot and the first of the next.
    rows = {"start": 0.01, "end": 0.52}, {"start": 0.01, "end": 1}, {"start": 0.01}
    bounded, longer, open_ended = examples(scan(manifest(root, *rows), fps=16, frames=[9], windows="head"))
    assert [each.max() > 128 for each in decode([*bounded.targets, *longer.targets])] == [False, True]
    assert bounded.targets[0].identity() != longer.targets[0].identity() == open_ended.targets[0].identity()


def test_a_recipe_filters_on_any_score(root, scan):
    write_clip(root / "a.mp4", 0)
    scores = {"motion": 0.2, "mine": 1}, {"motion": "0.01", "mine": 1}, {"motion": 0.2, "mine": 3}, {"mine": 1}, [5]
    path = manifest(root, *({"scores": each} for each in scores))
    assert scan(path).used.all()
    source = scan(path, min_scores={"motion": 0.2}, max_scores={"mine": 2})
    assert faults(source) == [None, "low motion", "high mine", "no motion score", "no motion score"]
    assert "scores 0.01 for motion, and min_scores.motion is 0.2" in summary(source)


def test_a_group_and_a_restored_copy_stay_on_one_side_even_when_packed(root, scan, tmp_path):
    rows = []
    for number in range(24):
        write_clip(root / f"{number}.mp4", number, frames=5)
        row = {"id": f"c{number}", "video": f"{number}.mp4", "split_group": f"g{number // 2}", "scores": {"a": number}}
        rows.append(row | {"crop": [0, 0, 32, 16]} | ({"duplicate_of": f"c{number - 2}"} if number % 4 == 2 else {}))
    path = manifest(root, *rows)
    loose, packed = (scan(each, held_out=0.5) for each in (path, kinoloom.pack(path, tmp_path / "shards")))
    sides = loose.held_out.reshape(6, 4)
    assert (sides == sides[:, :1]).all() and 0 < sides.sum() < 24
    assert np.array_equal(packed.held_out, loose.held_out)
    assert [(c.id, c.crop, c.scores) for c in packed.index] == [(c.id, c.crop, c.scores) for c in loose.index]


def test_the_spans_of_one_video_stay_on_one_side_when_packed_or_in_a_store(root, scan, tmp_path):
    write_clip(root / "a.mp4", 0, frames=48)
    spans = [{"start": at / 8, "end": at / 8 + 0.5} for at in range(8)]
    packed = scan(kinoloom.pack(manifest(root, *spans), tmp_path / "shards"))
    remote = scan(manifest(root, *(each | {"video": (root / "a.mp4").as_uri()} for each in spans)))
    assert [len(set(each.index.column("lot"))) for each in (packed, remote)] == [1, 1]
    began_earlier = scan(root / "clips.jsonl", edition=1).index
    assert began_earlier.column("lot").tolist() == [lot_of(clip.id) for clip in began_earlier]
