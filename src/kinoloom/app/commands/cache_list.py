"""`kinoloom cache list`"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.results import CacheEntry, ListCacheResult
from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.engine.cache.store import Store
from kinoloom.io.console import byte_size, count

_KEY_SHOWN = 12


def list_cache(recipe: RecipeLike, *overrides: str) -> ListCacheResult:
    """List a cache's entries, each with the clip or prompt that it was first encoded from.

    Args:
        recipe: A TOML file, or the folder or URL that its cache.path names.
        overrides: Changes to the recipe, as key=value.
    """
    store = open_store(recipe, overrides)
    entries = []
    for key in store:
        about = {name: value for name, value in (store.about(key) or {}).items() if name not in ("crc32", "format")}
        entries.append(cast(CacheEntry, {"key": key, "bytes": store.size(key), "encoder": "damaged"} | about))
    entries.sort(key=lambda entry: [str(entry.get(name, "")) for name in ("encoder", "file", "text")])
    return {"folder": store.location, "entries": entries}


def open_store(target: RecipeLike, overrides: Sequence[str]) -> Store:
    """The store of a recipe's cache, or of a cache folder that is named directly."""
    if isinstance(target, str) and is_url(target) and not overrides:
        return CacheSettings.checked({"path": target}, target).store()
    if isinstance(target, Recipe | Mapping) or not Path(target).is_dir():
        return load_recipe(target, overrides).cache.store()
    if overrides or not Store.under(Path(target)).folder.is_dir():
        raise InputError(f"{target} is a folder, but not a cache, or has overrides; name a recipe, or .kinoloom alone.")
    return Store.under(Path(target))


def show(result: ListCacheResult) -> str:
    lines, sizes = [], Counter[str]()
    for entry in result["entries"]:
        made_from = "{file}, frames {frames} at {size}  ".format_map(entry) if "frames" in entry else ""
        if "seconds" in entry:
            made_from = "{file}, sound of {seconds} s  ".format_map(entry)
        text = repr(entry["text"][:60]) if entry.get("text") else ""
        size = byte_size(entry["bytes"])
        lines.append(f"{entry['key'][:_KEY_SHOWN]}  {entry['encoder']:<7} {size:>9}  {made_from}{text}".rstrip())
        sizes[entry["encoder"]] += entry["bytes"]
    parts = "".join(f", {byte_size(size)} of {encoder}" for encoder, size in sizes.items())
    return "\n".join([*lines, f"{result['folder']}: {count(len(lines), 'file')}{parts}"])
