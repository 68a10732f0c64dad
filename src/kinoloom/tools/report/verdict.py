"""Which checkpoint to keep, and why: the held-out loss, and among those that it cannot tell apart, the least drift."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kinoloom.core.settings import is_url
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import count
from kinoloom.tools.evaluation.results import interval

_LEAST_CLIPS = 4
_THIN = "The evidence is too thin to choose a checkpoint"
_MORE_CLIPS = f"Hold out at least {_LEAST_CLIPS} clips with `held_out` in [[data]], in a new run."

Entry = Mapping[str, Any]
"""A line of `held_out.jsonl`."""


class Candidate(NamedTuple):
    """A step that was measured, and whose checkpoint or exported file still exists."""

    step: int
    loss: float
    excess: float
    """How far its loss is above the lowest."""
    margin: float | None
    """Half the 95% interval of that, with each clip compared to itself. None for the lowest, or for too few clips."""
    drift: float | None

    @property
    def is_worse(self) -> bool:
        return self.margin is not None and self.excess > self.margin


@dataclass(frozen=True)
class Verdict:
    """The step to keep, or None if the evidence is too thin, with the reasons as sentences."""

    step: int | None
    reasons: Sequence[str]
    candidates: Sequence[Candidate] = ()

    @property
    def headline(self) -> str:
        return _THIN if self.step is None else f"Keep step {self.step:,}"


def verdict_of(run: Run, held_out: Sequence[Entry]) -> Verdict:
    """Judge a run by its `held_out` log. An object store is not asked what it holds: all steps count as kept there."""
    if is_url(run.checkpoints.location):
        return judge(held_out, {entry["step"] for entry in held_out})
    return judge(held_out, {*run.checkpoints.steps(), *run.exported_steps()})


def judge(held_out: Sequence[Entry], kept: set[int]) -> Verdict:
    """Choose among the `kept` steps. Only losses measured on the same windows as the last are compared."""
    entries = [each for each in held_out if each.get("fingerprint") == held_out[-1].get("fingerprint")]
    entries = [each for each in entries if each.get("loss") is not None and each["step"] <= max(kept, default=0)]
    if not held_out:
        return Verdict(None, ["No held-out loss has been measured, so nothing shows overfitting.", _MORE_CLIPS])
    usable = [each for each in entries if each["step"] in kept]
    if len(usable) < 2:
        remedy = 'Train on, or keep more with train.keep = "all" or lora.export.'
        return Verdict(None, ["Fewer than two of the kept checkpoints have a held-out loss.", remedy])

    best = min(usable, key=lambda each: each["loss"])
    candidates, clips = [_candidate(each, best) for each in usable], len(best.get("by_clip", ()))
    reasons = [f"Step {best['step']:,} has the lowest held-out loss, {best['loss']:.4g}."]
    if (lowest := min(entries, key=lambda each: each["loss"])) is not best:
        reasons[0] = (
            f"Of the kept steps, {best['step']:,} has the lowest held-out loss, {best['loss']:.4g}. Step "
            f"{lowest['step']:,} had {lowest['loss']:.4g}, but was not kept; eval.keep_best would have kept it."
        )
    if clips < _LEAST_CLIPS:
        basis = f"That rests on {count(clips, 'clip')}" if clips else "The log lacks each clip's loss"
        return Verdict(None, [*reasons, f"{basis}, so chance cannot be ruled out.", _MORE_CLIPS], candidates)
    if not (worse := sum(each.is_worse for each in candidates)):
        alike = f"On {count(clips, 'clip')}, no checkpoint differs from it by more than chance would."
        return Verdict(None, [*reasons, alike], candidates)

    reasons.append(f"On {count(clips, 'clip')}, it beats {worse} of the other {len(usable) - 1} by more than chance.")
    tied = [each for each in candidates if not each.is_worse and (each.margin is not None or not each.excess)]
    step, reason = _by_drift(tied, best["step"])
    reasons.append(reason)
    if len(tied) == 1 and best is entries[-1]:
        reasons.append("The loss was still falling at that step, so more training may do better.")
    return Verdict(step, reasons, candidates)


def _candidate(entry: Entry, best: Entry) -> Candidate:
    """Clips differ far more than checkpoints do, so the interval is that of each clip's own change."""
    own, theirs = entry.get("by_clip", {}), best.get("by_clip", {})
    changes = [own[clip] - theirs[clip] for clip in own if clip in theirs]
    spread = interval(changes) if entry is not best and len(changes) >= _LEAST_CLIPS else None
    margin = spread["high"] - spread["mean"] if spread else None
    return Candidate(entry["step"], entry["loss"], entry["loss"] - best["loss"], margin, entry.get("drift"))


def _by_drift(tied: Sequence[Candidate], best: int) -> tuple[int, str]:
    """The step that drifts least, of those `tied` with the one whose loss is the lowest, and a sentence on it."""
    drifts = {each.step: each.drift for each in tied if each.drift is not None}
    if best not in drifts:
        return best, "Drift from the base was not measured: that needs a LoRA, a trigger and eval.drift_windows."
    step, measure = min(drifts, key=drifts.__getitem__), "from the base on prompts without the trigger"
    if step == best:
        among = ", the least of the checkpoints with as good a loss" if len(drifts) > 1 else ""
        return best, f"Its drift {measure} is {drifts[best]:.3g}{among}."
    return step, (
        f"Step {step:,} is within chance of that loss, and drifts less {measure}: {drifts[step]:.3g} against "
        f"{drifts[best]:.3g}."
    )
