"""Whether a recipe may carry on from a run's checkpoints. Nothing here needs torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kinoloom.app.recipe import Recipe
from kinoloom.app.recipe.staging import span_of
from kinoloom.app.runs.changes import changed_clips, describe_clips
from kinoloom.app.runs.fingerprint import VERSION, Fingerprint, differences, stored_fingerprint
from kinoloom.core.errors import InputError
from kinoloom.core.settings.marks import Span
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.rewrites import rewritten
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.io.console import quoted

if TYPE_CHECKING:
    from kinoloom.app.runs.timeline import Stage


class BegunStage(NamedTuple):
    """A stage of today's recipe that has begun, with the fingerprint that it gives the steps so far."""

    stage: "Stage"
    fingerprint: Fingerprint


def checkpoint_notes(trained: Sequence[BegunStage], amendments: Sequence[int]) -> dict[str, Any]:
    """What a checkpoint records of its steps: the fingerprint of its own stage, and any since the last amendment."""
    *earlier, last = trained
    notes: dict[str, Any] = {"past": last.fingerprint, "past_version": VERSION}
    if earlier or amendments:
        notes["stages"] = {
            "amended_at": list(amendments),
            "first_steps": [each.stage.first_step for each in trained],
            "earlier": [each.fingerprint for each in earlier],
        }
    return notes


def amended_at(checkpoint: Checkpoint) -> list[int]:
    """The first step of each amendment before a checkpoint."""
    return list(checkpoint.manifest.get("stages", {}).get("amended_at", ()))


def fingerprints_of(checkpoint: Checkpoint) -> dict[int, Fingerprint]:
    """The fingerprints that a checkpoint holds, by the first step of their stage. The last is of its own."""
    stages = checkpoint.manifest.get("stages", {"first_steps": [1], "earlier": []})
    return dict(zip(stages["first_steps"], [*stages["earlier"], checkpoint.manifest["past"]], strict=True))


def changes_since(checkpoint: Checkpoint, run: Run, trained: Sequence[BegunStage]) -> list[str]:
    """A line for each way in which `trained` differs from what a checkpoint was trained with.

    What is no key of a recipe, such as the hash of the weights, is compared only if `trained` has any of it.
    """
    stored, changes = fingerprints_of(checkpoint), []
    if (then := list(stored)[1:]) != (now := [each.stage.first_step for each in trained[1:]]):
        changes.append(f"stages: from steps {then} → {now}")
    for stage, fingerprint in trained:
        past = stored[max(step for step in stored if step <= stage.first_step)]
        past = stored_fingerprint(past, checkpoint, run, stage.recipe, stage.corpus, fingerprint)
        indexes = [Index(path) if path.exists() else None for path in stage.stored_indexes]
        changes += stage_changes(_known_to(past, fingerprint), fingerprint, stage.recipe, stage.corpus, indexes, run)
    return list(dict.fromkeys(changes))


def stage_changes(
    then: Fingerprint,
    now: Fingerprint,
    recipe: Recipe,
    corpus: Corpus,
    indexes: Sequence[Index | None],
    run: Run | None = None,
) -> list[str]:
    """How the fingerprint of `recipe` and `corpus` differs from an earlier one, which was taken over `indexes`."""
    changes = [change for change in differences(then, now, recipe, corpus) if ".clips: " not in change]
    excused = {each.clip for each in recipe.train.exclude} | {x["clip"] for x in (run.damage.read() if run else ())}
    for place, source in enumerate(corpus.sources):
        key, kept = f"data[{place}].clips", indexes[place] if place < len(indexes) else None
        found: list[str] = []
        if key not in then:
            found = ["is a new source"]
        elif then[key] != now[key]:
            found = list(describe_clips(changed_clips(kept, source.index))) if kept else []
            found = found or ["has other clips, or another order"]
        elif kept:
            names = [name for name in rewritten(kept, source.index) if name not in excused]
            found = list(describe_clips({"rewritten in their shard": names}))
        changes += [f"data[{place}] {change}" for change in found]
    gone = (key.removesuffix(".clips") for key in then if key.endswith("].clips") and key not in now)
    return changes + [f"{name} has been removed" for name in gone]


