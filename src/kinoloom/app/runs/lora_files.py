"""`lora.export`: a file for another program at each save, in the run's `loras` folder."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kinoloom.app.recipe import Recipe
from kinoloom.core.errors import KinoloomError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.files import PARTIAL_SUFFIX
from kinoloom.core.workers import Ranks
from kinoloom.data.settings import DataSettings
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.weights.deltas import WeightDelta, read_deltas
from kinoloom.families.base import Family
from kinoloom.io.console import say, warn
from kinoloom.tools.export.experts import untrained_expert_notes
from kinoloom.tools.export.exporter import Exporter
from kinoloom.tools.export.metadata import origin


@dataclass(frozen=True)
class LoraFiles:
    """Writes what `kinoloom export` would, from committed checkpoints. One process uses it, under the run's lock.

    A failure costs no training: the files are written at the next start, if their checkpoint is still kept.
    """

    recipe: Recipe
    family: Family
    run: Run
    data: Sequence[DataSettings]
    """The sources of the run's last stage, whose triggers the files name."""

    def catch_up(self) -> None:
        """Write the files that kept checkpoints lack, as after a kill."""
        if not (self.recipe.lora and self.recipe.lora.export):
            return
        for unfinished in self.run.loras.glob(f".*{PARTIAL_SUFFIX}"):
            shutil.rmtree(unfinished, ignore_errors=True)
        steps, stored = self.run.checkpoints.steps(), self.run.exported_steps() if self.run.mirror else []
        for step in steps:
            if step not in stored or step == steps[-1]:  # a store's are not fetched only to be found whole
                self.write(step, again=False)

    def write(self, step: int, *, again: bool = True) -> None:
        """Write a step's files. Without `again`, a whole set of them is left as it is."""
        try:
            with naming_exhaustion("export"):
                self._write(step, again=again)
        except (KinoloomError, OSError) as error:
            warn(f"Step {step:,} is saved, but lora.export could not write its files: {error}")

    def _write(self, step: int, *, again: bool) -> None:
        recipe, lora, run = self.recipe, self.recipe.lora, self.run
        if not (lora and lora.export):
            return
        checkpoint, ema = Checkpoint.open(run.checkpoints.place(step)), bool(recipe.train.ema and recipe.validation.ema)
        header = origin(self.family, recipe, [data.trigger for data in self.data], step, ema=ema)
        exporter = Exporter(self.family, lora.export, getattr(torch, lora.export_dtype), header, run.export_name(step))
        deltas, below = [*read_deltas(run.inherited), WeightDelta.of(checkpoint, ema=ema)], []
        if not all(delta.is_adapter for delta in deltas):
            deltas, below = deltas[-1:], deltas[:-1]
        if not again:
            if all(path.exists() for path in exporter.adapter_paths(deltas, run.loras)):
                return
            checkpoint = run.checkpoint(step, Ranks())  # it may have been damaged since it was saved
        run.loras.mkdir(exist_ok=True)
        export = exporter.adapter(deltas, run.loras, below)
        say(f"Wrote {' and '.join(map(str, export.paths))}")
        if below:
            warn("That LoRA fits the whole weights that this run inherited; export those with --step 0 --merge.")
        for warning in (*export.warnings, *untrained_expert_notes(checkpoint, self.family)):
            warn(warning)
