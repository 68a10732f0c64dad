"""Whether a recipe may carry on from a run's checkpoints. Nothing here needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.changes import changed_clips, describe_clips
from kinoloom.app.runs.fingerprint import differences, stored_fingerprint
from kinoloom.core.errors import InputError
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint, CheckpointStore


def newest_checkpoint(recipe: Recipe, checkpoints: CheckpointStore, ranks: Ranks) -> Checkpoint | None:
    """The checkpoint to resume from. One of another run is refused, and so is a start that would forget this one's."""
    run, found = Run(Path(recipe.output)), checkpoints.newest(ranks)
    if found and found.manifest["run"] != run.record.get("id"):
        branch = f"; to carry on from these, also set train.branch_from={found.location}"
        raise InputError(
            f"{checkpoints.location} holds checkpoints, but not those of {run.folder}. Give each run its own "
            f"train.checkpoints{'' if recipe.train.branch_from else branch}."
        )
    if not found and run.checkpoints != checkpoints and ranks.on_rank0(run.checkpoints.steps):
        raise InputError(
            f"{run.folder} keeps its checkpoints in {run.checkpoints.location}, and {checkpoints.location} has none; "
            "set train.checkpoints as before, or copy them there first."
        )
    return found


def as_trained(corpus: Corpus, recipe: Recipe) -> Corpus:
    """Where the only clips that have changed are damaged or excluded ones, a run keeps the index that it began with."""
    run = Run(Path(recipe.output))
    forgiven = {entry["clip"] for entry in run.damage.read()} | {each.clip for each in recipe.train.exclude}
    if not forgiven or not run.checkpoints.steps():
        return corpus
    kept = {source: run.index(place) for place, source in enumerate(corpus.sources)}

    def restored(source: Source) -> Source:
        changes = changed_clips(Index(kept[source]), source.index) if kept[source].exists() else {}
        changed = {name for names in changes.values() for name in names}
        return (
            Source(source.settings, Index(kept[source]), source.geometry) if changed and changed <= forgiven else source
        )

    return Corpus([list(map(restored, parts)) for parts in corpus.parts])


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
    if not changes:
        return
    train = recipe.train
    new = f"output={run.folder}-2" + (f" train.checkpoints={train.checkpoints}-2" if train.checkpoints else "")
    lines = [
        f"{run.folder} has trained {checkpoint.step} steps, and these changes would alter them:",
        *(f"  {change}" for change in changes),
        f"Undo them to resume; a clip that is lost or damaged may go in train.exclude, with from_step = "
        f"{checkpoint.step + 1}. Or start a new run from its weights, by adding",
        f"  {new} model.path={run.folder}" + (" train.branch_from=" if train.branch_from else ""),
        "or, to keep its optimizer and step as well,",
        f"  {new} train.branch_from={checkpoint.location}",
    ]
    raise InputError("\n".join(lines))
