"""Opening a trained run, for the commands that use one."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.recipe.defaults import defaults_of
from kinoloom.app.runs.changes import changed_settings, flatten
from kinoloom.app.runs.dependencies import (
    Dependencies,
    Listing,
    describe,
    differing,
    is_base,
    is_encoder,
    last_saved,
    recorded,
    refusal,
)
from kinoloom.app.runs.held_out_split import split_as_before
from kinoloom.app.runs.history import History, data_settings
from kinoloom.app.runs.opening import reopen
from kinoloom.app.runs.overriding import KeysRead
from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import exhausted, naming_exhaustion
from kinoloom.core.settings.marks import Mark
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.settings import DataSettings
from kinoloom.engine.checkpoint.moves import resolved
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint, CheckpointStore
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.engine.sampling.shape import Shape
from kinoloom.engine.weights.settings import StackedLora, stacked_keys
from kinoloom.families import open_family
from kinoloom.families.base import Family, ModelSettings
from kinoloom.io.console import say, warn

if TYPE_CHECKING:
    from kinoloom.engine.cache.encoding import Encoders
    from kinoloom.engine.parallel.world import World
    from kinoloom.engine.sampling.sampler import Sampler
    from kinoloom.engine.weights.deltas import WeightDelta

_ADAPTER_KEYS = ("lora.path", "sampling.loras", "validation.loras")
_NOT_COMPARED = "The base model was not compared with the one that the run was trained on"


@dataclass(frozen=True)
class Trained:
    """A run, and the step of it that the user named, if any."""

    run: Run
    recipe: Recipe
    family: Family
    step: int | None
    saved: Recipe
    """The recipe that it was trained with, which `recipe` is but for overrides."""
    overrides: Sequence[str] = ()
    starts_a_run: bool = False
    """Whether a new run starts from these weights. That one may have other encoders and configs."""
    reads_exports: bool = False
    """Whether the files of `lora.export` stand in for a step whose checkpoint has been pruned."""
    _verified: dict[int | None, Checkpoint] = field(default_factory=dict)
    """By step. Verifying reads every byte, so it is done once."""
    _checked: Listing = field(default_factory=dict)
    """The dependencies that have been checked, as their checkpoint recorded them."""

    @classmethod
    def open(
        cls, path: str | Path, overrides: Sequence[str] = (), step: int | None = None, reads: KeysRead | None = None
    ) -> "Trained":
        """Open a run or one of its checkpoints. With `reads`, an override of any other key only gets a warning."""
        run = Run.open(path)
        if step is None and resolved(str(path)) not in (resolved(run.location), resolved(str(run.folder))):
            step = Checkpoint.open(resolved(str(path))).step
        load = cache(lambda *changes: load_recipe(run.recipe, changes, run))
        recipe = saved = load()
        if overrides and reads:
            overrides = reads.honoured(overrides, saved, load(*overrides))
        if overrides:
            recipe = _with_local_adapters(load(*overrides), saved, overrides, run)
        if recipe.train.checkpoints != saved.train.checkpoints:
            run = _Relocated(run.folder, recipe.train.checkpoints)
        family = reopen(_base_model(run, saved, recipe), run)
        recipe.sampling.check(family.boundary)
        return cls(run, recipe, family, step, saved, overrides)

    def under(self, family: Family, cache: str) -> "Trained":
        """The same weights over the model of a run that starts from them, which remembers hashes in `cache`."""
        recipe = self.recipe.replace(cache=self.recipe.cache.replace(path=cache))
        return replace(self, family=family, recipe=recipe, starts_a_run=True, _checked={})

    def stacking(self, loras: Sequence[str]) -> "Trained":
        """The same run with more adapters for sampling: an overridden `lora.path`, then each `FILE[:STRENGTH]`."""
        recipe, own = self.recipe, self.saved.lora.paths if self.saved.lora else ()
        paths = [{"path": path} for path in (recipe.lora.paths if recipe.lora else ()) if path not in own]
        more = [StackedLora.checked(keys, "--lora") for keys in (*paths, *map(stacked_keys, loras))]
        sampling = recipe.sampling.replace(loras=(*recipe.sampling.loras, *more))
        return replace(self, recipe=recipe.replace(sampling=sampling, lora=self.saved.lora))

    def previewing(self, overrides: Sequence[str]) -> "Trained":
        """The same run, sampling as its validation does, but for the keys of `[sampling]` that `overrides` set."""
        recipe, keys = self.recipe, {each.partition("=")[0].strip() for each in overrides}
        own = {key: None for key in SamplingSettings.model_fields if f"sampling.{key}" in keys}
        return replace(self, recipe=recipe.replace(sampling=recipe.validation.replace(**own).over(recipe.sampling)))

    def with_exports(self) -> "Trained":
        return replace(self, reads_exports=True)

    @property
    def exported(self) -> list[Path]:
        """The files that stand in for the step's checkpoint, if any do."""
        files = self.run.lora_files(self.step) if self.step and self.reads_exports else []
        return files if files and self.step not in self.run.checkpoints.steps() else []

    def note_exports(self, steps: Sequence[int]) -> None:
        if pruned := [str(step) for step in steps if self.at(step).exported]:
            say(f"The files in {self.run.loras} stand in for the pruned checkpoints of step {', '.join(pruned)}")

    def at(self, step: int) -> "Trained":
        return replace(self, step=step)

    def overridden(self) -> list[str]:
        """The changes that overrides have made to how the network and encoders compute, such as `train.fp8`."""
        saved, now = (
            flatten({"train": each.train.marked(Mark.STEP), "cache": each.cache.marked(Mark.STEP)})
            for each in (self.saved, self.recipe)
        )
        return list(changed_settings(saved, now))

    @cached_property
    def last_stage(self) -> Recipe:
        """The recipe of the last planned stage, with the overrides over that. With no stages it is `recipe`."""
        steps = self.run.record.get("steps", math.inf)
        planned = [each for stage in self.saved.stages if stage.from_step <= steps for each in stage.set]
        return load_recipe(self.run.recipe, [*planned, *self.overrides], self.run) if planned else self.recipe

    @cached_property
    def tasks(self) -> list[str]:
        """The tasks of every stage, those of the last one first."""
        tables = [*self.data, *self._tables_of_stages()]
        return list(dict.fromkeys(task for table in tables for task, weight in table.tasks.items() if weight))

    def _tables_of_stages(self) -> list[DataSettings]:
        """The sources of all the stages of a run that has several, those before an amendment among them."""
        history = History.read(self.run)
        if not history or len(history.stages) == 1:
            return []
        defaults = defaults_of(self.saved, self.run)
        return [table for stage in history.stages for parts in data_settings(stage, defaults) for table in parts]

    @property
    def data(self) -> tuple[DataSettings, ...]:
        """The sources as the run's last stage has them."""
        return self.last_stage.data

    def split_as_trained(self, corpus: Corpus) -> Corpus:
        """Today's corpus, with each clip on the side of the held-out split that an amended run has kept it on."""
        history = History.read(self.run)
        if not (history and any(each.amended for each in history.stages)):
            return corpus
        defaults = defaults_of(self.saved, self.run)
        return split_as_before(corpus, history.corpus(history.stages[-1], self.family.geometry, defaults))

    @property
    def evaluates_ema(self) -> bool:
        return self.recipe.eval.ema and self.recipe.train.ema is not None

    @property
    def shape(self) -> Shape:
        return Shape.parse(self.run.record["shape"])

    def shape_of(self, *, one_view: bool) -> Shape:
        return self.shape.but(view_ids=(0,), cameras=()) if one_view else self.shape

    def check_strength(self, strength: float) -> None:
        if strength != 1 and not self.recipe.lora:
            raise InputError(f"--strength scales a LoRA, but {self.run.location} trained all weights; leave it out.")

    def checkpoint(self, ranks: Ranks) -> Checkpoint | None:
        """That of the step, or else the newest whole one. Step 0 has none, nor has one that is `exported`."""
        if self.step != 0 and self.step not in self._verified and not self.exported:
            found = self.run.checkpoint(self.step, ranks)
            self._verified[self.step] = self._verified[found.step] = found
        return self._verified.get(self.step)

    def check(self, ranks: Ranks, *, encoders: bool = True, needs_base: bool = True) -> list[str]:
        """Refuse to go on if anything that the checkpoint stands on has changed. Each thing is checked once.

        A difference that the user asked for, through a key of `[model]`, only gets a warning. So does a base model
        that cannot be read, unless the caller `needs_base`. The warnings are also returned.
        """
        checkpoint = self.checkpoint(ranks) or ranks.on_rank0(lambda: last_saved(self.run))
        if checkpoint is None:
            return []
        listed = {key: value for key, value in recorded(checkpoint).items() if encoders or not is_encoder(key)}
        then = {key: value for key, value in listed.items() if (key, value) not in self._checked.items()}
        if not then:
            return []
        warnings = ranks.on_rank0(lambda: self._compare(checkpoint, then, needs_base=needs_base))
        self._checked.update(then)
        for warning in warnings:
            warn(warning)
        return warnings

    def _compare(self, checkpoint: Checkpoint, then: Listing, *, needs_base: bool) -> list[str]:
        own, family = _base_model(self.run, self.saved, self.saved), self.family
        if family.settings.tile != own.tile:  # a tile suits a machine, and is no other VAE
            family = open_family(family.settings.replace(vae_tile=own.tile), family.sources)
        dependencies = Dependencies(family, self.recipe.cache.replace(imported=self.saved.cache.imported))
        dependencies.check_inherited(self.run, checkpoint)
        if not needs_base and not _is_here(family):
            return [f"{_NOT_COMPARED}, as it is not on this machine."]
        try:
            now = dependencies.measure(then)
        except Exception as error:
            if needs_base:
                raise
            return [f"{_NOT_COMPARED}: {'the host ran out of memory.' if exhausted(error) else error}"]
        if not (changed := differing(then, now)):
            return []
        as_saved = now
        if family.settings.to_dict() != own.to_dict():
            as_saved = {}
            with suppress(InputError):  # the run's own files may be gone, which is why others were named
                if _is_here(original := reopen(own, self.run)):
                    as_saved = replace(dependencies, family=original).measure(changed)
        fixed = filter(is_base, changed) if self.starts_a_run else changed
        if unasked := [key for key in fixed if (key, now[key]) in as_saved.items()]:
            remedy = "name the right ones with model.path=FOLDER or the part's own key"
            raise refusal(self.run, describe(unasked, then, now), remedy)
        return [
            f"This is not the model that {self.run.location} was trained on. These differ: "
            f"{describe(changed, then, now)}."
        ]

    def deltas(self, ranks: Ranks, *, ema: bool = False, strength: float = 1.0) -> list["WeightDelta"]:
        """What training added to the base model, lowest first. At step 0 that is only what the run inherited."""
        self.check(ranks, encoders=False)
        checkpoint = self.checkpoint(ranks)

        from kinoloom.engine.weights.adapter_files import read_adapter
        from kinoloom.engine.weights.deltas import WeightDelta, read_deltas

        inherited = read_deltas(self.run.inherited)
        if files := list(map(str, self.exported)):
            below = [] if all(delta.is_adapter for delta in inherited) else inherited  # else the files hold them too
            return [*below, replace(read_adapter(files, self.family), strength=strength)]
        own = [WeightDelta.of(checkpoint, ema=ema, strength=strength)] if checkpoint else []
        return [*inherited, *own]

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

        self.check(world)
        deltas, train = self.deltas(world, ema=ema, strength=strength), self.recipe.train
        dtype = compute_dtype(train.precision, world.device)
        try_device(world.device, dtype)
        network = for_inference(self.family, deltas, world, dtype, train, self.recipe.cache.folder)
        return Sampler(self.family, network, encoders, settings, dtype)


