"""The cache changes how fast a run goes, and nothing else."""

import errno
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from kinoloom import KinoloomError, fill_cache, train
from kinoloom.app.commands.cache_verify import verify_cache
from kinoloom.core.geometry import Geometry
from kinoloom.engine.cache.fetch import _pool
from kinoloom.engine.cache.store import Store
from tests.engine.cache.conftest import BRIEF
from tests.support import metrics, write_clips, write_recipe


def losses(recipe, name, *overrides):
    return metrics(train(recipe, f"output=runs/{name}", *overrides), "samples", "loss")


def entries(recipe):
    return sorted(recipe.parent.glob(".kinoloom/cache/*/*.safetensors"))


@pytest.mark.parametrize("family", ["nano", "hunyuan15"])
def test_ahead_lazy_and_off_give_the_same_losses(tmp_path, request, family):
    tables = {"model": request.getfixturevalue("hunyuan"), "lora": {"rank": 2}} if family == "hunyuan15" else {}
    tables = BRIEF | tables
    data = {"tasks": {"i2v": 1}}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 3), data=data, **tables)
    ahead, lazy, off = (losses(recipe, m, f"cache.mode={m}", f"cache.path={m}") for m in ("ahead", "lazy", "off"))
    assert ahead == lazy == off
    assert set() < set(Store.under(tmp_path / "lazy")) <= set(Store.under(tmp_path / "ahead"))
    assert not list(Store.under(tmp_path / "off"))


def test_with_all_cached_no_encoder_loads_until_validation(recipe, loaded):
    options = "data.tasks={t2v=1,i2v=1}", "train.caption_dropout=0.5", "train.condition_dropout={frames=0.5}"
    fill_cache(recipe, *options)
    loaded.clear()
    losses(recipe, "plain", *options, "train.steps=4")
    assert loaded == []
    losses(recipe, "validated", *options, 'validation.prompts=["a square"]')
    assert sorted(loaded) == ["text", "vae", "vae"]  # the VAE for the round at step 0, and for the last


def test_a_damaged_entry_is_encoded_again_and_changes_no_loss(recipe):
    before = losses(recipe, "before")
    for number, path in enumerate(entries(recipe)):
        data = path.read_bytes()
        path.write_bytes([data[:-9], data[:-1] + bytes([data[-1] ^ 1]), b""][number % 3])
    assert losses(recipe, "after") == before


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def halfway_through_the_third_entry(monkeypatch, mishap):
    """Have something happen when part of an entry is on disk."""
    replace, written = Path.replace, []

    def interrupted(partial, path):
        if path.suffix == ".safetensors":
            written.append(path)
            if len(written) == 3:
                os.truncate(partial, partial.stat().st_size // 2)
                mishap()
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", interrupted)


def test_a_kill_leaves_no_half_entry(recipe, monkeypatch):
    def doomed():
        halfway_through_the_third_entry(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        fill_cache(recipe)

    (child := in_child(doomed)).join()
    assert child.exitcode == -signal.SIGKILL
    assert verify_cache(recipe) == {"sound": 2, "removed": []}
    fill_cache(recipe)
    assert verify_cache(recipe)["sound"] == 9


def test_a_full_disk_leaves_no_half_entry(recipe, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    halfway_through_the_third_entry(monkeypatch, full)
    with pytest.raises(KinoloomError, match=r"No space left.*free some space"):
        fill_cache(recipe)
    assert verify_cache(recipe)["sound"] == len(list(recipe.parent.glob(".kinoloom/cache/*/*"))) == 2


def test_two_runs_share_a_cache_at_once(recipe):
    alone = losses(recipe, "alone", "cache.mode=off")
    children = [in_child(lambda m=mode: losses(recipe, m, f"cache.mode={m}")) for mode in ("ahead", "lazy")]
    for child in children:
        child.join()
    assert [metrics(recipe.parent / "runs" / mode, "samples", "loss") for mode in ("ahead", "lazy")] == [alone] * 2
    assert verify_cache(recipe)["sound"] == 9


def test_a_loss_mask_follows_a_codec_that_stretches():
    mask = np.zeros((5, 32, 48, 3), np.uint8)
    mask[:, :, 24:] = 255
    pooled = _pool([mask], Geometry(spatial=8, stretch=128))
    assert pooled.shape == (1, 1, 2, 16, 16)
    assert (pooled[..., :7].max(), pooled[..., 9:].min()) == (0, 1)
