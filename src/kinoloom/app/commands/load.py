"""`kinoloom.load_recipe`, which takes its overrides as the commands do."""

from kinoloom.app import recipe as recipes
from kinoloom.app.recipe import Recipe, RecipeLike


def load_recipe(recipe: RecipeLike, *overrides: str) -> Recipe:
    """Check a recipe, and return it as an immutable `Recipe` with its defaults filled in and its paths absolute.

    Args:
        recipe: A TOML file, a dict with the same tables and keys, or a `Recipe`. It is not modified.
        overrides: Changes to the recipe, as key=value.
    """
    return recipes.load_recipe(recipe, overrides)
