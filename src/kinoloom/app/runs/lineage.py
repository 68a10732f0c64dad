"""Where a run's first weights come from: an earlier run, a checkpoint to branch from, or an adapter's file."""

import json
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
from kinoloom.core.settings.marks import Mark
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.log import Log
from kinoloom.engine.checkpoint.moves import resolved
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.weights.adapter import check_start
from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.building import trainable_network
from kinoloom.engine.weights.deltas import WeightDelta, read_deltas
from kinoloom.engine.weights.loading import named_weights
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.base import Family
from kinoloom.io.console import count, say, warn
from kinoloom.io.storage import redact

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
            before, after = ([each] if isinstance(each, str) else each or [] for each in (then, now))
            kept = (any(_same_place(old, saved.output, new, recipe.output) for old in before) for new in after)
            if not all(kept):
                warn(
                    f"{table}.{key} {', '.join(after)} has no effect, as {self.run.folder} has checkpoints of its own "
                    "and resumes from those; to start from it, set another output."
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
        if trunk and resolved(trunk.location) == resolved(location):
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
            adapter = self._inherit(tasks, ranks)
        ranks.gather(None)  # the other ranks will read what the first has written
        self.run.share(ranks)
        return adapter

    def _trunk(self) -> Run | None:
        """The run in whose folder `train.branch_from` lies."""
        return Run.holding(self.recipe.train.branch_from)

    def _branch(self, checkpoint: Checkpoint, tasks: Collection[str], ranks: Ranks) -> None:
        """Where the checkpoint lies in its run's folder, that run's logs and inherited weights come along."""
        trunk = self._trunk()
        ranks.on_rank0(lambda: self._check_model(checkpoint))
        if trunk:
            ranks.on_rank0(lambda: self._copy_trunk(trunk, checkpoint))
        else:
            self._recover_inherited(checkpoint, tasks, ranks)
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
        trunk.fetch_log()
        for log in (trunk.metrics, trunk.held_out):
            Log(self.run.folder / log.path.name).rewind(checkpoint.step, log)

    def _recover_inherited(self, checkpoint: Checkpoint, tasks: Collection[str], ranks: Ranks) -> None:
        """Get what a checkpoint outside its run's folder was trained over, from this folder or the earlier run."""
        listed, path = recorded(checkpoint).get(INHERITED), self.recipe.model.path
        if listed is None:
            if Run.holding(path):
                warn(
                    f"train.branch_from does not record which step of {path} it was trained over. If that run has "
                    "trained since, set model.path to the checkpoint that was its newest then."
                )
            self._inherit(tasks, ranks)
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
        trainable = set(self._trainable(tasks))
        trained = WeightDelta.of(checkpoint)
        if self.family.boundary and (untrained := {name.partition(".")[0] for name in trainable} - trained.parts):
            raise InputError(
                f"train.branch_from {checkpoint.location} did not train the "
                f"{self.family.export_formats().labels[min(untrained)]} expert, so it has no optimizer for it; give it "
                "as model.path instead, which keeps what the other expert learned."
            )
        if trainable < set(trained.tensors):  # if it lacks any, restoring it will say so
            rest = trained.without(trainable)
            say(f"This branch freezes {count(len(rest.tensors), 'tensor')} of its checkpoint, as trained so far")
            self._add_layer(rest, checkpoint)

    def _trainable(self, tasks: Collection[str]) -> dict[str, Tensor]:
        """The weights that this run trains, on the meta device."""
        network = trainable_network(self.family, tasks, self.recipe.lora, torch.float32, stored={})
        return {name: weight for name, weight in named_weights(network).items() if weight.requires_grad}

    def _inherit(self, tasks: Collection[str], ranks: Ranks) -> WeightDelta | None:
        """Keep an earlier run's weights in this one, and return the adapter to start with: its own, or a file's."""
        path, lora = self.recipe.model.path, self.recipe.lora
        files = lora.paths if lora else ()
        if path and (earlier := Run.holding(path)):
            trained = Trained.open(path).under(self.family, self.recipe.cache.path)
            trained.check(ranks)
            checkpoint, before = trained.checkpoint(ranks), trained.recipe.lora
            assert checkpoint is not None
            self._say_what_is_taken_over(earlier)
            files = () if before and files == before.paths else files  # the earlier run has learnt on from them
            ranks.on_rank0(lambda: self._copy_inherited(earlier))
            if lora and before and not files and _continues(lora, before):
                start = WeightDelta.of(checkpoint)
                thawed = self._thaw(earlier, start, tasks, ranks)
                start = self._start_with(start, checkpoint, tasks, ranks)
                return WeightDelta({**start.tensors, **thawed}, start.scale) if thawed else start
            ranks.on_rank0(lambda: self._add_layer(WeightDelta.of(checkpoint), checkpoint))
        elif lost := self.run.lost_parent(path):
            layers = ranks.on_rank0(lambda: self.dependencies.layers(self.run))
            if not layers or layers[-1].get("run", lost["id"]) != lost["id"]:
                raise InputError(f"model.path {path} is gone, and this run has no copy of its weights; restore it.")
        elif ranks.rank == 0:
            shutil.rmtree(self.run.inherited, ignore_errors=True)
        return self._start_with(read_adapter(files, self.family, announce=True), None, tasks, ranks) if files else None

    def _start_with(
        self, adapter: WeightDelta, origin: Checkpoint | None, tasks: Collection[str], ranks: Ranks
    ) -> WeightDelta:
        """The share of an adapter that this run trains on. That of an expert which does not learn is inherited."""
        assert self.recipe.lora is not None
        trainable = self._trainable(tasks)
        resting = adapter.parts - WeightDelta(trainable).parts if self.family.boundary else set()
        start = adapter.without_parts(resting)
        check_start(trainable, self.recipe.lora, start)
        if resting:
            say(f"The adapter of the {self.family.export_formats().labels[min(resting)]} expert is kept as it is")
            ranks.on_rank0(lambda: self._add_layer(adapter.without_parts(start.parts), origin))
        return start

    def _thaw(self, earlier: Run, own: WeightDelta, tasks: Collection[str], ranks: Ranks) -> dict[str, Tensor]:
        """Take back the adapter that an earlier run kept for an expert which now learns again, if this run can hold it.

        Its tensors are returned at the scale of `own`, the adapter that the earlier run trained for the other expert.
        """
        assert self.recipe.lora is not None
        kept, trainable = read_deltas(earlier.inherited), self._trainable(tasks)
        if not (kept and kept[-1].is_adapter and kept[-1].parts <= WeightDelta(trainable).parts - own.parts):
            return {}
        try:
            check_start(trainable, self.recipe.lora, kept[-1])
        except InputError:
            return {}  # it stays inherited, under a new adapter
        ranks.on_rank0(lambda: shutil.rmtree(max(self.run.inherited.glob("*/"))))
        rescaled = WeightDelta(kept[-1].tensors, kept[-1].scale / own.scale)
        factors = {layer: rescaled.update(layer).folded().factors for layer in rescaled.layers}
        return {f"{layer}.{name}": each for layer in factors for name, each in factors[layer].items()}

    def _say_what_is_taken_over(self, earlier: Run) -> None:
        """Name the keys of `[model]` that only the earlier run sets, such as the expert that learns."""
        own, theirs = self.recipe.model.explicit(), self.family.settings
        taken = {key: x for key, x in earlier.model.items() if key not in own and theirs.mark_of(key) is Mark.STEP}
        if taken:
            keys = ", ".join(f"model.{key} = {json.dumps(value)}" for key, value in taken.items())
            say(f"This run takes {keys} from {earlier.folder}, as its own recipe does not say otherwise")

    def _copy_inherited(self, earlier: Run) -> None:
        shutil.rmtree(self.run.inherited, ignore_errors=True)
        if earlier.inherited.exists():
            shutil.copytree(earlier.inherited, self.run.inherited)

    def _add_layer(self, delta: WeightDelta, origin: Checkpoint | None) -> None:
        folder = self.run.inherited / f"{len(list(self.run.inherited.glob('*/'))):02d}"
        delta.write(folder, **{"run": origin.manifest["run"], "step": origin.step} if origin else {})


def _continues(lora: LoraSettings, before: LoraSettings) -> bool:
    """Whether an adapter can go on from an earlier one. A LoKr of a higher rank may have other factors."""
    holds = lora.rank == before.rank if lora.method == "lokr" else lora.rank >= before.rank
    return holds and (lora.method, lora.factor, lora.targets) == (before.method, before.factor, before.targets)


def _origin(layer: dict[str, Any]) -> str:
    return (
        f"step {layer['step']} of the run with id {layer['run']}" if "run" in layer else "an earlier run's, or a file's"
    )


def _same_place(then: str, output_then: str, now: str, output_now: str) -> bool:
    """Whether two locations are the same, or were moved together with a run's folder."""
    if redact(then) == redact(now):
        return True
    try:
        return os.path.relpath(then, output_then) == os.path.relpath(now, output_now)
    except ValueError:  # on Windows, they are on different drives
        return False
