"""`results.json`: what an evaluation made, and its scores with their intervals."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from kinoloom.core.files import write_text

FORMAT = 1

_NORMAL_95 = 1.959963984540054


def write_results(folder: Path, title: str, cells: Sequence[dict[str, Any]], **extra: Any) -> dict[str, Any]:
    """Write `folder/results.json`, and return its content.

    Each cell has `name`, `file`, `item`, `prompt`, `task`, `inputs`, `settings` and `scores`. Cells whose settings
    differ only in the seed form a group. An item's seeds are not independent, so they are averaged and count once.
    """
    found: dict[str, dict[str, dict[str, list[float]]]] = {}
    for cell in cells:
        group = found.setdefault(json.dumps({k: v for k, v in cell["settings"].items() if k != "seed"}), {})
        for name, value in cell["scores"].items():
            group.setdefault(name, {}).setdefault(cell["item"], []).append(value)
    groups = [
        {
            "settings": json.loads(settings),
            "scores": {name: interval(list(map(fmean, items.values()))) for name, items in scores.items()},
        }
        for settings, scores in found.items()
    ]
    results = {"format": FORMAT, "title": title, **extra, "cells": list(cells), "groups": groups}
    write_text(folder / "results.json", json.dumps(results, indent=1))
    return results


def interval(values: Sequence[float]) -> dict[str, Any]:
    """The mean and its 95% confidence interval: Student's t, or Wilson's for 0s and 1s. One value has no interval."""
    mean, count = fmean(values), len(values)
    if count < 2 or not math.isfinite(mean):
        return {"mean": mean, "low": None, "high": None, "count": count}
    if set(values) <= {0, 1}:
        weight = _NORMAL_95**2 / count
        middle, margin = mean + weight / 2, math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
        low, high = ((middle + side * margin) / (1 + weight) for side in (-1, 1))
        return {"mean": mean, "low": max(low, 0.0), "high": min(high, 1.0), "count": count}
    margin = _student(count - 1) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "low": mean - margin, "high": mean + margin, "count": count}


def _student(freedom: int) -> float:
    """The t that |T| stays below 95% of the time. With t = √n·tan θ, the density of θ is as cosⁿ⁻¹ θ."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
