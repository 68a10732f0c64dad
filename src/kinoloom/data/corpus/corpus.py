"""All the sources of a recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.registry import format_of
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.numbering import Windows

ONE_GROUP = (
    "as all its clips are of one video or one split_group, which is held out whole or not at all; "
    "add footage from other videos, or remove held_out"
)
_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Pool:
    """The windows of one source that serve one task. Each pool has an order of its own."""

    source: int
    task: str
    weight: float
    windows: Windows


@dataclass(frozen=True)
class Corpus:
    """The scanned sources of a recipe."""

    parts: Sequence[Sequence[Source]]
    """For each `[[data]]` table, the data sets that it describes: usually one."""

    @classmethod
    def scan(cls, tables: Sequence[DataSettings], geometry: Geometry, scanner: Scanner) -> "Corpus":
        listening = replace(scanner, listens="always")
        indexed = (format_of(table).index(table, listening if table.audio else scanner, geometry) for table in tables)
        return cls([[Source(*part, geometry) for part in parts] for parts in indexed])

    @property
    def sources(self) -> list[Source]:
        return [source for parts in self.parts for source in parts]

    @property
    def window_count(self) -> int:
        """The training windows, with their repeats, of the sources that get steps."""
        return sum(source.window_count for source in self.sources if not source.settings.rests)

    def epoch_steps(self, batch: int) -> int:
        """The steps in an epoch: enough for as many samples as there are training windows, with their repeats."""
        return math.ceil(self.window_count / batch)

    def pools(self) -> list[Pool]:
        """The pools that training draws from. A table's weight is shared among its parts by their number of windows.

        Where no table has a weight, every part's is its number of windows.
        """
        self._check_sound()
        pools, number = [], 0
        proportional = len(self.parts) > 1 and not any(source.settings.weight for source in self.sources)
        for parts in self.parts:
            if any(source.settings.rests for source in parts):
                number += len(parts)
                continue
            found = [{task: source.windows(task, ~source.held_out) for task in source.tasks} for source in parts]
            sizes = [max(map(len, windows.values())) for windows in found]
            for source, by_task, size in zip(parts, found, sizes, strict=True):
                for task, windows in by_task.items():
                    if not len(windows):
                        raise InputError(_nothing_serves(source, task))
                    part = source.window_count if proportional else size / sum(sizes)
                    share = part * source.tasks[task] / math.fsum(source.tasks.values())
                    pools.append(Pool(number, task, (source.settings.weight or 1.0) * share, windows))
                number += 1
        if not pools:
            raise InputError("Every source has weight = 0, so there is nothing to train on; give one a weight.")
        return pools

    def check_tasks(self) -> None:
        """Refuse a task that a source's clips cannot serve, although they serve another, and sound that it lacks."""
        self._check_sound()
        for source in self.sources:
            for task in source.tasks:
                if source.used.any() and not source.serves[task].any():
                    raise InputError(_nothing_serves(source, task))

    def _check_sound(self) -> None:
        """Refuse a table that asks for sound and has none. A family's default does not ask."""
        for parts in self.parts:
            asked = [each for each in parts if each.settings.audio and "audio" in each.settings.model_fields_set]
            if any(each.used.any() for each in asked) and not any(
                (each.used & each.checks.has_sound).any() for each in asked
            ):
                raise InputError(
                    f"The source {asked[0].settings.source} says audio = true, but none of its usable clips has sound; "
                    "put a sound file of the same name beside each video, or set audio = false."
                )

    def held_out(self) -> list[Pool]:
        """The pools of held-out clips, which evaluation draws from."""
        pools = (
            Pool(number, task, 1.0, source.windows(task, source.held_out))
            for number, source in enumerate(self.sources)
            for task in source.tasks
            if not source.settings.rests
        )
        return [pool for pool in pools if len(pool.windows)]


def _nothing_serves(source: Source, task: str) -> str:
    where, rows = source.settings.source, np.flatnonzero(source.listed)
    total = len(rows)
    if total == 0:
        return f"The source {where} has no usable clip: it holds no video or image; check the path."
    if source.serves[task].any() and source.is_one_group:
        return f"Every clip of {where} is held out, {ONE_GROUP}."
    if source.serves[task].any():
        return f"Every clip of {where} that serves {task} is held out; lower held_out or add clips."
    refusals = (source.refusal(row, source.index[row], task) for row in rows[:_REASONS_SHOWN].tolist())
    lines = [f"  {refusal.reason}" for refusal in refusals if refusal]
    rest = [f"  and {total - len(lines):,} more; `kinoloom scan` lists them all."] if total > len(lines) else []
    return "\n".join([f"The source {where} has no usable clip for {task}:", *lines, *rest])
