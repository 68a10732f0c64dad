"""Filling a cache in independent parts, and filling a large one."""

import shutil

import pytest

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.engine.cache import fill
from kinoloom.engine.cache.cache import Cache
from tests.engine.parallel.ranks import on_ranks
from tests.support import write_clip, write_clips, write_recipe


@pytest.fixture
def recipe(tmp_path):
    clips = write_clips(tmp_path / "clips", 5)
    write_clip(clips / "long.mp4", 7, "a long take", frames=45)
    shutil.copy(clips / "0.mp4", clips / "copy.mp4")
    return write_recipe(tmp_path, clips, data={"tasks": {"t2v": 1, "i2v": 1}})


def entries(recipe, folder):
    return sorted(path.name for path in (recipe.parent / folder).rglob("*.safetensors"))


def test_parts_that_are_killed_and_repeated_fill_the_same_cache(recipe, monkeypatch):
    whole = kinoloom.fill_cache(recipe, "cache.path=whole")
    monkeypatch.setattr(fill, "_PIECE_WINDOWS", 2)
    keep = Cache.keep

    def die_after_one(*arguments):
        keep(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Cache, "keep", die_after_one)
        kinoloom.fill_cache(recipe, "cache.path=parts", part="2/3", only="latents")
    parts = [kinoloom.fill_cache(recipe, "cache.path=parts", part=f"{number}/3") for number in (3, 1, 2, 1)]
    *encoded, again = (each["encoded"]["latents"] for each in parts)
    assert (min(encoded) >= 2, sum(encoded) + 1, again) == (True, whole["encoded"]["latents"], 0)
    assert entries(recipe, "parts") == entries(recipe, "whole")
    assert kinoloom.fill_cache(recipe, "cache.path=parts", part="99/99")["reused"] == {"latents": 0, "text": 0}
    with pytest.raises(InputError, match="I from 1 to N"):
        kinoloom.fill_cache(recipe, part="0/3")


def test_a_large_set_is_encoded_before_all_of_it_is_checked(recipe, monkeypatch):
    whole, stored, check = kinoloom.fill_cache(recipe, "cache.path=whole"), [], fill._check
    monkeypatch.setattr(fill, "_FIRST_PIECES", 2)
    monkeypatch.setattr(fill, "_check", lambda *given: stored.append(len(entries(recipe, "large"))) or check(*given))
    assert kinoloom.fill_cache(recipe, "cache.path=large") == whole
    assert stored[0] == 0 < stored[1]
    assert entries(recipe, "large") == entries(recipe, "whole")


def fill_as_if_large(recipe, expected):
    fill._FIRST_PIECES = 2
    assert kinoloom.fill_cache(recipe, "cache.path=large") == expected


@pytest.mark.slow
def test_ranks_share_the_checking_of_a_large_set(recipe):
    on_ranks(2, fill_as_if_large, recipe, kinoloom.fill_cache(recipe, "cache.path=whole"))
    assert entries(recipe, "large") == entries(recipe, "whole")
