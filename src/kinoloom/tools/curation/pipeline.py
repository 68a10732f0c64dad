"""The order of curation's steps, and how a scheduler's jobs share them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kinoloom.core.files import digest
from kinoloom.core.parts import JobPart
from kinoloom.tools.curation.clipping import clip_rows
from kinoloom.tools.curation.decisions import Decisions
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.shots import CutOptions
from kinoloom.tools.curation.stage import Stage, run_stage
from kinoloom.tools.curation.store import Store

WORK = ".work"
"""The store's folder inside the output folder. It is hidden, so that a scan of the output folder passes over it."""


@dataclass
class Curation:
    """One run of `curate` over some footage."""

    out: Path
    stages: Sequence[Stage] = ()
    """What is done to each kept row after cutting, in order."""
    options: CutOptions = field(default_factory=CutOptions)
    failures: list[dict[str, str]] = field(default_factory=list)
    """The rows that a stage failed on."""

    @property
    def store(self) -> Store:
        return Store(self.out / WORK)

    def rows(self, footage: Sequence[Row]) -> list[Row]:
        """The manifest's rows for some footage. Only what the store lacks is computed."""
        self.failures.clear()
        rows = Decisions(self.out, self.store).apply(clip_rows(footage, self.options, self.store))
        for stage in self.stages:
            rows = run_stage(stage, rows, self.store, self.failures)
        return rows

    def do_part(self, footage: Sequence[Row], part: JobPart) -> int:
        """Fill the store for one job's share of the videos, and return how many of the other jobs have yet to.

        Each job records that it is done before it looks for the others, so the last to finish always gets 0.
        """
        self.rows([row for row in footage if part.owns(row.stream.digest)])
        settings = repr(self.options), [(stage.name, stage.identity(footage[0])) for stage in self.stages]
        job = digest([row.key for row in footage], settings, part.count)
        self.store.put("parts", f"{job}-{part.number}", True)
        return sum(not self.store.get("parts", f"{job}-{number + 1}") for number in range(part.count))
