"""The recipes that have used a cache, kept in it so that pruning for one spares the others."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.core.files import digest
from kinoloom.core.settings import is_url
from kinoloom.io import storage


def remember(recipe: Recipe) -> None:
    """Note a recipe, with the tile that was chosen for it: its run may move, or be deleted."""
    if tile := recipe.model.tile:
        recipe = recipe.replace(model=recipe.model.replace(vae_tile=tile))
    with suppress(OSError, storage.DeniedError):  # a cache that cannot be written still serves, and cannot be pruned
        storage.put_text(note_of(recipe), storage.redact(recipe.to_toml()))


def note_of(recipe: Recipe) -> str:
    """A recipe is known by its run folder, so an edited one takes the place of what it was."""
    return recipe.cache.place("recipes", f"{digest(recipe.output)}.toml")


def notes_beside(recipe: Recipe) -> list[str]:
    names = storage.names_in(recipe.cache.place("recipes"))
    return [recipe.cache.place("recipes", name) for name in sorted(names) if name.endswith(".toml")]


def noted_recipe(note: str) -> Recipe:
    if not is_url(note):
        return load_recipe(note)
    with TemporaryDirectory() as folder:
        storage.download(note, copy := Path(folder, note.rpartition("/")[2]))
        return load_recipe(copy)
