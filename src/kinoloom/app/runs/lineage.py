"""Where a run's first weights come from: an earlier run, a checkpoint to branch from, or an adapter's file."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.runs.dependencies import (
    INHERITED,
    Dependencies,
    Listing,
    describe,
    differing,
    is_base,
    recorded,
    refusal,
)
from kinoloom.app.runs.trained import Trained
from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.run import Log, Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.weights.building import trainable_network
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.engine.weights.loading import named_weights
from kinoloom.families.base import Family
from kinoloom.io.console import count, say, warn
from kinoloom.io.storage import redact
from kinoloom.tools.export.adapters import read_adapter

_READ_AT_THE_START = (("train", "branch_from"), ("lora", "path"))


@dataclass(frozen=True)
class Lineage:
    """What a run takes from other runs. It keeps a copy of the weights that it does not train, in `inherited/`."""

    recipe: Recipe
    family: Family
    run: Run

    @property
    def dependencies(self) -> Dependencies:
        return Dependencies(self.family, self.recipe.cache)

    def parent(self) -> dict[str, str] | None:
        """The earlier run that `model.path` names, or that it named before that run was deleted."""
        path = self.recipe.model.path
        earlier = Run.holding(path)
        return {"id": earlier.record["id"], "path": path} if earlier and path else self.run.lost_parent(path)

    def as_begun(self) -> Recipe:
        """The recipe of a run that resumes, less any new starting point: it comes too late, and gets a warning."""
        recipe = self.recipe
        saved = load_recipe(self.run.recipe, (), self.run) if self.run.recipe.exists() else recipe
        for table, key in _READ_AT_THE_START:
            then, now = (getattr(getattr(each, table), key, None) for each in (saved, recipe))
            if now and not (then and _same_place(then, saved.output, now, recipe.output)):
                warn(
                    f"{table}.{key} {now} has no effect, as {self.run.folder} has checkpoints of its own and resumes "
                    "from those; to start from it, set another output."
                )
                recipe = recipe.replace(**{table: getattr(recipe, table).replace(**{key: then})})
        return recipe

    def check_resume(self, checkpoint: Checkpoint, now: Listing) -> None:
        """Refuse to resume over other files than a checkpoint stands on. `now` lists those that are there."""
        self.dependencies.check_inherited(self.run, checkpoint)
        then = recorded(checkpoint)
        if changed := differing(then, now):
            raise refusal(self.run, describe(changed, then, now), "set another output")

    def branch_point(self, ranks: Ranks) -> Checkpoint | None:
        """The checkpoint that `train.branch_from` names, once it is found to be intact and to suit the recipe."""
        location, lora = self.recipe.train.branch_from, self.recipe.lora
        if not location:
            return None
        trunk = self._trunk()
        if trunk and trunk.folder == Path(location):
            checkpoint = trunk.checkpoint(None, ranks)
        else:
            checkpoint = Checkpoint.open(location)
            if faults := checkpoint.faults(ranks):
                raise InputError(f"train.branch_from {location} is damaged ({faults[0]}); name another checkpoint.")
        parent, theirs = self.parent(), checkpoint.manifest["past"].get("earlier run")
        if (parent or not trunk) and (parent and parent["id"]) != theirs:
            raise InputError(
                f"train.branch_from {location} did not begin from the run that model.path names; set model.path as "
                "that checkpoint's recipe has it, or remove train.branch_from."
            )
        if lora and lora.scale != checkpoint.manifest["adapter_scale"]:
            raise InputError(f"train.branch_from {location} has another [lora] table; use its rank and alpha.")
        return checkpoint

    def begin(self, branch_point: Checkpoint | None, tasks: Collection[str], ranks: Ranks) -> WeightDelta | None:
        """For a run with no checkpoint yet, fill `inherited/`. Returns the adapter to start with, if there is one."""
        adapter = None
        if branch_point:
            self._branch(branch_point, tasks, ranks)
        else:
            adapter = self._inherit(ranks)
        ranks.gather(None)  # the other ranks will read what the first has written
        return adapter

    def _trunk(self) -> Run | None:
        """The run in whose folder `train.branch_from` lies."""
        location = self.recipe.train.branch_from
        return Run.holding(location) if location and not is_url(location) else None

    def _branch(self, checkpoint: Checkpoint, tasks: Collection[str], ranks: Ranks) -> None:
        """Where the checkpoint lies in its run's folder, that run's logs and inherited weights come along."""
        trunk = self._trunk()
        ranks.on_rank0(lambda: self._check_model(checkpoint))
        if trunk:
            ranks.on_rank0(lambda: self._copy_trunk(trunk, checkpoint))
        else:
            self._recover_inherited(checkpoint, ranks)
        ranks.on_rank0(lambda: self._keep_untrained(checkpoint, tasks))

    def _check_model(self, checkpoint: Checkpoint) -> None:
        """A branch may change its encoders and configs, like any setting, but not the weights under it."""
        then = recorded(checkpoint)
        now = self.dependencies.measure(then)
        changed = differing(then, now)
        if weights := list(filter(is_base, changed)):
            raise InputError(
                f"train.branch_from {checkpoint.location} was trained over other weights. These differ: "
                f"{describe(weights, then, now)}. Restore them, or use its [model] table."
            )
        if changed:
            warn(f"These differ from what train.branch_from was trained with: {describe(changed, then, now)}.")

    def _copy_trunk(self, trunk: Run, checkpoint: Checkpoint) -> None:
        self.dependencies.check_inherited(trunk, checkpoint)
        if trunk.folder.resolve() == self.run.folder.resolve():
            return
        self._copy_inherited(trunk)
        for log in (trunk.metrics, trunk.held_out):
            Log(self.run.folder / log.path.name).rewind(checkpoint.step, log)

    def _recover_inherited(self, checkpoint: Checkpoint, ranks: Ranks) -> None:
        """Get what a checkpoint outside its run's folder was trained over, from this folder or the earlier run."""
        listed, path = recorded(checkpoint).get(INHERITED), self.recipe.model.path
        if listed is None:
            if Run.holding(path):
                warn(
                    f"train.branch_from does not record which step of {path} it was trained over. If that run has "
                    "trained since, set model.path to the checkpoint that was its newest then."
                )
            self._inherit(ranks)
            return

        def is_whole() -> bool:
            for extra in sorted(self.run.inherited.glob("*"))[len(listed) :]:  # from an earlier try at this branch
                shutil.rmtree(extra, ignore_errors=True)
            return self.dependencies.has_inherited(self.run, checkpoint)

        if ranks.on_rank0(is_whole):
            return
        if earlier := Run.holding(path):
            step = next((each["step"] for each in listed if each.get("run") == earlier.record["id"]), None)
            ranks.on_rank0(lambda: self._copy_inherited(earlier))
            if ranks.on_rank0(is_whole):
                return
            if step is None or step in ranks.on_rank0(earlier.checkpoints.steps):
                top = earlier.checkpoint(step or Trained.open(str(path)).step, ranks)
                ranks.on_rank0(lambda: self._add_layer(WeightDelta.of(top), top))
        if not ranks.on_rank0(is_whole):
            raise InputError(
                f"train.branch_from {checkpoint.location} was trained over weights that cannot be found here "
                f"({', '.join(map(_origin, listed))}); copy the `inherited` folder of its run into {self.run.folder}."
            )

    def _keep_untrained(self, checkpoint: Checkpoint, tasks: Collection[str]) -> None:
        """Inherit the checkpoint's weights that this run does not train, such as those of the other expert."""
        network = trainable_network(self.family, tasks, self.recipe.lora, torch.float32, stored={})
        trainable = {name for name, weight in named_weights(network).items() if weight.requires_grad}
        trained = WeightDelta.of(checkpoint)
        if trainable < set(trained.tensors):  # if it lacks any, restoring it will say so
            rest = trained.without(trainable)
            say(f"This branch freezes {count(len(rest.tensors), 'tensor')} of its checkpoint, as trained so far")
            self._add_layer(rest, checkpoint)

    def _inherit(self, ranks: Ranks) -> WeightDelta | None:
        """Keep an earlier run's weights in this one, and return the adapter to start with: its own, or a file's."""
        path, lora = self.recipe.model.path, self.recipe.lora
        file = lora.path if lora else None
        if path and (earlier := Run.holding(path)):
            trained = Trained.open(path).under(self.family, self.recipe.cache.path)
            trained.check(ranks)
            checkpoint, before = trained.checkpoint(ranks), trained.recipe.lora
            assert checkpoint is not None
            file = None if before and file == before.path else file  # the earlier run has already learnt on from it
            ranks.on_rank0(lambda: self._copy_inherited(earlier))
            if lora and before and not file and lora.rank >= before.rank and lora.targets == before.targets:
                return WeightDelta.of(checkpoint)
            ranks.on_rank0(lambda: self._add_layer(WeightDelta.of(checkpoint), checkpoint))
        elif lost := self.run.lost_parent(path):
            layers = ranks.on_rank0(lambda: self.dependencies.layers(self.run))
            if not layers or layers[-1].get("run", lost["id"]) != lost["id"]:
                raise InputError(f"model.path {path} is gone, and this run has no copy of its weights; restore it.")
        elif ranks.rank == 0:
            shutil.rmtree(self.run.inherited, ignore_errors=True)
        return read_adapter(Path(file), self.family) if file else None

    def _copy_inherited(self, earlier: Run) -> None:
        shutil.rmtree(self.run.inherited, ignore_errors=True)
        if earlier.inherited.exists():
            shutil.copytree(earlier.inherited, self.run.inherited)

    def _add_layer(self, delta: WeightDelta, origin: Checkpoint) -> None:
        folder = self.run.inherited / f"{len(list(self.run.inherited.glob('*/'))):02d}"
        delta.write(folder, run=origin.manifest["run"], step=origin.step)


def _origin(layer: dict[str, Any]) -> str:
    return f"step {layer['step']} of the run with id {layer['run']}" if "run" in layer else "an earlier run's"


def _same_place(then: str, output_then: str, now: str, output_now: str) -> bool:
    """Whether two locations are the same, or were moved together with a run's folder."""
    if redact(then) == redact(now):
        return True
    try:
        return os.path.relpath(then, output_then) == os.path.relpath(now, output_now)
    except ValueError:  # on Windows, they are on different drives
        return False
