"""Opening a trained run, for the commands that use one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.runs.changes import changed_settings, flatten
from kinoloom.app.runs.opening import reopen
from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.machine import Machine
from kinoloom.core.settings.marks import Mark
from kinoloom.core.workers import Ranks, world_size
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.sampling.settings import SamplingSettings, checked
from kinoloom.engine.sampling.shape import Shape
from kinoloom.families.base import Family

if TYPE_CHECKING:
    from kinoloom.engine.cache.encoding import Encoders
    from kinoloom.engine.parallel.world import World
    from kinoloom.engine.sampling.sampler import Sampler
    from kinoloom.engine.weights.deltas import WeightDelta

_PATIENCE_MINUTES = 7 * 24 * 60
"""A rank with nothing to make waits for as long as another's video takes. One that fails stops them all at once."""


@dataclass(frozen=True)
class Trained:
    """A run, and the step of it that the user named, if any."""

    run: Run
    recipe: Recipe
    family: Family
    step: int | None
    _verified: dict[int | None, Checkpoint] = field(default_factory=dict)
    """By step. Verifying reads every byte, so it is done once."""

    @classmethod
    def open(cls, path: str | Path, overrides: Sequence[str] = (), step: int | None = None) -> "Trained":
        run = Run.open(path)
        if step is None and Path(path).absolute() != run.folder:
            step = Checkpoint.open(str(Path(path).absolute())).step
        recipe = load_recipe(run.recipe, overrides, run)
        changed = {key.partition("=")[0].removeprefix("model.") for key in overrides if key.startswith("model.")}
        model = run.record["model"] | {key: value for key, value in recipe.model.explicit().items() if key in changed}
        family = reopen(type(recipe.model).parse(model).with_defaults(recipe.model.unset()), run)
        recipe.sampling.check(family.boundary)
        return cls(run, recipe, family, step)

    def at(self, step: int) -> "Trained":
        return replace(self, step=step)

    def overridden(self) -> list[str]:
        """The changes that overrides have made to how the network and encoders compute, such as `train.fp8`."""
        saved, now = (
            flatten({"train": each.train.marked(Mark.STEP), "cache": each.cache.marked(Mark.STEP)})
            for each in (load_recipe(self.run.recipe, (), self.run), self.recipe)
        )
        return list(changed_settings(saved, now))

    @property
    def tasks(self) -> list[str]:
        weighted = (task for data in self.recipe.data for task, weight in data.tasks.items() if weight)
        return list(dict.fromkeys(weighted))

    @property
    def judged_by_ema(self) -> bool:
        return self.recipe.eval.ema and self.recipe.train.ema is not None

    @property
    def shape(self) -> Shape:
        return Shape.parse(self.run.record["shape"])

    def shape_of(self, *, one_view: bool) -> Shape:
        return self.shape.but(view_ids=(0,), cameras=()) if one_view else self.shape

    def layout(self, sequence: int) -> ParallelSettings:
        """How ranks are laid out to generate, with `sequence` of them sharing each video."""
        parallel = checked(ParallelSettings, sequence=sequence, timeout_minutes=_PATIENCE_MINUTES)
        parallel.check(world_size(), self.family.heads)
        return parallel

    def check_strength(self, strength: float) -> None:
        if strength != 1 and not self.recipe.lora:
            raise InputError(f"--strength scales a LoRA, but {self.run.folder} trained all weights; leave it out.")

    def check_memory(self, shape: Shape, world: "World") -> None:
        """Refuse to make videos of `shape` if they cannot fit this machine."""
        from kinoloom.engine.forecast.refusal import refuse_what_cannot_fit

        recipe, machine = self.recipe.replace(parallel=self.layout(world.sequence.size)), Machine.of(world.device)
        world.on_rank0(lambda: refuse_what_cannot_fit(recipe, self.family, shape, machine, 1, ["sample"]))

    def checkpoint(self, ranks: Ranks) -> Checkpoint | None:
        """That of the step, or else the newest whole one. Step 0 has none."""
        if self.step != 0 and self.step not in self._verified:
            found = self.run.checkpoint(self.step, ranks)
            self._verified[self.step] = self._verified[found.step] = found
        return self._verified.get(self.step)

    def deltas(self, ranks: Ranks, *, ema: bool = False, strength: float = 1.0) -> list["WeightDelta"]:
        """What training added to the base model, lowest first. At step 0 that is only what the run inherited."""
        checkpoint = self.checkpoint(ranks)

        from kinoloom.engine.weights.deltas import WeightDelta, read_deltas

        own = [WeightDelta.of(checkpoint, ema=ema, strength=strength)] if checkpoint else []
        return [*read_deltas(self.run.inherited), *own]

    def encoders(self, world: "World") -> "Encoders":
        from kinoloom.engine.cache.cache import Cache

        return Cache(self.family, self.recipe.cache, world.device).encoders

    @naming_exhaustion("loading")
    def sampler(
        self,
        world: "World",
        settings: SamplingSettings,
        encoders: "Encoders",
        *,
        ema: bool = False,
        strength: float = 1.0,
    ) -> "Sampler":
        """Loads the network, so let `encoders` do their work first."""
        from kinoloom.engine.sampling.sampler import Sampler
        from kinoloom.engine.weights.building import compute_dtype, for_inference
        from kinoloom.families.trials import try_device

        deltas, train = self.deltas(world, ema=ema, strength=strength), self.recipe.train
        dtype = compute_dtype(train.precision, world.device)
        try_device(world.device, dtype)
        network = for_inference(self.family, deltas, world, dtype, train, Path(self.recipe.cache.path))
        return Sampler(self.family, network, encoders, settings, dtype)
