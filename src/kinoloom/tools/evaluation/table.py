"""An evaluation's results as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kinoloom.io.console import count

_MOST_COLUMNS = 6
"""A table with more is turned on its side, to fit a terminal."""


def show(result: dict[str, Any]) -> str:
    """A table of losses and a table of scores, each with a column for every checkpoint or group."""
    losses, groups = result["losses"], result["groups"]
    parts = [result["title"]]
    if losses:
        rows = _settings([{name: loss[name] for name in ("step", "strength")} for loss in losses])
        rows["loss"] = [_estimate(loss["loss"], loss["low"], loss["high"], loss["clips"]) for loss in losses]
        for part, label in (("tasks", "  {}"), ("sigmas", "  σ {}")):
            rows |= {label.format(key): [f"{loss[part][key]:.4g}" for loss in losses] for key in losses[0][part]}
        parts.append(_table(rows))
    if groups:
        rows = _settings([group["settings"] for group in groups])
        for name in dict.fromkeys(name for group in groups for name in group["scores"]):
            found = (group["scores"].get(name) for group in groups)
            rows[name] = [_estimate(**each) if each else "" for each in found]
        parts.append(_table(rows))
    notes = ["± is a 95% interval, and n counts clips or items.", *(f"Left out {each}" for each in result["left_out"])]
    notes.append(f"{count(len(result['cells']), 'video')} and results.json are in {result['folder']}")
    if result["cells"]:
        notes.append(f"See them side by side in {Path(result['folder']).parents[1] / 'report.html'}")
    return "\n\n".join([*parts, "\n".join(notes)])


def _settings(columns: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """The step, and the settings in which the columns differ."""
    rows = {name: [str(column.get(name, "")) for column in columns] for name in columns[0]}
    return {name: row for name, row in rows.items() if name == "step" or len(set(row)) > 1}


def _estimate(mean: float, low: float | None, high: float | None, count: int) -> str:
    margin = "" if low is None or high is None else f" ± {max(high - mean, mean - low):.2g}"
    return f"{mean:.4g}{margin} (n={count})"


def _table(rows: dict[str, list[str]]) -> str:
    lines = [[name, *row] for name, row in rows.items()]
    if len(lines[0]) > 1 + _MOST_COLUMNS:
        lines = [[cell.strip() for cell in column] for column in zip(*lines, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
