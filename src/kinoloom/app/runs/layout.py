"""How the ranks of `sample` and `eval` share the model and each video."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kinoloom.app.recipe import Recipe
from kinoloom.core.machine import Machine
from kinoloom.core.workers import world_size
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.sampling.settings import checked
from kinoloom.engine.sampling.shape import Shape
from kinoloom.families.base import Family
from kinoloom.io.console import say

if TYPE_CHECKING:
    from kinoloom.engine.parallel.world import World

_PATIENCE_MINUTES = 7 * 24 * 60
"""A rank with nothing to make waits for as long as another's video takes. One that fails stops them all at once."""


def asked_layout(recipe: Recipe, family: Family, overrides: Sequence[str], sequence: int) -> ParallelSettings:
    """The layout that `--sequence` and the overrides ask for. The one that the run trained in does not count."""
    named = [
        key
        for key in ParallelSettings.model_fields
        if any(re.match(rf"\s*parallel(\.|\s*=.*\b){key}\s*=", each) for each in overrides)
    ]
    asked = {key: getattr(recipe.parallel, key) for key in named} | ({} if sequence == 1 else {"sequence": sequence})
    parallel = checked(ParallelSettings, **{"timeout_minutes": _PATIENCE_MINUTES} | asked)
    parallel.check(world_size(), family.heads)
    return parallel


def fit_layout(recipe: Recipe, family: Family, shape: Shape, world: "World") -> None:
    """Lay the ranks out so that videos of `shape` fit, keeping to what was asked for, or refuse to make them."""
    from kinoloom.engine.forecast.refusal import crowded_job, refuse_what_cannot_fit

    machine = Machine.of(world.device)

    def job(layout: ParallelSettings) -> tuple[Recipe, Family, Shape, Machine, int]:
        return recipe.replace(parallel=layout), family, shape, machine, world.size if layout.shard != 1 else 1

    def choose() -> ParallelSettings:
        *cheaper, last = layouts = _layouts(world.settings, world.size, family.heads)
        if not recipe.train.check_memory:
            return layouts[0]
        layout = next((each for each in cheaper if not crowded_job(*job(each), ["sample"])), last)
        refuse_what_cannot_fit(*job(layout), ["sample"])
        return layout

    layout = world.on_rank0(choose)
    if world.size > 1:
        world.lay_out(layout)
        say(f"Generating on {world.size} ranks with parallel.shard={layout.shard} parallel.sequence={layout.sequence}")


def _layouts(asked: ParallelSettings, ranks: int, heads: int) -> list[ParallelSettings]:
    """The layouts to try, with the least traffic first: whole copies, then shards, then shared sequences as well."""
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    shards = [asked.shard] if asked.shard else sizes
    sequences = [asked.sequence] if "sequence" in asked.model_fields_set else [n for n in sizes if heads % n == 0]
    pairs = [(each, sequences[0]) for each in shards] + [(shards[-1], each) for each in sequences[1:]]
    return [asked.replace(shard=shard, sequence=sequence) for shard, sequence in pairs]