@dataclass(frozen=True)
class _Relocated(Run):
    """A run whose checkpoints are not where it recorded, but at `place`, or else in its own folder."""

    place: str | None

    @property
    def checkpoints(self) -> CheckpointStore:
        return self.checkpoints_in(self.place)


def _with_local_adapters(recipe: Recipe, saved: Recipe, overrides: Sequence[str], run: Run) -> Recipe:
    """`recipe`, with the adapters that `overrides` name taken from the working directory, as `--lora` takes them."""
    if not (naming := [each for each in overrides if each.startswith(_ADAPTER_KEYS)]):
        return recipe
    here = load_recipe(saved, naming, run)
    return recipe.replace(
        lora=recipe.lora and here.lora and recipe.lora.replace(path=here.lora.path),
        sampling=recipe.sampling.replace(loras=here.sampling.loras),
        validation=recipe.validation.replace(loras=here.validation.loras),
    )


def _base_model(run: Run, saved: Recipe, recipe: Recipe) -> ModelSettings:
    """The base model that a run recorded, with the keys in which `recipe` differs from the `saved` one."""
    then, now = saved.model.explicit(), recipe.model.explicit()
    kept = {key: value for key, value in run.model.items() if key in now or key not in then}
    changed = {key: value for key, value in now.items() if then.get(key) != value}
    return type(recipe.model).parse(kept | changed).with_defaults(recipe.model.unset())


def _is_here(family: Family) -> bool:
    """Whether the base weights can be read without a download."""
    return family.weights_on_disk or not family.usual_weights
