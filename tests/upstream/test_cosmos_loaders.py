"""The loaders and item data sets, key by key against batches recorded from NVIDIA's.

Every key that differs is named here, and among the differences in docs/loaders.md.
"""

import numpy as np
import pytest
from torch.utils.data import default_collate

from kinoloom import items
from kinoloom.loaders import image_loader, multiview_loader, video_loader
from tests.upstream import cosmos_shards as shards
from tests.upstream.support import vectors

RECORDED = vectors("cosmos_loaders")
CAMERAS = list(shards.CAMERAS)
LEVELS = 3
"""How far the mean of a part of a picture may be off, out of 255. The scaling filters differ."""
WORKING_KEYS = {"depth", "segmentation", "preprocess_failed"}
"""What NVIDIA's augmentors leave behind, and no model of its reads."""


@pytest.fixture(autouse=True)
def _index_beside_the_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(ours, theirs, *, only_ours=(), other_values=(), levels=LEVELS):
    """Both have the same keys, types, shapes and values, but for the keys named."""
    assert ours.keys() - theirs.keys() == set(only_ours)
    assert theirs.keys() - ours.keys() <= WORKING_KEYS
    for key in theirs.keys() & ours.keys():
        if not isinstance(theirs[key], dict):
            assert ours[key] == theirs[key], key
            continue
        assert (ours[key]["dtype"], ours[key]["shape"]) == (theirs[key]["dtype"], theirs[key]["shape"]), key
        if key not in other_values:
            slack = levels if ours[key]["dtype"] == "uint8" else levels / 127.5 if key == "images" else 1e-6
            np.testing.assert_allclose(ours[key]["values"], theirs[key]["values"], atol=slack, rtol=0, err_msg=key)


def video_batch(root, location, **keys):
    options = {"frames": 4, "size_table": "256", "aspect": "16,9", "embeddings": "t5_xxl"} | keys
    return (shards.described(batch, root) for batch in video_loader(location, **options))


def recorded_video(name):
    """NVIDIA's `frame_indices` are a list of T tensors [B], where ours are one tensor [B, T]."""
    batch = RECORDED[f"video/{name}"]
    indices = np.array([each["values"] for each in batch["frame_indices"]], int).T
    return batch | shards.described({"frame_indices": default_collate(list(indices))}, None)


@pytest.mark.parametrize(
    ("name", "make", "keys", "random"),
    [
        ("depth", shards.video_set, {"controls": ["depth"]}, ()),
        ("seg", shards.video_set, {"controls": ["seg"]}, ()),
        ("edge", shards.full_size_set, {"controls": ["edge"], "control": {"edge": [100, 200]}}, ()),
        (
            "blur_and_context",
            shards.video_set,
            {"controls": ["blur"], "control": {"image_context": True}},
            ("control_input_vis", "image_context"),
        ),
    ],
)
def test_a_strided_window_is_nvidias_but_describes_the_frames_delivered(tmp_path, name, make, keys, random):
    ours, theirs = next(video_batch(tmp_path, make(tmp_path), **keys)), recorded_video(name)
    of_window = {"fps": (10, 10 / 11), "num_frames": (47, 4), "frame_start": (10, 11), "frame_end": (57, 45)}
    levels = 0 if make is shards.full_size_set else LEVELS
    assert_same(ours, theirs, only_ours=["__seed__"], other_values=[*of_window, *random], levels=levels)
    for key, values in of_window.items():
        assert (*theirs[key]["values"], *ours[key]["values"]) == pytest.approx(values)


def test_a_whole_window_is_nvidias(tmp_path):
    ours = next(video_batch(tmp_path, shards.video_set(tmp_path), controls=["depth"], windows="caption_whole"))
    assert_same(ours, recorded_video("whole_window"), only_ours=["__seed__"])


def test_a_section_is_nvidias(tmp_path):
    keys = {"frames": 44, "windows": "section", "caption_type": "vila_caption", "controls": ["edge"]}
    batches = video_batch(tmp_path, shards.section_set(tmp_path), **keys)
    # Two starts are possible, and NVIDIA's never takes the last. Its thresholds for edges are random.
    ours = next(batch for batch, _ in zip(batches, range(20), strict=False) if batch["frame_start"]["values"] == [0])
    assert_same(
        ours, RECORDED["video/section"], only_ours=["__seed__", "frame_indices"], other_values=["control_input_edge"]
    )


def test_images_are_nvidias(tmp_path):
    keys = {"size_table": "256", "aspect": "16,9", "embeddings": "t5_xxl", "batch_size": 2, "validation": True}
    (batch,) = image_loader(shards.image_set(tmp_path), **keys)
    assert_same(shards.described(batch, tmp_path), RECORDED["image/image"], only_ours=["__seed__", "__filler__"])


@pytest.mark.parametrize(
    ("name", "make", "keys"),
    [
        ("by_name", shards.rig_by_name, {"frame_stride": 2}),
        (
            "by_position",
            shards.rig_by_position,
            {
                "cameras": [CAMERAS[view] for view in (0, 1, 3, 5)],
                "view_keys": "position",
                "controls": ["hdmap"],
                "caption_camera": CAMERAS[1],
                "offset_frames": [3, 3],
            },
        ),
        (
            "prefixes",
            shards.rig_by_name,
            {
                "cameras": [CAMERAS[3], CAMERAS[0]],
                "view_prefixes": {CAMERAS[3]: "Behind.", CAMERAS[0]: "Ahead."},
                "caption_camera": CAMERAS[0],
            },
        ),
    ],
)
def test_views_are_nvidias(tmp_path, name, make, keys):
    batch = next(iter(multiview_loader(make(tmp_path), frames=3, size=(128, 96), **keys)))
    ours = shards.described(batch, tmp_path)
    assert_same(ours, RECORDED[f"multiview/{name}"], only_ours=["__seed__", "view_skew_seconds"])


@pytest.mark.parametrize("name", ["PromptItems", "VideoItems", "SweepItems", "ExtensionItems"])
def test_items_are_nvidias(tmp_path, name):
    case = RECORDED[f"items/{name}"]
    options = case["options"] | ({"augs": [dict, dict]} if name == "SweepItems" else {})
    data_set = getattr(items, name)(shards.item_folder(tmp_path), height=12, width=20, max_t5_length=6, **options)
    for item, recorded in zip(data_set, case["items"], strict=True):
        theirs = dict(recorded)
        if "raw_video" in theirs:  # NVIDIA's counts the file's frames, even those that the item does not hold
            held = min(theirs["num_frames"]["values"][0], theirs["video"]["shape"][2])
            theirs["num_frames"] = theirs["num_frames"] | {"values": [held]}
        if name == "SweepItems":  # which rounds the rate down
            theirs["fps"] = theirs["fps"] | {"dtype": "float64"}
        if name == "VideoItems":  # which alone counts from start_index
            theirs["__idx__"] = theirs["__idx__"] | {
                "values": [theirs["__idx__"]["values"][0] + options["start_index"]]
            }
        ours = shards.described(default_collate([item]), tmp_path)
        assert_same(ours, theirs, only_ours=["frame_mask"] if "video" in theirs else [], levels=0)


def test_ranks_get_nvidias_items():
    for length, world_size, rank, expected in RECORDED["indices/indices"]:
        assert items.calculate_indices(length, world_size, rank) == tuple(expected)
