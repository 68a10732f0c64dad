"""Opening the model under a recipe as its run first found it."""

from dataclasses import replace

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.defaults import begun_run, model_origin
from kinoloom.core.errors import InputError
from kinoloom.engine.checkpoint.run import Run
from kinoloom.families import open_family
from kinoloom.families.base import Family, ModelSettings


def base_model(recipe: Recipe) -> ModelSettings:
    """The model under a recipe. Where `model.path` is an earlier run, that is the earlier run's own base."""
    model, own = recipe.model, Run.at(recipe.output)
    earlier = Run.holding(model.path)
    if earlier:
        base = earlier.model
    elif own.lost_parent(model.path):
        base = own.model  # the earlier run is gone, but this one has kept its weights
    else:
        return model
    if base["family"] != model.family:
        raise InputError(f"model.path {model.path} is a run of {base['family']}; set model.family to that.")
    given = {name: value for name, value in model.explicit().items() if name != "path"}
    return type(model).parse(base | given).with_defaults(model.unset())


def open_model(recipe: Recipe) -> Family:
    """The recipe's family. It resolves its files as the run did, or as the run that a new one starts from."""
    if run := begun_run(recipe):
        return reopen(base_model(recipe), run)
    origin = model_origin(recipe)
    return open_family(base_model(recipe), origin.record.get("sources", {}) if origin else None)


def reopen(model: ModelSettings, run: Run) -> Family:
    """The family of a run that has begun, with its Hub commits, and the size, length and rate that it fell back on."""
    family = open_family(model, run.record.get("sources", {}))
    if kept := run.record.get("defaults", {}).get("geometry"):
        family.geometry = replace(family.geometry, **kept | {"resolution": tuple(kept["resolution"])})
    return family
