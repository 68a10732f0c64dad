"""The page of a run, or of several side by side."""

import json
import math
import os
from collections.abc import Sequence
from datetime import timedelta
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import count, quoted
from kinoloom.tools.report.choosing import spread, varying
from kinoloom.tools.report.curves import health_charts, loss_charts
from kinoloom.tools.report.evaluations import evaluations
from kinoloom.tools.report.galleries import Gallery, Tile
from kinoloom.tools.report.page import figure, write_page
from kinoloom.tools.report.records import Records
from kinoloom.tools.report.verdict import Verdict, verdict_of

_CHECKPOINTS = 8


class Step(NamedTuple):
    """A step that the report lists, such as one with a high loss."""

    step: int
    task: str
    loss: float | None
    usual: float | None
    """The median loss of the steps around it."""
    clips: list[tuple[str, float | None]]
    """Its clips with their own losses, highest first. A loss that is not finite is None."""


class Choice(NamedTuple):
    """A run's verdict, with what to do next."""

    run: Records
    verdict: Verdict
    files: list[str]
    """What `lora.export` wrote of the chosen step."""
    commands: dict[str, str]
    """Command lines, by what they are for."""


def write_run_report(runs: Sequence[Run], path: Path) -> None:
    """Write the page. Videos are linked, not copied, so it must stay with the runs' folders."""
    found = [Records(run, name) for run, name in zip(runs, _names(runs), strict=True)]
    write_page(
        "run.html",
        path,
        runs=found,
        families=sorted({each.record.get("model", {}).get("family", "") for each in found}),
        size=found[0].record.get("shape", {}).get("size", (16, 9)),
        headlines=[_headlines(each) for each in found],
        choices=[choice for each in found if (choice := _choice(each))],
        evaluations=evaluations(found, path),
        samples=_samples(found, path),
        losses=loss_charts(found),
        staged=[each for each in found if len(each.stages) > 1],
        health=health_charts(found),
        steps=[_notable_steps(each) for each in found],
        differences=_differences([each.recipe for each in found]),
    )


def _choice(run: Records) -> Choice | None:
    with run.reading(run.run.held_out.path):
        verdict, folder = verdict_of(run.run, run.held_out), quoted(str(run.run.folder))
        files = [f"loras/{file.name}" for file in run.run.lora_files(verdict.step)] if verdict.step else []
        commands = {}
        if verdict.step and not files:
            commands["To export it"] = f"kinoloom export {folder} --step {verdict.step} --format FORMAT --out FOLDER"
        items = "" if any(run.run.samples.glob("step-*")) else " --items PROMPTS.txt"
        commands["To judge by eye, as a loss cannot see likeness"] = f"kinoloom eval {folder} --grid{items}"
        return Choice(run, verdict, files, commands) if run.history.step else None
    return None


def _differences(recipes: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Each recipe's value of the keys on which they differ."""

    def shown(recipe: dict[str, Any], key: str) -> str:
        return json.dumps(recipe[key], default=str, ensure_ascii=False) if key in recipe else "–"

    return {key: [shown(recipe, key) for recipe in recipes] for key in varying(recipes) if key != "output"}


def _names(runs: Sequence[Run]) -> list[str]:
    """The folders' names, or as much of their paths as tells them apart."""
    folders = [run.folder.resolve() for run in runs]
    names = [folder.name for folder in folders]
    if len(set(names)) == len(set(folders)):
        return names
    shared = len(os.path.commonprefix([folder.parts for folder in folders]))  # noqa: RUF071 (drives may differ)
    return [str(Path(*folder.parts[shared:])) for folder in folders]


def _headlines(run: Records) -> dict[str, tuple[str, str]]:
    """Figures by name, each with a note."""
    history, planned = run.history, run.record.get("steps") or run.recipe.get("train.steps")
    done = history.step
    lines = {"Steps": (figure(done), f"of {figure(planned)}" if planned else "")}
    if begun := [stage.epochs for stage in run.stages[1:] if stage.first_step <= done]:
        lines["Epochs"] = figure(round(begun[-1].done_by(done), 1)), f"now of {count(begun[-1].steps, 'step')} each"
    elif epoch_steps := run.stages[0].epochs.steps if run.stages else run.record.get("epoch_steps"):
        lines["Epochs"] = figure(round(done / epoch_steps, 1)), f"each of {count(epoch_steps, 'step')}"
    if len(recent := history.recent_losses()):
        lines["Loss"] = figure(recent.mean()), f"mean of the last {len(recent)}" if len(recent) > 1 else "at the end"
    for expert in history.experts:
        own = count(int(history.loss(expert=expert).counts.sum()), "step")
        lines[f"Loss, {expert}"] = figure(history.recent_losses(expert).mean()), f"after {own} of its own"
    # Losses compare only while the held-out clips are the same ones.
    alike = [entry for entry in run.held_out if entry.get("fingerprint") == run.held_out[-1].get("fingerprint")]
    if held := [(entry["loss"], entry["step"]) for entry in alike if entry.get("loss") is not None]:
        lines["Held-out loss"] = figure(held[-1][0]), "best {} at step {}".format(*map(figure, min(held)))
    if seconds := float(history.column("seconds").sums.sum()):
        waited = history.column("data_wait_seconds").sums.sum() / seconds
        lines["Training time"] = str(timedelta(seconds=round(seconds))), f"{waited:.0%} waiting for data"
    if run.data:
        rejected = sum(group["count"] for source in run.data for group in source["rejected"])
        lines["Clips"] = figure(sum(source["used"] for source in run.data)), f"{rejected:,} left out"
    return lines


def _samples(runs: Sequence[Records], page: Path) -> Gallery:
    cells: list[Tile] = []
    for run in runs:
        listings = sorted(run.run.samples.glob("step-*/samples.json"))
        for listing in spread(listings, max(_CHECKPOINTS // len(runs), 1)):
            with run.reading(listing):
                settings = run.among(runs) | {"step": int(listing.parent.name.removeprefix("step-"))}
                cells += [Tile.of(entry, listing.parent, page, **settings) for entry in run.read(listing)]
    return Gallery.of(cells)


def _notable_steps(run: Records) -> dict[str, list[Step]]:
    def listed(line: str, usual: float) -> Step:
        entry = json.loads(line)
        clips = zip_longest(entry.get("samples", ()), entry.get("sample_losses", ()))
        ranked = sorted(clips, key=lambda each: -math.inf if each[1] is None else -each[1])
        level = usual if math.isfinite(usual) else None
        return Step(entry["step"], entry.get("task", ""), entry.get("loss"), level, ranked)

    high, above = run.history.notable()
    lists = {
        "Highest loss": high,
        "Furthest above their neighbours": above,
        f"Skipped as not finite: {run.history.skipped_count:,}": run.history.skipped,
    }
    return {title: [listed(each.line, each.usual) for each in steps] for title, steps in lists.items() if steps}
