"""`kinoloom cache verify`"""

from kinoloom.app.commands.cache_list import open_store
from kinoloom.app.recipe import RecipeLike
from kinoloom.app.results import VerifyCacheResult
from kinoloom.core.errors import KinoloomError
from kinoloom.io.console import count, progress

_FILES_SHOWN = 10


def verify_cache(recipe: RecipeLike, *overrides: str, remove: bool = False) -> VerifyCacheResult:
    """Check every entry against its checksum. It fails if one is damaged and is left in place.

    Args:
        recipe: A TOML file, or the folder or URL that its cache.path names.
        overrides: Changes to the recipe, as key=value.
        remove: Delete damaged entries, so that `kinoloom cache` encodes them again.
    """
    store = open_store(recipe, overrides)
    keys, damaged = list(store), []
    with progress("Verifying", len(keys)) as advance:
        for key in keys:
            if store.read_stored(key) is None:
                damaged.append(key)
            advance()
    if damaged and not remove:
        raise KinoloomError(
            f"The cache has {count(len(damaged), 'damaged file')} among {len(keys):,}. Training never uses those; "
            "add --remove to delete them.\n  " + "\n  ".join(map(store.place, damaged[:_FILES_SHOWN]))
        )
    for key in damaged:
        store.remove(key)
    return {"sound": len(keys) - len(damaged), "removed": damaged}


def show(result: VerifyCacheResult) -> str:
    return f"Found {count(result['sound'], 'intact file')}, and removed {count(len(result['removed']), 'damaged one')}"
