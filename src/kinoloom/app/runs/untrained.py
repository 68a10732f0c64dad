"""The model that a recipe starts from, opened as a trained run is, so that prompts can be tried before any step."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.staging import staged
from kinoloom.app.runs.trained import Trained
from kinoloom.core.errors import InputError
from kinoloom.core.workers import Ranks
from kinoloom.data.settings import DataSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.sampling.shape import Shape
from kinoloom.families.base import Family

if TYPE_CHECKING:
    from kinoloom.engine.weights.deltas import WeightDelta


@dataclass(frozen=True)
class Untrained(Trained):
    """The base model, with any earlier run and `lora.path` over it. Nothing is written to the recipe's `output`."""

    data_shape: Shape = field(kw_only=True)
    earlier: Trained | None = field(kw_only=True)
    """The run that `train.branch_from` or `model.path` names."""

    @classmethod
    def of(cls, recipe: Recipe, family: Family, shape: Shape) -> "Untrained":
        run, trunk = Run.at(recipe.output), recipe.train.branch_from
        if (trunk and not Run.holding(trunk)) or run.lost_parent(recipe.model.path):
            raise InputError(
                f"The recipe starts from {trunk or recipe.model.path}, which is in no run folder here; sample a run."
            )
        path = trunk or recipe.model.path
        earlier = Trained.open(path).under(family, recipe.cache.path) if path and Run.holding(path) else None
        recipe.sampling.check(family.boundary)
        return cls(run, recipe.suited_to(family), family, 0, recipe, data_shape=shape, earlier=earlier)

    @property
    def shape(self) -> Shape:
        return self.data_shape

    @cached_property
    def last_stage(self) -> Recipe:
        return list(staged(self.recipe).values())[-1]

    def _tables_of_stages(self) -> list[DataSettings]:
        return [table for stage in staged(self.recipe).values() for table in stage.data]

    def check_strength(self, strength: float) -> None:
        if strength != 1 and not self._files:
            raise InputError("--strength scales a LoRA, but the recipe starts from no lora.path; leave it out.")

    def check(self, ranks: Ranks, *, encoders: bool = True, needs_base: bool = True) -> list[str]:
        return self.earlier.check(ranks, encoders=encoders, needs_base=needs_base) if self.earlier else []

    def deltas(self, ranks: Ranks, *, ema: bool = False, strength: float = 1.0) -> list["WeightDelta"]:
        from kinoloom.engine.weights.adapter import for_every_expert
        from kinoloom.engine.weights.adapter_files import read_adapter

        deltas = self.earlier.deltas(ranks) if self.earlier else []
        if self._files:
            start = read_adapter(self._files, self.family, announce=True)
            if self.saved.lora and self.saved.lora.shared:
                formats = self.family.export_formats()
                modules = (formats.split(layer)[1] for layer in start.layers)
                start = for_every_expert(start, ([f"{part}.{each}" for part in formats.labels] for each in modules))
            deltas.append(replace(start, strength=strength))
        return deltas

    @property
    def _files(self) -> tuple[str, ...]:
        """Those of `lora.path`, unless an earlier run has learnt on from them."""
        lora, before = self.saved.lora, self.earlier and self.earlier.recipe.lora
        learnt = self.saved.train.branch_from or (lora and before and lora.paths == before.paths)
        return lora.paths if lora and not learnt else ()
