"""Generated videos, laid out as prompts by whatever was varied: checkpoints, runs or the settings of a sweep."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from kinoloom.io.media import IMAGE_SUFFIXES
from kinoloom.tools.report.choosing import spread, varying
from kinoloom.tools.report.page import link

Settings = tuple[tuple[str, Any], ...]

_MOST_CELLS = 480
"""A browser refuses to load many more videos than this in one page."""


class Picture(NamedTuple):
    """A video or an image."""

    name: str
    url: str
    moving: bool

    @classmethod
    def at(cls, name: str, file: Path, page: Path) -> "Picture":
        return cls(name, link(file, page), file.suffix.lower() not in IMAGE_SUFFIXES)


@dataclass(frozen=True)
class Tile:
    """One generated video in a gallery, with its inputs, settings and scores."""

    row: tuple[str, str, str]
    """Its item, prompt and task."""
    picture: Picture | None
    """None if the file is gone."""
    inputs: list[Picture]
    settings: dict[str, Any]
    scores: dict[str, float]

    @classmethod
    def of(cls, entry: dict[str, Any], folder: Path, page: Path, **settings: Any) -> "Tile":
        """An entry of `samples.json` or `results.json`, whose files are relative to `folder`."""

        def picture(name: str, file: str | None) -> Picture | None:
            return Picture.at(name, folder / file, page) if file and (folder / file).is_file() else None

        prompt, file = entry.get("prompt") or "", entry.get("file")
        inputs = (picture(each["name"], each.get("file")) for each in entry.get("inputs", ()))
        return cls(
            (str(entry.get("item", file)), prompt, entry.get("task") or ""),
            picture(prompt, file),
            [each for each in inputs if each],
            settings | entry.get("settings", {}),
            entry.get("scores", {}),
        )


class Row(NamedTuple):
    """The videos of one prompt."""

    prompt: str
    task: str
    inputs: list[Picture]
    """The inputs that all its cells share."""
    cells: list[list[Tile]]
    """The tiles in each column."""
    settings: Settings = ()
    """What tells it from the other rows of its prompt."""


@dataclass(frozen=True)
class Gallery:
    """A grid of videos, with a row for each prompt and a column for each combination of the settings that vary."""

    columns: list[Settings]
    """Empty where the videos make no grid. Each row then has one cell, and the rows wrap to fill the page."""
    rows: list[Row]
    shared: Settings
    hidden: int
    """How many videos were left out, to keep the page quick."""

    @classmethod
    def of(cls, cells: Sequence[Tile]) -> "Gallery":
        # Checkpoints by strengths would make one long row, so each strength gets its own.
        down = ["strength"] if {"step", "strength"} <= {*varying([cell.settings for cell in cells])} else []
        by_prompt = defaultdict(list)
        for cell in cells:
            by_prompt[cell.row].append(cell)
        by_row = defaultdict(list)
        for cell in chain(*by_prompt.values()):
            by_row[cell.row, tuple((name, cell.settings.get(name)) for name in down)].append(cell)
        names = {name: None for row in by_row.values() for name in varying([cell.settings for cell in row])}

        def column(cell: Tile) -> Settings:
            return tuple((name, cell.settings[name]) for name in names if name in cell.settings)

        columns = list({repr(column(cell)): column(cell) for cell in cells}.values())
        if len(columns) < 2 or len(columns) * len(by_row) > 3 * len(cells):
            columns, rows = [], [Row(*cell.row[1:], cell.inputs, [[cell]]) for cell in spread(cells, _MOST_CELLS)]
        else:
            columns, rows = spread(columns, _MOST_CELLS // 8), []
            for ((_, prompt, task), own), row in spread(list(by_row.items()), _MOST_CELLS // len(columns)):
                placed = [[cell for cell in row if column(cell) == each] for each in columns]
                # Checkpoints and seeds see the same inputs, but a sweep may change them.
                same = set(names) <= {"run", "step", "seed"} or all(cell.inputs == row[0].inputs for cell in row)
                rows.append(Row(prompt, task, row[-1].inputs if same else [], placed, own))
        changing = varying([cell.settings for cell in cells])
        shared = tuple(item for cell in cells[:1] for item in cell.settings.items() if item[0] not in changing)
        return cls(columns, rows, shared, len(cells) - sum(len(each) for row in rows for each in row.cells))
