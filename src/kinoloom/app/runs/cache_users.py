"""The recipes that have used a cache, kept in it so that pruning for one spares the others."""

from contextlib import suppress
from pathlib import Path

from kinoloom.app.recipe import Recipe
from kinoloom.core.files import digest, write_text
from kinoloom.io.storage import redact


def remember(recipe: Recipe) -> None:
    """Note a recipe, with the tile that was chosen for it: its run may move, or be deleted."""
    if tile := recipe.model.tile:
        recipe = recipe.replace(model=recipe.model.replace(vae_tile=tile))
    with suppress(OSError):  # a cache that cannot be written still serves, and cannot be pruned either
        write_text(note_of(recipe), redact(recipe.to_toml()))


def note_of(recipe: Recipe) -> Path:
    """A recipe is known by its run folder, so an edited one takes the place of what it was."""
    return Path(recipe.cache.path, "recipes", f"{digest(recipe.output)}.toml")


def notes_beside(recipe: Recipe) -> list[Path]:
    return sorted(note_of(recipe).parent.glob("*.toml"))
