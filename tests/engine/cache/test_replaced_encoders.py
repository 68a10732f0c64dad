"""An encoder's files change while it is in use."""

import os

import pytest
import torch
from safetensors.torch import load, save

import kinoloom
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.cache.store import Store, tensors
from tests.miniatures import wan
from tests.support import write_clips, write_recipe


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A recipe, its VAE's file, two versions of that, and the entries that the first gives."""
    folder = tmp_path_factory.mktemp("replaced")
    recipe = write_recipe(
        folder, write_clips(folder / "clips", 2), model=wan.make(folder / "model", "2.1-t2v"), data={"fps": 24}
    )
    file = next(folder.glob("model/vae/*.safetensors"))
    first = file.read_bytes()
    kinoloom.fill_cache(recipe)
    return recipe, file, (first, save({name: 2 * each for name, each in load(first).items()})), folder / ".kinoloom"


def around_encoding(monkeypatch, number, before, after):
    """Call two functions around the encoding of clip `number`. The VAE is loaded during that of the first."""
    encode, calls = Encoders._encoded, []

    def hooked(self, requests, inputs):
        calls.extend(each for each in requests if each.slices)
        due = bool(requests[0].slices) and len(calls) == number
        if due:
            before()
        results = encode(self, requests, inputs)
        if due:
            after()
        return results

    monkeypatch.setattr(Encoders, "_encoded", hooked)


def is_part_of(cache, right):
    found, wanted = Store.under(cache), Store.under(right)
    return all(
        torch.equal(x, tensors(wanted.read(key))[name]) for key in found for name, x in tensors(found.read(key)).items()
    )


@pytest.mark.parametrize("clip", [1, 2], ids=["before it loads", "once it has loaded"])
def test_a_replaced_vae_leaves_nothing_under_the_old_key(project, tmp_path, monkeypatch, clip):
    recipe, file, (first, second), right = project
    file.write_bytes(first)
    around_encoding(monkeypatch, clip, lambda: file.write_bytes(second), lambda: None)
    with pytest.raises(kinoloom.InputError, match=r"The VAE .*vae.* has changed since this command began"):
        kinoloom.fill_cache(recipe, f"cache.path={tmp_path}")
    assert is_part_of(tmp_path, right)


@pytest.mark.parametrize("swapped", [False, True], ids=["touched", "swapped and put back"])
def test_a_vae_that_ends_up_as_it_was_fills_the_cache_rightly(project, tmp_path, monkeypatch, swapped):
    recipe, file, (first, second), right = project
    file.write_bytes(first)
    if swapped:
        around_encoding(monkeypatch, 2, lambda: file.write_bytes(second), lambda: file.write_bytes(first))
    else:
        around_encoding(monkeypatch, 2, lambda: os.utime(file, (1, 1)), lambda: None)
    kinoloom.fill_cache(recipe, f"cache.path={tmp_path}")
    assert list(Store.under(tmp_path)) == list(Store.under(right))
    assert is_part_of(tmp_path, right)
