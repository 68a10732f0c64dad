"""Reading a run's folder for its report. Any file may be absent, and an unreadable one costs only its own section."""

import json
import math
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kinoloom.engine.checkpoint.log import Log
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.storage import redact
from kinoloom.tools.report.choosing import keys_of
from kinoloom.tools.report.history import History
from kinoloom.tools.report.stages import Stage, read_stages


class Records:
    """A run's recipe, record and logs, and the `faults` met in reading them."""

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name = run, name
        self.faults: list[str] = []
        self.history = History.of(run.metrics, saves.step if (saves := run.saves) else math.inf)
        self.record = self.read(run.folder / "run.json")
        self.data = self.read(run.folder / "data.json", lambda text: json.loads(text)["sources"]) or []
        self.recipe_text = redact(run.recipe.read_text("utf-8", "replace")) if run.recipe.is_file() else ""
        self.recipe = dict(_flat(self.read(run.recipe, lambda text: tomllib.loads(redact(text)))))
        self.stages: list[Stage] = self.read(run.stages, read_stages) or []
        self.damage = self._log(run.damage)
        self.held_out = self._log(run.held_out)
        self.held_out_steps = [entry["step"] for entry in self.held_out]
        self.held_out_losses: list[Any] = [entry.get("loss") for entry in self.held_out]

    def among(self, runs: Sequence["Records"]) -> dict[str, Any]:
        """The setting that tells this run's videos and scores from the others', if there are others."""
        return {"run": self.name} if len(runs) > 1 else {}

    def held_out_by(self, part: str) -> dict[str, list[Any]]:
        """The held-out losses of each of the `tasks` or `sigmas`, with None where one was not measured."""
        tables = [entry.get(part, {}) for entry in self.held_out]
        return {name: [table.get(name) for table in tables] for name in keys_of(tables)}

    def read(self, path: Path, parse: Callable[[str], Any] = json.loads) -> Any:
        """What a file holds, or an empty table."""
        with self.reading(path):
            if path.is_file():
                return parse(path.read_text("utf-8"))
        return {}

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Note on the page that a file is not as it should be, and go on: a report must not stop training."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            self.faults.append(f"{path} could not be read, and is left out: {error!r}")

    def _log(self, log: Log) -> list[dict[str, Any]]:
        with self.reading(log.path):
            return sorted(log.read(), key=lambda entry: entry["step"])
        return []


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A recipe's values, each under its dotted key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value):
        for place, inner in enumerate(value):
            yield from _flat(inner, f"{key}[{place}]")
    else:
        yield key, value
