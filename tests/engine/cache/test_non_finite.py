"""An encoder that overflows is blamed, and the clips are not."""

import pytest
from safetensors.torch import load_file, save_file

from kinoloom import fill_cache, train
from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.engine.cache.encoding import Encoders
from tests.miniatures import wan
from tests.support import write_clips, write_recipe


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """A miniature whose VAE overflows in float16, and only there."""
    folder = tmp_path_factory.mktemp("wan")
    model = wan.make(folder, "2.1-t2v")
    (file,) = folder.rglob("vae/*.safetensors")
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file(weights | {"encoder.conv_in.weight": weights["encoder.conv_in.weight"] * 3e5}, file)
    return model


@pytest.fixture
def recipe(overflowing, tmp_path):
    tables = {"model": overflowing, "lora": {"rank": 2}, "cache": {"dtype": "float16"}}
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), data={"frames": [5]}, **tables)


def test_latents_that_are_not_finite_are_refused_and_not_cached(recipe):
    with pytest.raises(InputError, match=r"VAE encoder gave values .* for 0\.mp4, computing in float16.*cache\.dtype"):
        fill_cache(recipe)
    with pytest.raises(InputError, match="not finite"):  # it would pass if the first attempt had cached them
        fill_cache(recipe)
    assert fill_cache(recipe, "cache.vae_dtype=float32")["encoded"]["latents"] == 2


def test_those_that_an_earlier_release_cached_are_pointed_out(recipe, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.setattr(Encoders, "non_finite", lambda *_: None)
        fill_cache(recipe)
    with pytest.raises(KinoloomError, match="non-finite loss"):
        train(recipe, "train.steps=20")
    assert capsys.readouterr().err.count("computing in float16") == 1
