import os
import pickle
from fractions import Fraction
from itertools import product

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kinoloom import InputError, evaluate, read_video
from kinoloom.core.errors import UnusableError
from kinoloom.items import Access, ExtensionItems, PromptItems, SweepItems, VideoItems, calculate_indices
from tests.io.storage.servers import BUCKET
from tests.tools.evaluation import folders

SIZE = {"height": 16, "width": 24}
SHARED = {"prompt", "t5_text_embeddings", "__idx__", "fps", "image_size", "padding_mask", "num_frames"}


def stretched(frames):
    resized = [cv2.resize(frame, (24, 16), interpolation=cv2.INTER_AREA) for frame in frames]
    return torch.from_numpy(np.stack(resized)).permute(3, 0, 1, 2)


def test_prompts_have_cosmos_keys_and_defaults_and_collate(tmp_path):
    (batch,) = DataLoader(PromptItems(folders.prompts(tmp_path), start_index=1), batch_size=2)
    assert batch.keys() == SHARED | {"t5_text_mask"}
    assert (batch["prompt"], batch["__idx__"].tolist(), batch["fps"].tolist()) == (
        ["item 1", "item 2"],
        [1, 2],
        [30, 30],
    )
    assert (batch["image_size"][0].tolist(), batch["num_frames"].tolist()) == ([704, 1280] * 2, [[136], [136]])
    assert (batch["padding_mask"].shape, batch["t5_text_embeddings"].shape) == ((2, 1, 704, 1280), (2, 512, 4))


@pytest.mark.parametrize(("length", "mask"), [(5, [1, 1, 1, 0, 0]), (3, [1, 1, 1]), (2, [1, 1])])
def test_embeddings_are_fitted_with_a_true_mask_and_are_always_float32(tmp_path, length, mask):
    item = PromptItems(folders.prompts(tmp_path), max_t5_length=length, **SIZE)[1]
    torch.testing.assert_close(item["t5_text_mask"], torch.tensor(mask))
    padded = torch.cat([folders.embedding(1).float(), torch.zeros(2, 4)])
    torch.testing.assert_close(item["t5_text_embeddings"], padded[:length])


def test_videos_are_stretched_and_their_padding_is_masked(tmp_path):
    long, short = VideoItems(folders.videos(tmp_path, Fraction(30000, 1001)), num_video_frames=8, **SIZE)
    assert long.keys() == SHARED | {"video", "raw_video", "frame_mask", "__file__"}
    assert (long["__file__"], short["__file__"], long["fps"]) == ("a.b", "deep/c", 30000 / 1001)
    assert torch.equal(long["video"], stretched(read_video(tmp_path / "a.b.mp4")[:8]))
    assert (long["num_frames"].item(), short["num_frames"].item()) == (8, 6)
    assert short["frame_mask"].tolist() == [True] * 6 + [False] * 2
    assert short["video"][:, :6].any() and not short["video"][:, 6:].any()


def test_the_sweep_varies_file_then_transform_then_sigma_then_weight(tmp_path):
    folders.write_item(
        folders.videos(tmp_path) / "a.b.pkl", 0, t5_text_embeddings=dict.fromkeys("xy", torch.ones(3, 4))
    )
    sweep = SweepItems(
        tmp_path,
        augs=[lambda item: item, lambda item: item | {"video": 255 - item["video"]}],
        aug_labels=["same", "negative"],
        sigma_max_list=[70, 80],
        control_weight_list=[("edge", 1.0), ("vis", 0.5)],
        pad_all_videos_to_same_length=False,
        **SIZE,
    )
    items = list(sweep)
    found = [(each["hint_key"], each["sigma_max"], each["aug_label"], each["filename"]) for each in items]
    assert found == list(product(("edge", "vis"), (70, 80), ("same", "negative"), ("a.b", "deep/c")))
    assert (items[-1]["control_weight"], items[-1]["__idx__"], items[-1]["video"].shape) == (0.5, 1, (3, 6, 16, 24))
    assert torch.equal(items[-1]["video"], 255 - items[-1]["raw_video"])
    assert items[0]["t5_text_embeddings"].shape == (512, 4, 2)


@pytest.mark.parametrize("overlap", [4, 7])
def test_an_extension_opens_with_the_last_frames_or_the_image(tmp_path, overlap):
    video, image = ExtensionItems(folders.extensions(tmp_path), video_length=9, num_overlap_frames=overlap, **SIZE)
    assert torch.equal(video["video"][:, :overlap], stretched(read_video(tmp_path / "000000.mp4")[-overlap:]))
    assert not video["video"][:, overlap:].any()
    assert (video["frame_mask"].sum(), image["frame_mask"].sum(), video["num_frames"]) == (overlap, 1, 9)


def test_ranks_share_the_items_with_none_lost_or_repeated():
    for length, ranks in product(range(1, 12), range(1, 9)):
        shares = [calculate_indices(length, ranks, rank) for rank in range(ranks)]
        assert [item for start, end, spare in shares if not spare for item in range(start, end)] == list(range(length))
        assert [share for share in shares if share[2]] == [(0, 1, True)] * max(ranks - length, 0)


def test_a_bad_index_or_range_raises(tmp_path):
    for index in (-1, 2):
        with pytest.raises(IndexError):
            PromptItems(folders.prompts(tmp_path), start_index=1)[index]
    with pytest.raises(InputError, match="has items 0 to 2, not 0 to 3"):
        PromptItems(tmp_path, end_index=4)
    with pytest.raises(InputError, match="holds no items"):
        VideoItems(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_damaged_item_raises_at_once_and_runs_no_code(tmp_path):
    folders.prompts(tmp_path, 6)
    (tmp_path / "000000.pkl").write_bytes(b"\x80\x04cut")
    (tmp_path / "000001.pkl").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    (tmp_path / "000002.pkl").unlink()
    folders.write_item(tmp_path / "000003.pkl", 3, t5_text_embeddings="text")
    folders.write_item(tmp_path / "000004.pkl", 4, prompt=None)
    items = PromptItems(tmp_path, **SIZE)
    for number in range(5):
        with pytest.raises(UnusableError, match=f"00000{number}.pkl"):
            items[number]
    assert items[5]["prompt"] == "item 5"
    assert not (tmp_path / "sprung").exists()


def test_items_on_an_object_store_are_those_on_disk(s3, run, tmp_path):
    local, client, url = folders.videos(tmp_path / "videos"), s3.client(), f"{s3.url}/item-set"
    for file in local.rglob("*.*"):
        client.put_object(Bucket=BUCKET, Key=f"item-set/{file.relative_to(local)}", Body=file.read_bytes())
    remote = VideoItems(f"{url}/", access=Access(endpoint=s3.env["AWS_ENDPOINT_URL"]), **SIZE)
    assert torch.equal(remote[1]["video"], VideoItems(local, **SIZE)[1]["video"])
    there, here = (evaluate(run, items=each)["groups"] for each in (url, local))
    assert there == here != []
