import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from kinoloom.core.errors import InputError
from kinoloom.loaders import image_loader, multiview_loader, video_loader
from tests.data.controls.objects import coded
from tests.data.formats.cosmos.sets import SIZE, metas, png, video, wdinfo, write
from tests.io.media.clips import flat, numbers
from tests.support import write_clip


@pytest.fixture(autouse=True)
def _index_beside_the_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shapes(batch):
    return {
        key: (str(value.dtype).removeprefix("torch."), *value.shape) if torch.is_tensor(value) else list
        for key, value in batch.items()
    }


def shown(tensor):
    return numbers(tensor.permute(1, 2, 3, 0).numpy())


def embeddings(tokens=7):
    """Each holds its window's number, plus a half if it is the short style's."""
    styles = {"t2w_qwen2p5_7b": 0, "t2w_qwen2p5_7b_short": 0.5}
    return pickle.dumps([{k: np.full((tokens, 8), n + v, np.float16) for k, v in styles.items()} for n in range(3)])


def test_a_video_batch_has_cosmoss_keys_and_each_caption_its_own_embedding(tmp_path):
    sample = {
        "video.mp4": video(100),
        "metas.json": metas((0, 45), (45, 90), (90, 100), suffixes=("", "_short")),
        "t5_xxl.pkl": embeddings(),
    }
    location = wdinfo(tmp_path, {"a": sample, "b": sample | {"t5_xxl.pkl": embeddings(600)}})
    batch = next(iter(video_loader(location, frames=4, size=(144, 96), embeddings="t5_xxl", batch_size=16)))
    numbered = ("num_frames", "chunk_index", "frame_start", "frame_end", "n_orig_video_frames", "__seed__")
    assert shapes(batch) == {
        "video": ("uint8", 16, 3, 4, 96, 144),
        "padding_mask": ("float32", 16, 1, 96, 144),
        "image_size": ("float32", 16, 4),
        "t5_text_embeddings": ("float32", 16, 512, 8),
        "t5_text_mask": ("int64", 16, 512),
        "fps": ("float64", 16),
        "frame_indices": ("int64", 16, 4),
        **dict.fromkeys(numbered, ("int64", 16)),
        **dict.fromkeys(("ai_caption", "sampled_caption_style", "__key__", "__url__"), list),
    }
    assert batch["image_size"][0].tolist() == [96, 144, 64, 144] and batch["fps"][0] == 10 / 11
    assert batch["padding_mask"][0, 0, :, 0].tolist() == [1] * 16 + [0] * 64 + [1] * 16 and batch["t5_text_mask"].all()
    assert len(set(batch["ai_caption"])) > 2
    for place, caption in enumerate(batch["ai_caption"]):
        window, embedding = int(batch["chunk_index"][place]), batch["t5_text_embeddings"][place]
        value, tokens = window + 0.5 * caption.endswith("short"), 7 if batch["__key__"][place] == "a" else 512
        assert (
            caption.startswith(f"window {window}")
            and (embedding[:tokens] == value).all()
            and not embedding[tokens:].any()
        )
        assert shown(batch["video"][place]) == list(range(batch["frame_start"][place], batch["frame_end"][place], 11))


def test_inactive_controls_are_zero_and_masks_come_apart_from_their_controls(tmp_path):
    left = np.broadcast_to(np.arange(144) < 48, (40, 64, 144))
    sample = {"video.mp4": video(), "metas.json": metas((0, 40)), "segmentation_sam2.json": [coded(left)]}
    options = {"blur": "none", "image_context": True}
    keys = {"frames": 2, "size": SIZE, "controls": ["blur", "inpaint"], "control": options, "batch_size": 8}
    batch = next(iter(video_loader(wdinfo(tmp_path, {"a": sample}), **keys)))
    assert shapes(batch)["control_input_vis_mask"] == ("bool", 8, 1, 2, 64, 144)
    assert shapes(batch)["image_context"] == ("float32", 8, 3, 1, 64, 144) and batch["image_context"].min() == -1
    covered = set()
    for place in range(8):
        shares = [float(batch[f"control_input_{name}_mask"][place].double().mean()) for name in ("vis", "inpaint")]
        active, other = ("vis", "inpaint") if shares[0] else ("inpaint", "vis")
        assert batch[f"control_input_{active}"][place].equal(batch["video"][place])
        assert not batch[f"control_input_{other}"][place].any()
        covered.add(tuple(round(3 * share, 6) for share in shares))
    assert covered == {(3, 0), (0, 1), (0, 2)}


def test_an_image_batch_is_normalised_and_has_its_captioners_embedding(tmp_path):
    stored = {
        key: {"embeddings": {"t5_xxl_fp8": np.full((3, 8), n)}} for n, key in enumerate(["vfc_fidelity", "kosmos2"])
    }
    samples = {
        name: {
            "images.png": png(flat((255, 0, 51), 160, 90)),
            "captions_ai_v3p1.json": {"captions": {"vfc": "V", "kosmos_2": "K"}, "had_parse_issue": name == "b"},
            "embeddings_captions_ai_v3p1.pkl": pickle.dumps(stored),
        }
        for name in "ab"
    }
    (batch,) = image_loader(
        wdinfo(tmp_path, samples), size_table="256", embeddings="t5_xxl", batch_size=2, validation=True
    )
    assert shapes(batch)["images"] == ("float32", 2, 3, 192, 320) and batch["ai_caption"] == ["V", "K"]
    assert batch["images"][0, :, 0, 0].tolist() == pytest.approx([1, -1, -0.6], abs=0.01)
    assert batch["t5_text_embeddings"][:, 0, 0].tolist() == [0, 1]
    assert (batch["fps"].tolist(), batch["num_frames"].tolist()) == ([30, 30], [1, 1])


