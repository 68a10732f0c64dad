"""Flipping, a source's own caption dropout, and the prompts of regularisation and output preservation."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.data.decode import decode
from kinoloom.data.index.captions import without_trigger
from kinoloom.data.plan.examples import draw_example, every_example
from kinoloom.data.settings import DataSettings
from tests.data.plan.test_order import draws_of
from tests.support import write_clip, write_manifest


def slices_of(example):
    return [*example.targets, *example.masks, *(each for given in example.spec.conditions for each in given.slices)]


@pytest.mark.parametrize("task", ["i2v", "tiv2v", "control"])
def test_inputs_and_masks_flip_with_the_picture(tmp_path, task):
    rows = write_manifest(tmp_path, 1)
    more = '{"mask": "0-source.mp4", "first_frame": "0-subject.png", '
    rows.write_text(rows.read_text().replace("{", more, 1))
    data = {"source": str(rows), "tasks": {task: 1}, "flip": True}
    draws = draws_of(tmp_path, data)
    plain, flipped = map(slices_of, every_example(draws.sources[0], draws.plan.at(1)[1][0], task))
    assert len(plain) >= 3
    for before, after in zip(decode(plain), decode(flipped), strict=True):
        assert np.array_equal(after, before[:, :, ::-1]) and not np.array_equal(after, before)
    assert [each.identity() for each in flipped] == [[*each.identity(), "flip"] for each in plain]


def test_half_the_draws_flip_and_nothing_else_about_them_changes(tmp_path):
    write_clip(tmp_path / "a.mp4", 0, "a", frames=20)
    plain, flipping = (draws_of(tmp_path, {"flip": flip, "windows": "random"}) for flip in (False, True))
    pairs = [(plain.at(step, 0), flipping.at(step, 0)) for step in range(1, 101)]
    assert 35 < sum(draw.example.targets[0].flip for _, draw in pairs) < 65
    for before, after in pairs:
        assert (before.sigma, before.key, before.example.spec) == (after.sigma, after.key, after.example.spec)
        assert before.example.targets[0].identity() == [x for x in after.example.targets[0].identity() if x != "flip"]
    evaluated = partial(draw_example, flipping.sources[0], flipping.plan.at(1)[1][0], "t2v")
    assert not any(evaluated(partial(rng.generator, seed)).targets[0].flip for seed in range(20))


def test_a_rig_cannot_flip():
    with pytest.raises(InputError, match="flip would show a rig's left cameras"):
        DataSettings.checked({"source": "rig", "rig": "driving7", "flip": True}, "The recipe")


@pytest.mark.parametrize(
    ("data", "shares"),
    [
        ({}, {"ohwx, a dog": 0.9, "": 0.1}),
        ({"caption_dropout": 0.0}, {"ohwx, a dog": 1}),
        ({"caption_dropout": 0.5}, {"ohwx, a dog": 0.5, "": 0.5}),
        ({"caption_dropout": 0.5, "dropout_keeps_trigger": True}, {"ohwx, a dog": 0.5, "ohwx": 0.5}),
        ({"dropout_keeps_trigger": True, "regularisation": True}, {"a dog": 0.9, "": 0.1}),
    ],
)
def test_a_source_has_its_own_caption_dropout_which_can_keep_the_trigger(tmp_path, data, shares):
    write_clip(tmp_path / "a.mp4", 0, "a dog")
    draws = draws_of(tmp_path, {"trigger": "ohwx"} | data, caption_dropout=0.1)
    prompts = Counter(draws.at(step, 0).example.spec.captions[0] for step in range(1, 301))
    assert {prompt: times / 300 for prompt, times in prompts.items()} == pytest.approx(shares, abs=0.07)
    (example,) = every_example(draws.sources[0], draws.plan.at(1)[1][0], "t2v")
    assert {spec.captions[0] for spec in draws.settings.variants(example, draws.sources[0])} == shares.keys()


def test_a_regularisation_source_has_no_trigger_even_where_its_caption_asks_for_it(tmp_path):
    write_clip(tmp_path / "a.mp4", 0, "a photo of [trigger] dog")
    data = {"trigger": "ohwx", "regularisation": True, "loss_weight": 0.5}
    draw = draws_of(tmp_path, data, caption_dropout=0, output_preservation=1).at(1, 0)
    assert (draw.example.spec.captions, draw.loss_weight, draw.untriggered) == (("a photo of dog",), 0.5, None)


def test_preservation_keeps_the_caption_that_dropout_takes(tmp_path):
    write_clip(tmp_path / "a.mp4", 0, "[trigger] runs")
    train = {"caption_dropout": 1, "output_preservation": 1, "preservation_class": "a dog"}
    draw = draws_of(tmp_path, {"trigger": "ohwx"}, **train).at(1, 0)
    assert (draw.example.spec.captions, draw.untriggered.captions) == (("",), ("a dog runs",))


@pytest.mark.parametrize(
    ("prompt", "left"),
    [
        ("ohwx, a dog", "a dog"),
        ("ohwx", ""),
        ("a photo of ohwx dog", "a photo of dog"),
        ("a dog, ohwx, outdoors", "a dog, outdoors"),
        ("a dog, ohwx", "a dog"),
        ("a dog named ohwx, running", "a dog named, running"),
        ("ohwx meets ohwxy and OHWX.", "meets ohwxy and OHWX."),
    ],
)
def test_a_prompt_loses_its_trigger_and_nothing_else(prompt, left):
    assert without_trigger(prompt, "ohwx") == left
