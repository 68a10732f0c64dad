"""A torch Dataset with OmniWeaving's items, as a source."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

from kinoloom import InputError, as_source, fill_cache, init, scan, train
from kinoloom.engine.cache.store import Store, tensors
from kinoloom.families.nano.encoders import CosineCodec
from tests.engine.cache.conftest import BRIEF
from tests.support import frames_of, metrics, write_clip, write_recipe

MODULE = """
import torch

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"pixel_values": torch.rand(3, 5, 16, 32) * 2 - 1, "text": f"noise {index}", "data_type": "video"}
"""


def pixels(number, frames=9):
    return torch.from_numpy(frames_of(number, frames)).permute(3, 0, 1, 2) / 127.5 - 1


def latents(number):
    return CosineCodec()(None, [frames_of(number)])["mean"]


def picture(number, size=(32, 32)):
    return Image.fromarray(frames_of(number, 1, size)[0])


def recipe_of(folder, items, task="t2v"):
    return write_recipe(folder, as_source(items), data={"tasks": {task: 1}}, **BRIEF)


def test_a_named_data_set_with_random_items_trains_alike_with_any_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_noise.py").write_text(MODULE)
    recipe = init(f"{tmp_path}/my_noise:Noise", out=tmp_path / "recipe.toml")
    assert 'source = "my_noise:Noise"' in recipe.read_text()
    windows = [clip["windows"] for clip in scan(recipe)["clips"]]
    assert windows == [[{"start": 0, "frames": 5, "width": 32, "height": 16}]] * 10
    options = "train.steps=2", "train.batch=2", "model.blocks=1", "cache.mode=off", "validation.prompts=[]"
    alone, helped = (train(recipe, *options, f"cache.workers={n}", f"output=runs/{n}") for n in (0, 1))
    assert metrics(alone, "samples", "loss") == metrics(helped, "samples", "loss")


def test_pixels_latents_or_both_train_alike(tmp_path):
    def losses(name, **makers):
        items = [{"text": f"clip {n}"} | {key: make(n) for key, make in makers.items()} for n in range(3)]
        return np.ravel(metrics(train(recipe_of(tmp_path / name, items, "i2v")), "loss"))

    from_pixels = losses("pixels", pixel_values=pixels)
    assert losses("both", pixel_values=pixels, latents=latents) == pytest.approx(from_pixels, rel=1e-5)
    assert losses("latents", latents=latents) == pytest.approx(from_pixels, rel=1e-4)


def test_stored_latents_are_not_taken_for_those_of_the_flipped_picture(tmp_path):
    for name, item in {"both": {"pixel_values": pixels(1)}, "alone": {}}.items():
        fill_cache(recipe_of(tmp_path / name, [item | {"text": "a", "latents": latents(1)}]), "data.flip=true")
        store = Store.under(tmp_path / name / ".kinoloom")
        means = [tensors(store.read(key))["mean"] for key in store if store.about(key)["encoder"] == "vae"]
        mirrored = CosineCodec()(None, [frames_of(1)[:, :, ::-1].copy()])["mean"]
        errors = sorted(float((mean - mirrored).norm() / (latents(1) - mirrored).norm()) for mean in means)
        assert errors == pytest.approx([0, 1], abs=0.2)


def test_given_both_the_latents_are_the_target_and_the_pixels_its_first_frame(tmp_path):
    fill_cache(recipe_of(tmp_path, [{"text": "a", "pixel_values": pixels(1), "latents": latents(2)}], "i2v"))
    store = Store.under(tmp_path / ".kinoloom")
    means = [tensors(store.read(key))["mean"] for key in store if store.about(key)["encoder"] == "vae"]
    first, target = sorted(means, key=torch.numel)
    torch.testing.assert_close(target, latents(2))
    torch.testing.assert_close(first, latents(1)[:, :1])


def test_an_item_of_pixels_trains_as_the_file_that_it_was_read_from(tmp_path):
    write_clip(tmp_path / "clips/a.png", 1, "a", frames=1, size=(80, 48))
    image = torch.from_numpy(frames_of(1, 1, (80, 48))[0]).permute(2, 0, 1) / 127.5 - 1
    item = {"pixel_values": image, "text": "a", "data_type": "image"}
    runs = train(write_recipe(tmp_path, "clips", name="file", **BRIEF)), train(recipe_of(tmp_path, [item]))
    assert metrics(runs[0], "loss") == metrics(runs[1], "loss")


def test_all_six_tasks_train_from_latents_with_the_real_encoders(tmp_path, omniweaving):
    source = {"input_video_path": str(write_clip(tmp_path / "a.mp4", 5)), "input_video_latents": torch.ones(4, 3, 2, 2)}
    extras = {
        "t2v": {"byt5_text_ids": torch.zeros(256).long(), "byt5_text_mask": torch.zeros(256).long()},
        "i2v": {},
        "key_frames_to_v": {"condition": [picture(1), picture(2, (64, 48))], "frame_id": [0, 1]},
        "multi_imgs_to_v": {"condition": [picture(3)]},
        "v2v": {"input_video_path": source["input_video_path"]},
        "tiv2v": source | {"input_img": [picture(4)]},
    }
    item = {"latents": torch.zeros(4, 3, 2, 2), "text": "a"}
    data = [f'{{source="{as_source([item | extra])}",tasks={{{task}=1}}}}' for task, extra in extras.items()]
    tables = {"model": omniweaving, "lora": {"rank": 2}, "train": {"steps": 8, "batch": 1, "save_every": 8}}
    run = train(write_recipe(tmp_path, "unused", **tables), f"data=[{','.join(data)}]")
    assert {task for (task,) in metrics(run, "task")} == set(extras)


def test_keys_cover_an_items_content(tmp_path):
    items = [{"pixel_values": pixels(n), "text": "a", "condition": [picture(n)]} for n in range(3)]
    recipe = recipe_of(tmp_path, items, "multi_imgs_to_v")
    fill_cache(recipe)
    items.reverse()
    items[0]["pixel_values"], items[1]["condition"] = pixels(7), [picture(8)]
    again = fill_cache(recipe)
    assert (again["encoded"], again["auxiliary"]["encoded"]) == ({"latents": 1, "text": 0}, 1)


def test_an_item_that_differs_from_read_to_read_is_never_cached(tmp_path):
    class Restless(list):
        def __getitem__(self, index):
            return {"pixel_values": pixels(next(numbers)), "text": "a"}

    numbers = iter(range(9))
    result = fill_cache(recipe_of(tmp_path, Restless([0])))
    assert result["encoded"]["latents"] == 0
    assert "pixel_values is not what the scan read" in result["damaged"][0]


def test_a_malformed_item_is_reported_by_index_and_key(tmp_path):
    faults = [
        ({"pixel_values": None}, "pixel_values is missing"),
        ({"pixel_values": pixels(0).byte()}, "pixel_values is torch.uint8"),
        ({"pixel_values": pixels(0).transpose(0, 1)}, "pixel_values has the shape [9, 3, 32, 32]"),
        ({"pixel_values": pixels(0) * 255}, "pixel_values runs from"),
        ({"latents": latents(0) * torch.nan}, "latents holds NaN"),
        ({"latents": latents(0)[:, :2]}, "latents stands for 32×32×5"),
        ({"text": ["a"]}, "text is a list"),
        ({"data_type": "audio"}, "data_type is 'audio'"),
        ({"condition": ["a.png"]}, "condition.0 is a str"),
        ({"condition": [picture(0)], "frame_id": [3]}, "frame_id is [3]"),
        ({"input_video_path": "absent.mp4"}, "input_video_path is 'absent.mp4'"),
        ({"input_video_latents": latents(0)[..., :2]}, "input_video_latents stands for 16×32×9"),
    ]
    sound = {"pixel_values": pixels(0), "text": "a"}
    *rejected, other, used = scan(recipe_of(tmp_path, [*(sound | change for change, _ in faults), 5, sound]))["clips"]
    for index, (clip, (_, fault)) in enumerate(zip(rejected, faults, strict=True)):
        assert clip["reason"].startswith(f"Item {index} of ")
        assert fault in clip["reason"]
    assert "return a dict" in other["reason"]
    assert used["status"] == "used"


def test_latents_of_another_vae_and_wrong_names_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"Item 0 of .*latents has 32 channels"):
        fill_cache(recipe_of(tmp_path, [{"latents": torch.zeros(32, 3, 4, 4), "text": "a"}]))
    with pytest.raises(InputError, match="No module named 'absent'"):
        scan(write_recipe(tmp_path, "absent:Clips"))
