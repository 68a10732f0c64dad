"""`kinoloom cache export` and `kinoloom cache import`"""

from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.app.commands.cache import Part, settled_cache
from kinoloom.app.commands.common import Dtype, draws_of, family_of, name_of
from kinoloom.app.recipe import RecipeLike, load_recipe
from kinoloom.app.results import CopyCacheResult
from kinoloom.core.errors import InputError
from kinoloom.core.workers import Ranks
from kinoloom.io.console import count, warn

if TYPE_CHECKING:
    from kinoloom.tools.compat.musubi_cache import CopyCounts

_FILES_SHOWN = 10


def export_cache(
    recipe: RecipeLike,
    folder: str | Path,
    *overrides: str,
    only: Part | None = None,
    dtype: Dtype = "float32",
    device: str | None = None,
) -> CopyCacheResult:
    """Write musubi-tuner's cache files, first encoding whatever is not yet cached.

    Args:
        recipe: A TOML file.
        folder: Where to write them. Several data sets go to its subfolders 0, 1 and so on.
        overrides: Changes to the recipe, as key=value.
        only: Write only these.
        dtype: The dtype of the stored tensors.
        device: Where to encode, such as cpu or cuda:1. By default a GPU, if there is one.
    """
    settings = load_recipe(recipe, overrides)
    family = family_of(settings)
    draws = draws_of(settings, family, Ranks())

    import torch

    from kinoloom.engine.cache.fill import KINDS, fill
    from kinoloom.tools.compat.musubi_cache import CopyCounts, files_of, write_files
    from kinoloom.tools.compat.musubi_tensors import model_of

    model, counts = model_of(family), CopyCounts()
    cache = settled_cache(settings, family, draws, device, Ranks(), only)
    sets = [[file for file in files_of(source, model) if only in (None, file.kind)] for source in draws.sources]
    fill(cache, draws, Ranks(), [only] if only else KINDS)
    for number, files in enumerate(sets):
        destination = Path(folder, str(number) if len(sets) > 1 else "")
        write_files(files, destination, model, cache, getattr(torch, dtype), counts)
    return _result(counts)


def import_cache(recipe: RecipeLike, folder: str | Path, *overrides: str, only: Part | None = None) -> CopyCacheResult:
    """Read musubi-tuner's cache files. Only a recipe that sets cache.imported = true will use them.

    Args:
        recipe: A TOML file.
        folder: A cache_directory of musubi's, or what `kinoloom cache export` wrote.
        overrides: Changes to the recipe, as key=value.
        only: Read only these.
    """
    asked = load_recipe(recipe, overrides)
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder; name the cache_directory that musubi-tuner wrote to.")
    settings = asked.replace(cache=asked.cache.replace(imported=True))
    family = family_of(settings)
    draws = draws_of(settings, family, Ranks())

    from kinoloom.tools.compat.musubi_cache import CopyCounts, files_of, read_files
    from kinoloom.tools.compat.musubi_tensors import model_of

    model, counts = model_of(family), CopyCounts()
    cache = settled_cache(settings, family, draws, None, Ranks(), only)
    for number, source in enumerate(draws.sources):
        subfolder = Path(folder, str(number))
        files = [file for file in files_of(source, model) if only in (None, file.kind)]
        read_files(
            files, subfolder if len(draws.sources) > 1 and subfolder.is_dir() else Path(folder), model, cache, counts
        )
    if not counts.done:
        first = "".join(counts.left_out[:1])
        raise InputError(
            f"No file in {folder} fits {name_of(recipe)}; match musubi's sizes, lengths and windows. {first}"
        )
    if model.caution and counts.done["text"]:
        warn(model.caution)
    if not asked.cache.imported:
        warn("Nothing proves what encoded these files. To train on them, set cache.imported = true.")
    return _result(counts)


def _result(counts: "CopyCounts") -> CopyCacheResult:
    return {"latents": counts.done["latents"], "text": counts.done["text"], "left_out": counts.left_out}


def show(result: CopyCacheResult) -> str:
    done = f"Copied {count(result['latents'], 'window')} and {count(result['text'], 'caption')}"
    return "\n  ".join(
        [f"{done}, and left out {count(len(result['left_out']), 'file')}", *result["left_out"][:_FILES_SHOWN]]
    )
