"""Where a run's first weights come from: an earlier run, a checkpoint to branch from, or an adapter's file."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.trained import Trained
from kinoloom.core.errors import InputError
from kinoloom.core.settings import is_url
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint.run import Log, Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.families.base import Family
from kinoloom.tools.export.adapters import read_adapter


@dataclass(frozen=True)
class Lineage:
    recipe: Recipe
    family: Family
    run: Run

    def parent(self) -> dict[str, str] | None:
        """The earlier run that `model.path` names, or that it named before that run was deleted."""
        path = self.recipe.model.path
        earlier = Run.holding(path)
        return {"id": earlier.record["id"], "path": path} if earlier and path else self.run.lost_parent(path)

    def begin(self, ranks: Ranks) -> tuple[Checkpoint | None, WeightDelta | None]:
        """For a run with no checkpoint yet: the checkpoint that it branches from, or its starting adapter."""
        if ranks.rank == 0 and not self.run.lost_parent(self.recipe.model.path):
            shutil.rmtree(self.run.inherited, ignore_errors=True)
        location = self.recipe.train.branch_from
        start = (self._branch(location, ranks), None) if location else (None, self._inherit(ranks))
        ranks.gather(None)  # the other ranks will read what the first has written
        return start

    def _branch(self, location: str, ranks: Ranks) -> Checkpoint:
        """Where the checkpoint lies in its run's folder, that run's logs and inherited weights come along."""
        trunk, lora = None if is_url(location) else Run.holding(location), self.recipe.lora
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
        if trunk is None:
            self._inherit(ranks)
        elif ranks.rank == 0:
            self._copy_inherited(trunk)
            for log in (trunk.metrics, trunk.held_out):
                Log(self.run.folder / log.path.name).rewind(checkpoint.step, log)
        return checkpoint

    def _inherit(self, ranks: Ranks) -> WeightDelta | None:
        """Keep an earlier run's weights in this one, and return the adapter to start with: its own, or a file's."""
        path, lora = self.recipe.model.path, self.recipe.lora
        file = lora.path if lora else None
        if path and (earlier := Run.holding(path)):
            trained = Trained.open(path)
            top, before = WeightDelta.of(earlier.checkpoint(trained.step, ranks)), trained.recipe.lora
            file = None if before and file == before.path else file  # the earlier run has already learnt on from it
            continues = lora and before and not file and lora.rank >= before.rank and lora.targets == before.targets
            if ranks.rank == 0:
                self._copy_inherited(earlier)
                if not continues:
                    top.write(self.run.inherited / f"{len(list(self.run.inherited.glob('*'))):02d}")
            if continues:
                return top
        return read_adapter(Path(file), self.family) if file else None

    def _copy_inherited(self, earlier: Run) -> None:
        if earlier.inherited.exists():
            shutil.copytree(earlier.inherited, self.run.inherited, dirs_exist_ok=True)
