"""Other trainers' names for keys get the right hint, and choices ignore case."""

import pytest

from kinoloom import InputError
from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.families import FAMILIES
from kinoloom.tools.compat.trainers import their_names

RECIPE = {"model": {"family": "wan", "path": "a/b"}, "data": [{"source": "clips"}]}


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("train.lr", "train.learning_rate"),
        ("lora.dim", "lora.rank"),
        ("train.network_dim", "lora.rank"),
        ("blocks_to_swap", "train.swap_blocks"),
        ("train.blocks_to_swap", "train.swap_blocks"),
        ("data.is_reg", "data.regularisation"),
        ("data.regularization", "data.regularisation"),
        ("data.num_repeats", "data.repeats"),
        ("data.batch_size", "train.batch"),
        ("lora.type", "lora.method"),
        ("model.t5", "model.text_encoder"),
        ("network.linear", "lora"),
        ("train.seed", "seed"),
        ("train.trains", "model.trains"),
        ("train.Learning-Rate", "learning_rate"),
        ("lora.rnak", "rank"),
        ("train.min_snr_gamma", None),
        ("train.noise_offset", None),
        ("lora.conv_alpha", None),
        ("data.keep_tokens", None),
        ("data.type", None),
    ],
)
def test_a_key_gets_the_right_hint_or_none(key, meant):
    with pytest.raises(InputError) as raised:
        load_recipe(RECIPE, [f"{key}=1"])
    assert str(raised.value).endswith(f"did you mean {meant}?" if meant else "remove it.")


def test_every_hint_is_a_key():
    tables = [*Recipe.tables().items(), *(("model", FAMILIES[name].settings_type) for name in FAMILIES.names())]
    keys = {*Recipe.model_fields, *(f"{name}.{key}" for name, table in tables for key in table.model_fields)}
    assert {key for each in their_names().values() for key in each} <= keys


def test_choices_ignore_case_and_text_does_not():
    given = ["model.family=Wan", "model.trains=HIGH", "train.optimizer=AdamW8bit", "lora.method=LoKr"]
    recipe = load_recipe(RECIPE, [*given, "data.windows=Head", "data.fit=Pad", "data.trigger=Pad"])
    assert (recipe.model.family, recipe.model.trains) == ("wan", "high")
    assert (recipe.train.optimizer, recipe.lora.method) == ("adamw8bit", "lokr")
    assert (recipe.data[0].windows, recipe.data[0].fit, recipe.data[0].trigger) == ("head", "pad", "Pad")


def test_a_release_as_the_family_is_told_its_family():
    with pytest.raises(InputError, match="did you mean wan"):
        load_recipe(RECIPE, ["model.family=wan2.2"])
