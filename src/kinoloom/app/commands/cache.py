"""`kinoloom cache`"""

from typing import TYPE_CHECKING, Literal

from kinoloom.app.commands.common import Dtype, draws_of, family_of, ranks_of
from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.results import CacheCounts, FillCacheResult
from kinoloom.app.runs.cache_users import remember
from kinoloom.app.runs.choices import settle
from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.families.base import Family
from kinoloom.io.console import count, say

if TYPE_CHECKING:
    import torch

    from kinoloom.engine.cache.cache import Cache

Part = Literal["latents", "text"]


def fill_cache(
    recipe: RecipeLike,
    *overrides: str,
    only: Part | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    batch_size: int = 1,
) -> FillCacheResult:
    """Encode what the cache lacks. Returns how many windows and distinct prompts were encoded and reused.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        only: Do just these, which needs no other encoder's weights.
        device: Where to encode, such as cpu or cuda:1. By default a GPU, if there is one.
        dtype: What encoders compute in. It is short for cache.dtype, so training must be given the same.
        batch_size: Items that an encoder takes at once, if it can. Results then differ by rounding.
    """
    if batch_size < 1:
        raise InputError(f"--batch-size is {batch_size}; give 1 or more.")
    settings = load_recipe(recipe, [*overrides, *([f"cache.dtype={dtype}"] if dtype else [])])
    family = family_of(settings)
    with ranks_of() as ranks:
        draws = draws_of(settings, family, ranks)

        from kinoloom.engine.cache.fill import KINDS, fill
        from kinoloom.engine.forecast.refusal import refuse_what_cannot_fit

        if only != "text":
            machine = Machine.of(_usable(device))
            settled = settle(settings, family, draws, machine, only=only)
            ranks.on_rank0(lambda: refuse_what_cannot_fit(*settled, draws, machine, ranks.size, ["cache"]))
        cache = settled_cache(settings, family, draws, device, ranks, only)
        tally = fill(cache, draws, ranks, [only] if only else KINDS, batch_size)
    if dtype:
        say(f'These entries serve runs whose encoders compute alike; cache.dtype = "{cache.keys.dtype}" makes sure.')
    return {
        "encoded": CacheCounts(latents=tally.encoded["latents"], text=tally.encoded["text"]),
        "reused": CacheCounts(latents=tally.reused["latents"], text=tally.reused["text"]),
        "auxiliary": {"encoded": tally.encoded["auxiliary"], "reused": tally.reused["auxiliary"]},
        "damaged": tally.damaged,
    }


def settled_cache(
    recipe: Recipe, family: Family, draws: Draws, device: str | None, ranks: Ranks, only: Part | None = None
) -> "Cache":
    """The cache to fill for a recipe, with the tile and precisions that training will use too."""
    settled, family = settle(recipe, family, draws, Machine.of(_usable(device)), ranks, note=True, only=only)
    ranks.on_rank0(lambda: remember(settled))
    return open_cache(settled, family, device)


def open_cache(recipe: Recipe, family: Family, device: str | None = None) -> "Cache":
    """A recipe's cache, whatever its `mode` says of training."""
    from kinoloom.engine.cache.cache import Cache

    return Cache(family, recipe.cache.replace(mode="ahead"), _usable(device))


def _usable(device: str | None) -> "torch.device":
    import torch

    from kinoloom.engine.parallel.world import default_device

    try:
        place = torch.device(device) if device else default_device()
        torch.zeros(1, device=place).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # which it is depends on how torch was built
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"--device {device} cannot be used ({cause}); name one that is here, such as cpu.") from error
    return place


def show(result: FillCacheResult) -> str:
    verbs: tuple[Literal["encoded", "reused"], ...] = ("encoded", "reused")
    return "\n".join(
        f"{verb.capitalize()} {count(result[verb]['latents'], 'window')}, {count(result[verb]['text'], 'prompt')} "
        f"and {result['auxiliary'][verb]:,} more for conditions and dropout"
        for verb in verbs
    )
