"""`kinoloom status`"""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kinoloom.app.results import StatusResult
from kinoloom.core.errors import InputError
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.status import Status, next_status
from kinoloom.io.storage import redact


def status(run: str | Path) -> StatusResult:
    """Say whether a run is training, how far it is, and why it ended. It works from any terminal or machine.

    Args:
        run: A run folder, or its URL.
    """
    opened = Run.at(run, records_only=True)
    found, killed = current_status(opened)
    saved = _last_saved(opened)
    if killed:
        error = f"The job on {found.host} has gone without a word: it was killed, or is cut off from the run."
        found = replace(found, state="failed", error=error, seconds_left=None)
    if found.phase == "starting":
        found = replace(found, step=saved, steps=opened.record.get("steps"))
    elif killed and not opened.mirror and found.stepped:
        found = replace(found, step=opened.metrics.last_step())
    return {
        "run": opened.location,
        "state": found.state,
        "killed": killed,
        "phase": found.phase,
        "step": found.step,
        "steps": found.steps,
        "loss": found.loss,
        "seconds_left": found.seconds_left,
        "checkpoint": {"step": saved, "location": redact(opened.checkpoints.place(saved))} if saved else None,
        "error": found.error,
        "host": found.host or None,
        "stepped": _moment(found.stepped),
        "updated": _moment(found.updated),
    }


def current_status(run: Run) -> tuple[Status, bool]:
    """A run's status, and whether the job that claims to be running has been killed."""
    last = Status.read(run)
    if last is None:
        return _without_status(run), False
    if last.state != "running":
        return last, False
    if last.is_from_here(run):
        with suppress(OSError):  # another user's lock cannot be tried
            locked, now = run.is_locked(), Status.read(run) or last
            return now, not locked and now.state == "running" and now.job == last.job
    later = next_status(run, last)
    return later or last, later is None


def _without_status(run: Run) -> Status:
    """What can be told of a run that an earlier release trained."""
    if not run.record:
        raise InputError(f"{run.location} is not a run folder; give the `output` of a recipe that has begun to train.")
    saved, steps = _last_saved(run), run.record.get("steps")
    found = Status("", "", phase="train", step=max(saved, run.metrics.last_step()), steps=steps)
    with suppress(OSError):
        if run.is_locked():
            return found
    return replace(found, state="finished" if steps and saved >= steps else "stopped")


def _last_saved(run: Run) -> int:
    if saves := run.saves:
        return saves.step
    return max(run.checkpoints.steps(), default=0) if run.record else 0


def _moment(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def show(result: StatusResult) -> str:
    state = result["state"] + (" (killed)" if result["killed"] else "")
    step = f"{result['step']:,}" + (f" of {result['steps']:,}" if result["steps"] else "")
    left, saved = result["seconds_left"], result["checkpoint"]
    rows = {
        "Run": result["run"],
        "State": state + (f" on {result['host']}" if result["state"] == "running" and result["host"] else ""),
        "Phase": result["phase"] if result["state"] in ("running", "failed") else None,
        "Step": step + (f", taken {_ago(result['stepped'])} ago" if result["stepped"] else ""),
        "Loss": None if result["loss"] is None else f"{result['loss']:.4f}",
        "Time left": None if left is None else timedelta(seconds=round(left)),
        "Checkpoint": f"step {saved['step']:,}, in {saved['location']}" if saved else "none yet",
        "Error": result["error"],
    }
    return "\n".join(f"{name:<12}{value}" for name, value in rows.items() if value is not None)


def _ago(moment: str) -> timedelta:
    return timedelta(seconds=max(round((datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()), 0))
