"""Where a run's first weights come from, and whether a recipe may carry on from a checkpoint."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kinoloom.cache.keys import Keys
from kinoloom.checkpoint.catalogue import Checkpoint
from kinoloom.checkpoint.past import changed_clips, changed_settings, flatten
from kinoloom.checkpoint.run import Log, Run
from kinoloom.commands.runs import Trained
from kinoloom.data.draws import Draws
from kinoloom.data.index import Index
from kinoloom.errors import InputError
from kinoloom.export.adapters import read_adapter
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
        recipe, parent = self.recipe, self.parent()
        values: dict[str, Any] = {
            "seed": recipe.seed,
            "model": self.family.settings.chosen() | {"path": None},
            "train": recipe.train.past(step),
            "lora": recipe.lora.plain() if recipe.lora else {},
            "encoders": {name: keys.encoder(name) for name in (CODEC, TEXT)},
            "earlier run": parent and parent["id"],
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

    def parent(self) -> dict[str, str] | None:
        """The earlier run that `model.path` names, or that it named before that run was deleted."""
        path = self.recipe.model.path
        earlier = Run.holding(path)
        return {"id": earlier.record["id"], "path": path} if earlier and path else self.run.lost_parent(path)

    def begin(self, team: Team) -> tuple[Checkpoint | None, Layer | None]:
        """For a run with no checkpoint yet: the checkpoint that it branches from, or its starting adapter."""
        path, lora = self.recipe.model.path, self.recipe.lora
        if team.rank == 0 and (Run.holding(path) or not self.run.lost_parent(path)):
            shutil.rmtree(self.run.inherited, ignore_errors=True)
        checkpoint = self._branch(team)
        adapter = None if checkpoint else self._inherit(team)
        team.gather(None)  # the other ranks will read what the first has written
        return checkpoint, read_adapter(
            Path(lora.path), self.family
        ) if lora and lora.path and not checkpoint else adapter

    def _branch(self, team: Team) -> Checkpoint | None:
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
            for log in (parent.metrics, Log(parent.folder / "held_out.jsonl")):
                Log(self.run.folder / log.path.name).rewind(checkpoint.step, log)
        return checkpoint

    def _inherit(self, team: Team) -> Layer | None:
        """Keep an earlier run's weights in this one. Its adapter is returned instead, if this run continues it."""
        earlier, lora = Run.holding(self.recipe.model.path), self.recipe.lora
        if earlier is None:
            return None
        trained = Trained.open(self.recipe.model.path or "")
        top, before = Layer.of(earlier.checkpoint(trained.step, team)), trained.recipe.lora
        continues = lora and before and not lora.path and lora.rank >= before.rank and lora.targets == before.targets
        if team.rank == 0:
            self._copy_inherited(earlier)
            if not continues:
                top.write(self.run.inherited / f"{len(list(self.run.inherited.glob('*'))):02d}")
        return top if continues else None

    def _copy_inherited(self, earlier: Run) -> None:
        if earlier.inherited.exists():
            shutil.copytree(earlier.inherited, self.run.inherited)


def _is_place(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_place, value))
    return isinstance(value, str) and (is_url(value) or Path(value).is_absolute())
