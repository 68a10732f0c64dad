"""`kinoloom cache`"""

from typing import TYPE_CHECKING, Literal

from kinoloom.app.commands.common import Dtype, family_of, ranks_of, steering_of
from kinoloom.app.recipe import Recipe, RecipeLike, load_recipe
from kinoloom.app.results import CacheCounts, FillCacheResult
from kinoloom.app.runs.cache_users import remember
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.ignoring import ignoring_changes
from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine
from kinoloom.core.parts import JobPart
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.families.base import Family
from kinoloom.io.console import count, say
from kinoloom.io.storage import outlasting_outages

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
    part: str | None = None,
) -> FillCacheResult:
    """Encode the latents and text embeddings that are not yet cached, and count those encoded and reused.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        only: Encode only these, without loading the other encoders.
        device: Where to encode, such as cpu or cuda:1. By default a GPU, if there is one.
        dtype: The encoders' precision. It is short for cache.dtype, so training must use the same.
        batch_size: The batch size of encoders that support one. Above 1, results differ by rounding.
        part: Encode only share I of N, given as I/N with I from 1, in a job that needs none of the others.
    """
    if batch_size < 1:
        raise InputError(f"--batch-size is {batch_size}; give 1 or more.")
    share = JobPart.parse(part)
    settings = ignoring_changes(load_recipe(recipe, [*overrides, *([f"cache.dtype={dtype}"] if dtype else [])]))
    family = family_of(settings)
    with outlasting_outages(settings.train.outage_minutes), ranks_of(settings) as ranks:
        timeline = steering_of(settings, family, ranks).timeline()
        draws = timeline.draws_of(timeline.largest)

        from kinoloom.engine.cache.fill import KINDS, FillCounts, fill
        from kinoloom.engine.cache.long_prompts import warn_of_cut_captions
        from kinoloom.engine.forecast.refusal import refuse_what_cannot_fit

        if only != "text":
            machine = Machine.of(_usable_device(device))
            settled = settle(settings, family, draws, machine, only=only)
            ranks.on_rank0(lambda: refuse_what_cannot_fit(*settled, draws, machine, ranks.size, ["cache"]))
        cache = settled_cache(settings, family, draws, device, ranks, only)
        if only != "latents":
            ranks.on_rank0(lambda: warn_of_cut_captions(draws.corpus, family))
        counts = FillCounts()
        for stage in timeline.ahead:
            filled = fill(cache, timeline.draws_of(stage), ranks, [only] if only else KINDS, batch_size, share)
            counts = FillCounts(
                counts.encoded + filled.encoded, counts.reused + filled.reused, counts.damaged + filled.damaged
            )
    if dtype:
        say(f'Only runs that encode in the same precision use these entries; set cache.dtype = "{cache.keys.dtype}".')
    return {
        "encoded": CacheCounts(latents=counts.encoded["latents"], text=counts.encoded["text"]),
        "reused": CacheCounts(latents=counts.reused["latents"], text=counts.reused["text"]),
        "auxiliary": {"encoded": counts.encoded["auxiliary"], "reused": counts.reused["auxiliary"]},
        "damaged": counts.damaged,
    }


def settled_cache(
    recipe: Recipe, family: Family, draws: Draws, device: str | None, ranks: Ranks, only: Part | None = None
) -> "Cache":
    """Open a recipe's cache for filling, with the VAE tile and precisions that training will use too."""
    settled, family = settle(recipe, family, draws, Machine.of(_usable_device(device)), ranks, note=True, only=only)
    ranks.on_rank0(lambda: remember(settled))
    return open_cache(settled, family, device)


def open_cache(recipe: Recipe, family: Family, device: str | None = None) -> "Cache":
    """Open a recipe's cache, even if its `cache.mode` turns caching off in training."""
    from kinoloom.engine.cache.cache import Cache

    return Cache(family, recipe.cache.replace(mode="ahead"), _usable_device(device))


def _usable_device(device: str | None) -> "torch.device":
    """The device that `--device` names, or the default one, once a tensor has been made on it."""
    import torch

    from kinoloom.engine.parallel.world import default_device

    try:
        chosen = torch.device(device) if device else default_device()
        torch.zeros(1, device=chosen).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # which it is depends on how torch was built
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"--device {device} cannot be used ({cause}); name one that is here, such as cpu.") from error
    return chosen


def show(result: FillCacheResult) -> str:
    verbs: tuple[Literal["encoded", "reused"], ...] = ("encoded", "reused")
    return "\n".join(
        f"{verb.capitalize()} {count(result[verb]['latents'], 'window')}, {count(result[verb]['text'], 'prompt')} "
        f"and {result['auxiliary'][verb]:,} more for conditions and dropout"
        for verb in verbs
    )
