"""Opening a trained run, for the commands that use one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kinoloom import rng
from kinoloom.checkpoint.run import Run
from kinoloom.data.draws import Draws
from kinoloom.data.examples import draw_example
from kinoloom.errors import InputError
from kinoloom.families import open_family
from kinoloom.families.base import Family
from kinoloom.geometry import Size
from kinoloom.recipe import Recipe, load_recipe
from kinoloom.sampling.requests import Shape
from kinoloom.workers import Team

if TYPE_CHECKING:
    from kinoloom.parallel.world import World
    from kinoloom.sampling.sampler import Sampler
    from kinoloom.sampling.settings import SamplingSettings
    from kinoloom.weights.layers import Layer


def commonest_shape(draws: Draws) -> Shape:
    """The size, length and rate that a run trains on most."""
    shares: defaultdict[tuple[Size, int], float] = defaultdict(float)
    for pool in draws.plan.pools:
        for shape, count in zip(pool.windows.shapes, np.diff(pool.windows.shape_bounds).tolist(), strict=True):
            shares[shape] += pool.weight * count / len(pool.windows)
    shape = max(shares, key=shares.__getitem__)
    pool = max((pool for pool in draws.plan.pools if shape in pool.windows.shapes), key=lambda pool: pool.weight)
    (window,) = pool.windows.at(pool.windows.shape_bounds[[pool.windows.shapes.index(shape)]])
    scene = draw_example(draws.sources[pool.source], window, pool.task, partial(rng.generator, 0)).scene
    return Shape.of(scene, draws.sources[pool.source].settings)


@dataclass(frozen=True)
class Trained:
    """A run, and the step of it that the user named, if any."""

    run: Run
    recipe: Recipe
    family: Family
    step: int | None

    @classmethod
    def open(cls, path: str | Path, overrides: Sequence[str] = (), step: int | None = None) -> "Trained":
        run = Run.holding(path)
        if run is None:
            raise InputError(f"{path} is not a run folder; give the `output` of a recipe that has been trained.")
        if (
            step is None
            and (named := re.fullmatch(r"step-(\d+)", Path(path).name))
            and Path(path).absolute() != run.folder
        ):
            step = int(named[1])
        recipe = load_recipe(run.recipe, overrides)
        changed = {key.partition("=")[0].removeprefix("model.") for key in overrides if key.startswith("model.")}
        model = run.record["model"] | {key: value for key, value in recipe.model.given().items() if key in changed}
        return cls(run, recipe, open_family(type(recipe.model).parse(model)), step)

    @property
    def shape(self) -> Shape:
        return Shape.parse(self.run.record["shape"])

    def shape_of(self, *, one_view: bool) -> Shape:
        return self.shape.but(view_ids=(0,), cameras=()) if one_view else self.shape

    def layers(self, team: Team, *, ema: bool = False, strength: float = 1.0) -> list["Layer"]:
        """What training added to the base model, lowest first. At step 0 that is only what the run inherited."""
        checkpoint = None if self.step == 0 else self.run.checkpoint(self.step, team)

        from kinoloom.weights.layers import Layer, read_layers

        own = [Layer.of(checkpoint, ema=ema, strength=strength)] if checkpoint else []
        return [*read_layers(self.run.inherited), *own]

    def sampler(
        self, world: "World", settings: "SamplingSettings", *, ema: bool = False, strength: float = 1.0
    ) -> "Sampler":
        from kinoloom.cache.cache import Cache
        from kinoloom.sampling.sampler import Sampler
        from kinoloom.weights.building import compute_dtype, for_inference

        layers = self.layers(world, ema=ema, strength=strength)
        dtype = compute_dtype(self.recipe.train.precision, world.device)
        network = for_inference(self.family, layers, world, dtype)
        return Sampler(
            self.family, network, Cache(self.family, self.recipe.cache, world.device).encoders, settings, dtype
        )
