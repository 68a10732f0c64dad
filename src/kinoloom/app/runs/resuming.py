"""Whether a recipe may carry on from a run's checkpoints. Nothing here needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.changes import changed_clips, describe_clips
from kinoloom.app.runs.fingerprint import differences, stored_fingerprint
from kinoloom.core.errors import InputError
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.rewrites import rewritten
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.io.console import quoted

_CHANGES_WHAT_LEARNS = ("model.trains", "lora.method", "lora.rank", "lora.factor")
"""Keys after whose change the checkpoint's optimizer may not fit, so that a branch is not offered."""


def check_fingerprint(recipe: Recipe, corpus: Corpus, checkpoint: Checkpoint, now: Mapping[str, Any]) -> None:
    """Refuse to resume if `now` differs from what the checkpoint was trained with. `now` may lack the weights' hash."""
    run = Run(Path(recipe.output))
    then = stored_fingerprint(checkpoint, run, recipe, corpus, now)
    if "weights" not in now:
        then.pop("weights", None)
    changes = [change for change in differences(then, now, recipe, corpus) if ".clips: " not in change]
    for place, source in enumerate(corpus.sources):
        key, kept = f"data[{place}].clips", run.index(place)
        if then.get(key) != now[key]:
            found = list(describe_clips(changed_clips(Index(kept), source.index))) if kept.exists() else []
            changes += [f"data[{place}] {change}" for change in found or ["has other clips, or another order"]]
        elif kept.exists():
            forgiven = {entry["clip"] for entry in run.damage.read()} | {each.clip for each in recipe.train.exclude}
            names = [name for name in rewritten(Index(kept), source.index) if name not in forgiven]
            changes += [f"data[{place}] {change}" for change in describe_clips({"rewritten in their shard": names})]
    if not changes:
        return
    train = recipe.train
    new = [f"output={run.folder}-2", *([f"train.checkpoints={train.checkpoints}-2"] if train.checkpoints else [])]
    from_weights = [*new, f"model.path={run.folder}", *(["train.branch_from="] if train.branch_from else [])]
    lines = [
        f"{run.folder} has trained {checkpoint.step} steps, and these changes would alter them:",
        *(f"  {change}" for change in changes),
        f"Undo them to resume; a clip that is lost or damaged may go in train.exclude, with from_step = "
        f"{checkpoint.step + 1}. Or start a new run from its weights, by adding",
        "  " + " ".join(map(quoted, from_weights)),
    ]
    if not any(change.startswith(_CHANGES_WHAT_LEARNS) for change in changes):
        branching = " ".join(map(quoted, [*new, f"train.branch_from={checkpoint.location}"]))
        lines += ["or, to keep its optimizer and step as well,", f"  {branching}"]
    raise InputError("\n".join(lines))
