"""What a training method, such as Prodigy or output preservation, needs from the rest of its recipe."""

from kinoloom.app.recipe import Recipe
from kinoloom.core.errors import InputError
from kinoloom.io.console import warn

_LEAST_PRODIGY_RATE = 0.05


def check_methods(recipe: Recipe, ranks: int) -> None:
    """Refuse a recipe whose `[train]` table cannot work with its other tables, or on so many ranks."""
    train = recipe.train
    train.check(ranks)
    if train.output_preservation and not recipe.lora:
        raise InputError(
            "train.output_preservation compares a LoRA with its base, but this run trains all the weights; add a "
            "[lora] table, or use a source with regularisation = true instead."
        )
    if train.output_preservation and not any(table.trigger and not table.regularisation for table in recipe.data):
        raise InputError(
            "train.output_preservation holds the prediction without the trigger, but no source has one; set "
            "`trigger` in [[data]]."
        )
    if train.optimizer != "prodigy":
        return
    if (recipe.parallel.shard or ranks) > 1:
        raise InputError(
            "Prodigy estimates its rate from whole weights, but these ranks shard them; set parallel.shard = 1, or "
            "another train.optimizer."
        )
    if recipe.lora and recipe.lora.plus_ratio != 1:
        raise InputError("Prodigy has one rate for all of a LoRA's matrices; leave out lora.plus_ratio.")
    if train.learning_rate < _LEAST_PRODIGY_RATE:
        warn(
            f"train.learning_rate = {train.learning_rate:g} multiplies the rate that Prodigy finds, so little will be "
            "learnt; leave it out, which gives 1."
        )
