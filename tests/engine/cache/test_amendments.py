"""What the first release cached of a file that it misread is encoded again, and nothing else is."""

import sys
from dataclasses import replace

import pytest

from kinoloom import fill_cache, pack, train
from kinoloom.data.formats.shards import writer
from kinoloom.data.index import streams
from kinoloom.data.index.scanner import cache
from kinoloom.io.media import images, video
from tests.io.media.charts import HLG, write_chart, write_cropped
from tests.io.media.theora import write_theora
from tests.support import frames_of, metrics, write_clips, write_recipe

only_forks = pytest.mark.skipif(sys.platform != "linux", reason="the patches reach workers only by a fork")


@pytest.fixture
def clips(tmp_path):
    folder = write_clips(tmp_path / "clips", 2)
    write_chart(folder / "hdr.mov", HLG, frames=9)
    write_cropped(folder / "cropped.mov", list(frames_of(7, size=(64, 32))), 16, 0, 16, 0)
    write_theora(folder / "repeats.ogv", [170] * 4 + [200] * 4 + [230] * 5)
    return folder


def recipe_of(folder, source, **data):
    return write_recipe(folder, source, data={"default_caption": "a clip"} | data, model={"blocks": 1, "heads": 1})


@pytest.fixture
def first_release(monkeypatch):
    """Until `monkeypatch` is undone, scans and packed shards are as the first release made them."""
    for module in cache, writer:
        monkeypatch.setattr(module, "READERS_VERSION", 1)
    find_layout = video.find_layout
    monkeypatch.setattr(video, "find_layout", lambda *opened: replace(find_layout(*opened), with_repeats=None))
    monkeypatch.setattr(video, "find_aperture", lambda *_: None)
    for reader in video.Video, images.ImageFile:
        monkeypatch.setattr(reader, "amendments", lambda self: ())
    return monkeypatch


@only_forks
def test_only_misread_files_are_encoded_again_and_none_is_hashed(clips, tmp_path, first_release, capsys):
    recipe = recipe_of(tmp_path, "clips")
    assert fill_cache(recipe)["encoded"]["latents"] == 5
    first_release.undo()
    capsys.readouterr()

    first_release.setattr(streams, "digest_file", None)
    result = fill_cache(recipe)
    assert (result["encoded"], result["reused"]["latents"]) == ({"latents": 3, "text": 0}, 2)
    said = capsys.readouterr().err
    assert "such as hdr.mov: HDR came out too dark, or was not tone-mapped. Just their cache entries are" in said
    assert "gives other frames for 1 file, such as" in said
    assert "cropped.mov. Before, the border" in said and "repeats.ogv. Before, Theora's repeated frames" in said
    assert fill_cache(recipe)["encoded"]["latents"] == 0 and "misread" not in capsys.readouterr().err


@only_forks
def test_a_run_that_has_begun_keeps_its_draws(clips, tmp_path, first_release, capsys):
    recipe = recipe_of(tmp_path, "clips", edition=1, fps="source", frames=[1])
    unbroken = metrics(train(recipe, "train.steps=8", f"output={tmp_path / 'unbroken'}"), "samples")
    train(recipe, "train.steps=1")
    first_release.undo()
    capsys.readouterr()

    assert metrics(train(recipe, "train.steps=8"), "samples") == unbroken
    said = capsys.readouterr().err
    assert "keeps the clips and captions that it began with" in said
    assert said.count("Just their cache entries are encoded again") == 3
    assert metrics(train(recipe, "train.steps=8", f"output={tmp_path / 'new'}"), "samples") != unbroken


def test_a_new_cache_hears_nothing_of_it(clips, tmp_path, capsys):
    assert fill_cache(recipe_of(tmp_path, "clips"))["encoded"]["latents"] == 5
    assert "misread" not in capsys.readouterr().err


@only_forks
def test_the_measures_in_an_earlier_packed_shard_are_not_believed(clips, tmp_path, first_release):
    pack(recipe_of(tmp_path, "clips"), tmp_path / "packed")
    assert fill_cache(recipe_of(tmp_path, "clips"))["encoded"]["latents"] == 5
    first_release.undo()
    assert fill_cache(recipe_of(tmp_path, "packed"))["encoded"]["latents"] == 3
