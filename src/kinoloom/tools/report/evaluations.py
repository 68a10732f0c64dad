"""The folders under a run's `eval/`. Those of the same name in several runs are joined, to compare cell by cell."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kinoloom.tools.report.choosing import keys_of, varying
from kinoloom.tools.report.galleries import Gallery, Tile
from kinoloom.tools.report.records import Records


class Group(NamedTuple):
    """The scores of the videos that share their settings, apart from the seed."""

    settings: dict[str, Any]
    scores: dict[str, dict[str, Any]]
    """Each has a `mean`, a `count`, and an interval from `low` to `high`."""


class Table(NamedTuple):
    groups: list[Group]
    settings: list[str]
    """The names of the settings that tell the groups apart."""
    scores: list[str]


@dataclass
class Evaluation:
    """The results of one `eval/` folder, from every run that has a folder of that name."""

    title: str
    cells: list[Tile] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    losses: list[Group] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def add(self, results: dict[str, Any], folder: Path, page: Path, run: dict[str, Any]) -> None:
        self.cells += [Tile.of(entry, folder, page, **run) for entry in results.get("cells", ())]
        self.groups += [Group(run | each["settings"], dict(each["scores"])) for each in results.get("groups", ())]
        name = "held-out loss" if results.get("held_out", True) else "loss on training clips"
        self.losses += [
            Group(run | {"step": each["step"]}, {name: each | {"mean": each["loss"], "count": each.get("clips")}})
            for each in results.get("losses", ())
        ]
        self.left_out += results.get("left_out", ())

    @property
    def gallery(self) -> Gallery:
        return Gallery.of(self.cells)

    @property
    def tables(self) -> list[Table]:
        return [
            Table(groups, _distinguishing([each.settings for each in groups]), scores)
            for groups in (self.groups, self.losses)
            if (scores := keys_of(each.scores for each in groups))
        ]


def _distinguishing(settings: list[dict[str, Any]]) -> list[str]:
    """The settings that vary, and always `run`, so that a score names its run even if no other run has one."""
    return [name for name in keys_of(settings) if name == "run" or name in varying(settings)]


def evaluations(runs: Sequence[Records], page: Path) -> list[Evaluation]:
    found: dict[str, Evaluation] = {}
    for run in runs:
        for path in sorted(run.run.folder.glob("eval/*/results.json")):
            with run.reading(path):
                name, results = path.parent.name, json.loads(path.read_bytes())
                evaluation = found.setdefault(name, Evaluation(results.get("title") or name))
                evaluation.add(results, path.parent, page, run.among(runs))
    return list(found.values())
