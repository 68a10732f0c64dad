"""Where a run's first weights come from, and whether a recipe may carry on from a checkpoint."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.cache.keys import Keys
from kinoloom.checkpoint.catalogue import Checkpoint
from kinoloom.checkpoint.past import changed_clips, changed_settings, flatten
from kinoloom.checkpoint.run import Run
from kinoloom.commands.runs import Trained
from kinoloom.data.draws import Draws
from kinoloom.data.index import Index
from kinoloom.errors import InputError
from kinoloom.families.base import CODEC, TEXT, Family
from kinoloom.recipe import Recipe
from kinoloom.settings import is_url
from kinoloom.weights.layers import Layer
from kinoloom.workers import Team


@dataclass(frozen=True)
class Lineage:
    recipe: Recipe
    family: Family
    draws: Draws
    run: Run

    def past(self, step: int, keys: Keys) -> dict[str, Any]:
        """All that steps up to `step` depend on, but the base weights. Files count by content, so they may move."""
        recipe, earlier = self.recipe, Run.holding(self.recipe.model.path)
        values: dict[str, Any] = {
            "seed": recipe.seed,
            "model": self.family.settings.chosen() | {"path": None},
            "train": recipe.train.past(step),
            "lora": recipe.lora.plain() if recipe.lora else {},
            "encoders": {name: keys.encoder(name) for name in (CODEC, TEXT)},
            "earlier run": earlier.record["id"] if earlier else self._lost_parent(),
        }
        for place, source in enumerate(self.draws.sources):
            values[f"data[{place}]"] = source.settings.chosen() | {"clips": source.index.fingerprint(source.used)}
        return {name: value for name, value in flatten(values).items() if value is not None and not _is_place(value)}

    def check(self, checkpoint: Checkpoint, now: dict[str, Any]) -> None:
        """Refuse to resume if any of `now` differs from what the checkpoint was trained with."""
        then = {name: value for name, value in checkpoint.manifest["past"].items() if name != "weights" or name in now}
        changes = [change for change in changed_settings(then, now) if ".clips: " not in change]
        for place, source in enumerate(self.draws.sources):
            key, kept = f"data[{place}].clips", self.run.index(place)
            if then.get(key) != now[key]:
                found = list(changed_clips(Index(kept), source.index)) if kept.exists() else []
                changes += [f"data[{place}] {change}" for change in found or ["has other clips, or another order"]]
        if changes:
            folder = self.run.folder
            raise InputError(
                f"{folder} has trained {checkpoint.step} steps, and these changes would alter them:\n  "
                + "\n  ".join(changes)
                + "\nUndo them to resume. Or start a new run from its weights, by adding\n"
                f"  output={folder}-2 model.path={folder}\n"
                "or, to keep its optimizer and step as well,\n"
                f"  output={folder}-2 train.branch_from={checkpoint.location}"
            )

    def branch(self, team: Team) -> Checkpoint | None:
        """The checkpoint that a new run carries on from. Its run's log and inherited weights come along."""
        location = self.recipe.train.branch_from
        if location is None:
            return None
        parent = None if is_url(location) else Run.holding(location)
        checkpoint = (
            parent.checkpoint(None, team) if parent and parent.folder == Path(location) else Checkpoint.open(location)
        )
        if faults := checkpoint.faults(team):
            raise InputError(f"train.branch_from {location} is damaged ({faults[0]}); name another checkpoint.")
        if parent and team.rank == 0:
            self._copy_inherited(parent)
            self.run.metrics.rewind(checkpoint.step, parent.metrics)
        return checkpoint

    def inherit(self, team: Team) -> Layer | None:
        """Keep an earlier run's weights in this one. Its adapter is returned instead, if this run continues it."""
        earlier, lora = Run.holding(self.recipe.model.path), self.recipe.lora
        if earlier is None:
            return None
        trained = Trained.open(self.recipe.model.path or "")
        top, before = Layer.of(earlier.checkpoint(trained.step, team)), trained.recipe.lora
        continues = lora and before and not lora.path and (lora.rank, lora.targets) == (before.rank, before.targets)
        if team.rank == 0:
            self._copy_inherited(earlier)
            if not continues:
                top.write(self.run.inherited / f"{len(list(self.run.inherited.glob('*'))):02d}")
        return top if continues else None

    def _copy_inherited(self, earlier: Run) -> None:
        shutil.rmtree(self.run.inherited, ignore_errors=True)
        if earlier.inherited.exists():
            shutil.copytree(earlier.inherited, self.run.inherited)

    def _lost_parent(self) -> str | None:
        parent = self.run.record.get("parent")
        named = parent and self.recipe.model.path and Path(parent["path"]).name == Path(self.recipe.model.path).name
        return parent["id"] if parent and named else None


def _is_place(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_place, value))
    return isinstance(value, str) and (is_url(value) or Path(value).is_absolute())