def test_an_image_draws_among_qwens_styles_with_their_umt5_embeddings(tmp_path):
    styles = {f"qwen2p5_7b_{style}": number for number, style in enumerate(["short", "medium", "long"])}
    stored = {key: {"embeddings": {"umt5_xxl": np.full((3, 8), number)}} for key, number in styles.items()}
    sample = {
        "images.png": png(flat((0, 0, 0))),
        "captions_qwen2p5_7b_v4.json": {"caption": {key: key for key in styles}},
        "umT5_embeddings_captions_qwen2p5_7b_v4.pkl": pickle.dumps(stored),
    }
    keys = {"caption_type": "qwen2p5_7b_v4", "embeddings": "umt5_xxl", "size": (16, 16), "batch_size": 16}
    batch = next(iter(image_loader(wdinfo(tmp_path, {"a": sample}), **keys)))
    assert set(zip(batch["ai_caption"], batch["t5_text_embeddings"][:, 0, 0].tolist(), strict=True)) == styles.items()


def test_a_multiview_batch_holds_view_after_view(tmp_path):
    sample = {}
    for view, name in enumerate(["head_color", "hand_left", "hand_right"]):
        sample[f"video_{name}.mp4"], sample[f"control_{name}.mp4"] = video(8, 100 * view), video(8, 1000 + 100 * view)
        sample[f"metas_{name}.json"] = metas((2, 8), label=name)
    location = wdinfo(tmp_path, {"a": sample})
    keys = {"rig": "robot", "cameras": ["hand_right", "head_color"], "frames": 3, "frame_stride": 2}
    batch = next(iter(multiview_loader(location, size=(72, 30), controls=["depth"], batch_size=2, **keys)))
    scalars = ("chunk_index", "num_video_frames_per_view", "sample_n_views", "ref_cam_view_idx_sample_position")
    assert shapes(batch) == {
        **dict.fromkeys(("video", "control_input_depth"), ("uint8", 2, 3, 6, 30, 72)),
        "padding_mask": ("float32", 2, 1, 30, 72),
        **dict.fromkeys(("fps", "view_skew_seconds"), ("float64", 2)),
        "view_indices": ("int64", 2, 6),
        "view_indices_selection": ("int64", 2, 2),
        "frame_indices": ("int64", 2, 3),
        "original_hw": ("int64", 2, 2, 2),
        **dict.fromkeys((*scalars, "__seed__"), ("int64", 2)),
        **dict.fromkeys(("ai_caption", "camera_keys_selection", "__key__", "__url__"), list),
        "front_cam_view_idx_sample_position": list,
    }
    assert shown(batch["video"][0]) == [202, 204, 206, 2, 4, 6]
    assert shown(batch["control_input_depth"][0]) == [1202, 1204, 1206, 1002, 1004, 1006]
    assert batch["view_indices"][0].tolist() == [2, 2, 2, 0, 0, 0] and batch["frame_indices"][0].tolist() == [2, 4, 6]
    assert batch["ai_caption"][0] == ["hand_right 0", "head_color 0"] and batch["fps"][0] == 5
    assert batch["original_hw"][0, 0].tolist() == [64, 144] and not batch["padding_mask"].any()

    batch = next(iter(multiview_loader(location, caption_camera="head_color", **keys | {"frames": 1})))
    assert batch["ai_caption"] == [["head_color 0"]] and batch["front_cam_view_idx_sample_position"].tolist() == [1]
    assert batch["video"].shape == (1, 3, 2, 1080, 1920)


def test_the_manuals_first_example_runs(tmp_path):
    write(tmp_path / "clips", {"a.mp4": video(), "a.txt": "numbers"})
    page = (Path(__file__).parents[2] / "docs/loaders.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["batch"]["video"].shape == (2, 3, 9, 192, 320)


def test_a_mistyped_option_gets_the_nearest_name(tmp_path):
    with pytest.raises(InputError, match="no option batchsize; did you mean batch_size"):
        video_loader(tmp_path, batchsize=2)


def test_a_training_loader_flips_and_refuses_keys_that_only_the_trainer_acts_on(tmp_path):
    write_clip(tmp_path / "clips/a.mp4", 0, "a")
    options = {"frames": 9, "size": (32, 32), "batch_size": 8}
    plain = next(iter(video_loader(tmp_path / "clips", **options)))["video"][0]
    videos = next(iter(video_loader(tmp_path / "clips", flip=True, **options)))["video"]
    assert {(each.equal(plain), each.equal(plain.flip(-1))) for each in videos} == {(True, False), (False, True)}
    with pytest.raises(InputError, match="A loader has no option caption_dropout"):
        video_loader(tmp_path / "clips", caption_dropout=0.1)
