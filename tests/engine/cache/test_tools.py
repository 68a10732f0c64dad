"""Encoding's options, and list, verify, prune and decode."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from kinoloom import InputError, KinoloomError, fill_cache, read_video, train
from kinoloom.app.cli import main
from kinoloom.app.commands.cache_decode import decode_entry
from kinoloom.app.commands.cache_list import list_cache
from kinoloom.app.commands.cache_prune import prune_cache
from kinoloom.app.commands.cache_verify import verify_cache
from kinoloom.engine.cache.store import Store, tensors
from kinoloom.families.hunyuan15.codec import HunyuanCodec
from tests.support import write_clip, write_clips, write_recipe


def key_of(recipe, **about):
    return next(entry["key"] for entry in list_cache(recipe)["entries"] if about.items() <= entry.items())


@pytest.mark.parametrize(("only", "kept"), [("latents", ["vae"]), ("text", ["text_*", "tokenizer*"])])
def test_one_part_needs_no_other_weights(tmp_path, hunyuan, only, kept):
    for folder in (folder for pattern in kept for folder in Path(hunyuan["path"]).glob(pattern)):
        shutil.copytree(folder, tmp_path / "model" / folder.name)
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), model=hunyuan | {"path": "model"})
    assert fill_cache(recipe, only=only)["encoded"] == {"latents": 0, "text": 0, only: 2}
    assert fill_cache(recipe, f"model.path={hunyuan['path']}")["reused"] == {"latents": 0, "text": 0, only: 2}


def test_batches_give_what_single_items_give(tmp_path, hunyuan, monkeypatch):
    write_clip(write_clips(tmp_path / "clips", 4) / "1-wide.mp4", 9, "wide", size=(64, 16))
    recipe = write_recipe(tmp_path, "clips", model=hunyuan)
    fill_cache(recipe, "cache.path=single")
    sizes, many = [], HunyuanCodec.many
    monkeypatch.setattr(
        HunyuanCodec, "many", lambda self, requests, x: sizes.append(len(requests)) or many(self, requests, x)
    )
    fill_cache(recipe, "cache.path=batched", batch_size=3, device="cpu")
    single, batched = Store.under(tmp_path / "single"), Store.under(tmp_path / "batched")
    assert sizes == [3, 1, 1]
    assert list(single) == list(batched)
    for key in single:
        torch.testing.assert_close(tensors(batched.read(key)), tensors(single.read(key)), atol=1e-4, rtol=1e-4)


def test_a_dtype_has_entries_of_its_own(recipe):
    fill_cache(recipe, dtype="bfloat16")
    assert fill_cache(recipe, "cache.dtype=bfloat16")["encoded"]["latents"] == 0
    assert fill_cache(recipe, dtype="float32")["encoded"]["latents"] == 4


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"device": "abacus"}, {"batch_size": 0}])
def test_bad_options_are_refused(recipe, options):
    with pytest.raises(InputError, match=r"--device|--batch-size"):
        fill_cache(recipe, **options)


def test_the_command_line_lists_what_entries_were_made_from(recipe, capsys):
    main(["cache", str(recipe), "--json"])
    assert json.loads(capsys.readouterr().out)["encoded"] == {"latents": 4, "text": 4}
    main(["cache", "list", str(recipe.parent / ".kinoloom")])
    listing = capsys.readouterr().out
    assert "2.mp4, frames 0-8 at 32x32" in listing
    assert 'clip "1" and more' in listing
    assert ": 9 files" in listing


def test_verify_finds_a_flipped_bit_and_removes_only_when_asked(recipe):
    fill_cache(recipe)
    path = Store.under(recipe.parent / ".kinoloom").path(key_of(recipe, file="0.mp4"))
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(KinoloomError, match=path.name):
        verify_cache(recipe)
    assert verify_cache(recipe, remove=True) == {"sound": 8, "removed": [path.stem]}
    assert fill_cache(recipe)["encoded"] == {"latents": 1, "text": 0}


def test_prune_removes_what_is_no_longer_needed_and_a_dry_run_does_not(recipe):
    fill_cache(recipe)
    stale = sorted([key_of(recipe, file="3.mp4"), key_of(recipe, text='clip "3"')])
    (recipe.parent / "clips/3.mp4").unlink()
    fill_cache(recipe)
    assert prune_cache(recipe, dry_run=True)["removed"] == stale
    assert len(list_cache(recipe)["entries"]) == 9
    assert prune_cache(recipe)["removed"] == stale
    assert len(list_cache(recipe)["entries"]) == 7


def test_prune_spares_what_a_gpu_encoded(recipe):
    fill_cache(recipe, dtype="bfloat16")
    assert prune_cache(recipe)["removed"] == []


def test_prune_spares_other_recipes_and_stops_if_their_needs_are_unknown(recipe):
    write_clip(recipe.parent / "more/a.mp4", 50, "another")
    other = write_recipe(recipe.parent, "more", name="other")
    fill_cache(recipe)
    train(other, "train.steps=1")
    assert prune_cache(recipe)["removed"] == prune_cache(recipe, keep=[other], alone=True)["removed"] == []
    shutil.rmtree(recipe.parent / "more")
    with pytest.raises(InputError, match="Nothing was deleted"):
        prune_cache(recipe)
    assert len(prune_cache(recipe, alone=True)["removed"]) == 2
    assert prune_cache(recipe)["kept"] == 9


def test_an_entry_decodes_to_its_clip(recipe):
    fill_cache(recipe)
    video = read_video(decode_entry(recipe, key_of(recipe, file="2.mp4")[:12], out=recipe.parent / "back.mp4"))
    errors = [np.abs(video.astype(int) - read_video(recipe.parent / f"clips/{n}.mp4")).mean() for n in range(4)]
    assert np.argmin(errors) == 2
    assert errors[2] < 10


def test_decode_refuses_what_it_cannot_show(recipe, hunyuan):
    fill_cache(recipe)
    out, other = recipe.parent / "back.mp4", write_recipe(recipe.parent, "clips", name="other", model=hunyuan)
    for toml, key, fault in (
        (recipe, "", "9 entries"),
        (recipe, key_of(recipe, encoder="text"), "not latents"),
        (other, key_of(recipe, encoder="vae"), "this recipe's VAE"),
    ):
        with pytest.raises(InputError, match=fault):
            decode_entry(toml, key, out=out)
    assert not out.exists()