def fixed_keys(changes: Sequence[str], recipe: Recipe, span: Span = Span.RUN) -> list[str]:
    """The keys among some changes that hold for `span` or longer, and so cannot be amended."""
    keys = (re.split(r": |(?<=\]) ", change)[0] for change in changes)
    return [key for key in keys if span_of(key, recipe) >= span]


def check_family(recipe: Recipe, run: Run) -> None:
    """Refuse another family for a run that has saved, before that family's files are fetched and hashed."""
    if run.has_saved() and (family := run.record["model"]["family"]) != recipe.model.family:
        raise InputError(
            f"{run.location} is a run of {family}, and model.family cannot become {recipe.model.family}, even in an "
            f"amendment or a branch. Undo that, or start a new run, by adding\n  {_arguments(_new_places(recipe, run))}"
        )


def check_fingerprint(recipe: Recipe, run: Run, checkpoint: Checkpoint, trained: Sequence[BegunStage]) -> None:
    """Refuse to resume if `trained` differs from what the checkpoint was trained with."""
    if changes := changes_since(checkpoint, run, trained):
        raise _refusal(recipe, run, checkpoint, changes)


def check_amendment(recipe: Recipe, run: Run, checkpoint: Checkpoint, stage: BegunStage) -> None:
    """Refuse an amendment that changes what is fixed for the run, such as its encoders."""
    changes = changes_since(checkpoint, run, [stage])
    if fixed_keys(changes, recipe):
        raise _refusal(recipe, run, checkpoint, [change for change in changes if fixed_keys([change], recipe)])


def _known_to(then: Fingerprint, now: Mapping[str, Any]) -> Fingerprint:
    """`then` without what `now` is too early to know.

    Those are the hashes of the encoders and of the weights, and where a schedule ends if the recipe leaves that open.
    """
    unknown = {"weights", "train.decay_steps"} - now.keys()
    if not any(key.startswith("encoders.") for key in now):
        unknown |= {"earlier run", *(key for key in then if key.startswith("encoders."))}
    return {key: value for key, value in then.items() if key not in unknown}


def _refusal(recipe: Recipe, run: Run, checkpoint: Checkpoint, changes: Sequence[str]) -> InputError:
    step, fixed = checkpoint.step, fixed_keys(changes, recipe)
    lines = [f"{run.location} has trained {step} steps, and these changes would alter them:"]
    lines += [f"  {change}" for change in changes]
    if fixed:
        lines.append(f"No run can amend {', '.join(fixed)}, even with train.on_change=amend.")
    else:
        lines.append('As train.on_change is "refuse", there are three choices.')
        lines.append(f"To train with the changes from step {step + 1} on, add train.on_change=amend.")
    ignorable = all(key.partition(".")[0] in Recipe.model_fields for key in fixed)
    lines.append(
        f"To go on as before, undo them{', or add train.on_change=ignore' * ignorable}; a clip that is lost or damaged "
        f"may go in train.exclude, with from_step = {step + 1}."
    )
    return InputError("\n".join([*lines, *_ways_to_branch(recipe, run, checkpoint, changes)]))


def _ways_to_branch(recipe: Recipe, run: Run, checkpoint: Checkpoint, changes: Sequence[str]) -> Iterator[str]:
    new, unbranched = _new_places(recipe, run), ["train.branch_from="] * bool(recipe.train.branch_from)
    yield "Or branch a new run from its weights, by adding"
    yield "  " + _arguments([*new, f"model.path={run.location}", *unbranched])
    if not fixed_keys(changes, recipe, Span.BRANCHES):
        yield "or, to keep its optimizer and step as well,"
        yield "  " + _arguments([*new, f"train.branch_from={checkpoint.location}"])


def _new_places(recipe: Recipe, run: Run) -> list[str]:
    checkpoints = recipe.train.checkpoints
    return [f"output={run.location}-2", *([f"train.checkpoints={checkpoints}-2"] if checkpoints else [])]


def _arguments(overrides: Sequence[str]) -> str:
    return " ".join(map(quoted, overrides))
