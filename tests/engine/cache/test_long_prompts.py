from importlib import import_module

import pytest
import torch

import kinoloom
from kinoloom.app.commands.common import family_of, open_corpus
from kinoloom.app.recipe import load_recipe
from kinoloom.data.specs import VideoSpec
from kinoloom.engine.cache import long_prompts
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.families import FAMILIES
from tests.support import write_clip, write_recipe

LONG = "a red kite climbs " * 400


@pytest.fixture
def recipe(tmp_path):
    for number, caption in enumerate([LONG + "zephyr", "a kite", LONG * 2, "a kite " * 30]):
        write_clip(tmp_path / f"clips/{number}.mp4", number, caption)
    return write_recipe(tmp_path, "clips", data={"trigger": "zephyr"}, train={"steps": 1})


@pytest.mark.parametrize("command", [kinoloom.fill_cache, kinoloom.train])
def test_the_captions_that_are_cut_are_counted(recipe, command, capsys):
    command(recipe)
    told = capsys.readouterr().err
    assert "reads 128 tokens of a prompt, which cuts 2 captions of 4" in told
    assert "2.mp4, with 3,202" in told


def test_of_very_many_captions_a_sample_is_counted(recipe, monkeypatch, capsys):
    monkeypatch.setattr(long_prompts, "_MOST_COUNTED", 2)
    long_prompts.warn_of_cut_captions(open_corpus(recipe), family_of(load_recipe(recipe)))
    assert "cuts about 2 captions of 4" in capsys.readouterr().err


def test_a_trigger_that_would_be_cut_off_is_also_put_first(recipe):
    assert kinoloom.scan(recipe)["clips"][0]["caption"] == f"zephyr, {LONG}zephyr"


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES.names())
def test_a_family_reads_the_end_of_a_prompt_within_its_limit_and_not_beyond(name, tmp_path):
    model = import_module(f"tests.miniatures.{name}").make(tmp_path / "model")
    family = family_of(load_recipe(write_recipe(tmp_path, "clips", model=model)))
    limit, encoders = family.prompt_limit(), Encoders(family, torch.device("cpu"), torch.float32)

    def encoded(prompt):
        [request] = family.prompt_requests(VideoSpec("t2v", (32, 32), 5, 16, (prompt,)), 0)
        embeddings = encoders.encode(request)
        return embeddings["text" if "text" in embeddings else "video_text"][: limit.tokens]

    fitting = next(words for words in range(2000) if limit.count("a " * (words + 1) + "red") > limit.tokens)
    for words, is_read in ((fitting - 3, True), (fitting + 5, False)):
        assert torch.equal(encoded("a " * words + "red"), encoded("a " * words + "dog")) != is_read
