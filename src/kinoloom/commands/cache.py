"""`kinoloom cache`"""

from pathlib import Path
from typing import Any, Literal

from kinoloom.commands.common import family_of, scan_recipe, team_of
from kinoloom.console import count
from kinoloom.data.draws import Draws
from kinoloom.recipe import load_recipe


def fill_cache(recipe: str | Path, *overrides: str, only: Literal["latents", "text"] | None = None) -> dict[str, Any]:
    """Encode what the cache lacks. Returns how many windows and distinct prompts were encoded and reused.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        only: Do just these, which needs no other encoder's weights.
    """
    settings = load_recipe(recipe, overrides)
    family = family_of(settings)
    with team_of() as team:
        draws = Draws(scan_recipe(settings, family, team), settings.train, settings.seed)

        from kinoloom.cache.cache import Cache
        from kinoloom.cache.fill import fill
        from kinoloom.parallel.world import default_device

        store = Cache(family, settings.cache.replace(mode="ahead"), default_device())
        tally = fill(store, draws, team, [only] if only else ["latents", "text", "auxiliary"])
    counts = {"encoded": tally.encoded, "reused": tally.reused}
    result: dict[str, Any] = {verb: {kind: each[kind] for kind in ("latents", "text")} for verb, each in counts.items()}
    return result | {"auxiliary": {verb: each["auxiliary"] for verb, each in counts.items()}, "damaged": tally.damaged}


def show(result: dict[str, Any]) -> str:
    return "\n".join(
        f"{verb.capitalize()} {count(result[verb]['latents'], 'window')}, {count(result[verb]['text'], 'prompt')} "
        f"and {result['auxiliary'][verb]:,} more for conditions and dropout"
        for verb in ("encoded", "reused")
    )
