"""A run's stages from its first step to its last: those that its history holds, and those that its recipe gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.fingerprint import resume_fingerprint
from kinoloom.app.runs.history import RecordedStage, recorded_stage
from kinoloom.app.runs.resuming import stage_changes
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.stages import StagedDraws
from kinoloom.data.settings.rigs import views
from kinoloom.families.base import Family

_EVER = 10**18
"""A step by which every exclusion has begun."""


@dataclass(frozen=True)
class Stage:
    """A stretch of steps with one recipe and one corpus."""

    first_step: int
    recipe: Recipe
    """The recipe in force, which has no `[[stages]]`."""
    corpus: Corpus
    stored_indexes: Sequence[Path] = ()
    """Where the run keeps the indexes that it has trained this stage with, or else those of its checkpoint."""

    def within(self, recipe: Recipe) -> Recipe:
        """This stage's tables in a recipe that has been settled since."""
        return recipe.replace(train=self.recipe.train, data=self.recipe.data, stages=())

    def fingerprint(self, family: Family) -> dict[str, Any]:
        return resume_fingerprint(self.recipe, family, self.corpus, _EVER)


@dataclass(frozen=True)
class Timeline:
    """A run's `past` stages, which an amendment has closed, and then its recipe's `own`. `draws` has those of both."""

    family: Family
    past: Sequence[RecordedStage]
    own: Sequence[Stage]
    draws: StagedDraws
    done: int
    """The step of the checkpoint that the run goes on from, or 0."""
    steps: int
    """The run's last step."""
    recorded: Sequence[RecordedStage] = ()
    """The stages as the run's folder has them now."""

    @property
    def amended_at(self) -> list[int]:
        """The first step of each amendment."""
        return [each.first_step for each in self.past if each.amended] + [self.own[0].first_step] * bool(self.past)

    @property
    def trained(self) -> list[Stage]:
        """The recipe's own stages that have begun. There are none when it is about to be amended."""
        return [each for each in self.own if each.first_step <= self.done]

    @property
    def ahead(self) -> list[Stage]:
        """The stages that have steps to come, or else the last one."""
        return list(self.own[self.own.index(self.stage_at(self.done + 1)) :])

    @property
    def largest(self) -> Stage:
        """The stage ahead with the longest samples, for which the VAE's tile is chosen."""
        return max(self.ahead, key=lambda stage: most_tokens(self.draws_of(stage)))

    @property
    def final(self) -> Draws:
        """The draws of the last stage, whose sizes the held-out loss and validation have throughout."""
        return self.draws_of(self.own[-1])

    @property
    def tasks(self) -> set[str]:
        """The tasks of every stage, which together decide the weights that train."""
        return {pool.task for draws in self.draws.stages for pool in draws.plan.pools}

    def stage_at(self, step: int) -> Stage:
        """The recipe's own stage that a step lies in, or the first for an earlier step."""
        return next((each for each in reversed(self.own) if each.first_step <= step), self.own[0])

    def draws_of(self, stage: Stage) -> Draws:
        return self.draws.of(stage.first_step)

    def steps_of(self, first_step: int) -> range:
        """The steps of the stage that begins with one."""
        later = (each.first_step for each in self.draws.stages if each.first_step > first_step)
        return range(first_step, min(next(later, _EVER), max(self.steps, self.done) + 1))

    @cached_property
    def records(self) -> list[RecordedStage]:
        """Every stage as the run's history is to record it."""
        records, before = list(self.past), {each.first_step: each for each in self.recorded}
        for stage in self.own:
            step, fingerprint = stage.first_step, stage.fingerprint(self.family)
            if step <= self.done and step in before:
                changes = before[step].changes
            elif records:
                indexes = [source.index for source in self.draws.of(step - 1).sources]
                changes = stage_changes(records[-1].fingerprint, fingerprint, stage.recipe, stage.corpus, indexes)
            else:
                changes = []
            amended = bool(self.past) and stage is self.own[0]
            records.append(recorded_stage(self.draws_of(stage), fingerprint, changes, amended=amended))
        return records

    def last_step_as_recorded(self) -> int:
        """The last step whose draws are still those that the folder records.

        Steps that were taken after the checkpoint, and lost, keep their notes of damaged clips only up to here.
        """
        if not self.recorded:
            return self.done if self.past or len(self.own) > 1 else _EVER
        then, now = (
            {each.first_step: each.fingerprint for each in side if each.first_step > self.done}
            for side in (self.recorded, self.records)
        )
        return min((step - 1 for step in then | now if then.get(step) != now.get(step)), default=_EVER)

    def reached(self) -> "Timeline":
        """Without the planned stages that begin after the run's last step."""
        own = [each for each in self.own if each.first_step <= max(self.steps, self.done) or each is self.own[0]]
        return replace(self, own=own, draws=StagedDraws(self.draws.stages[: len(self.past) + len(own)]))


def most_tokens(draws: Draws) -> int:
    """The tokens of a stage's largest sample."""
    sources = ((draws.sources[pool.source], pool.windows.shapes[-1]) for pool in draws.plan.pools)
    return max(views(source.settings) * source.geometry.tokens(*shape) for source, shape in sources)


def describe_stages(timeline: Timeline) -> Iterator[str]:
    """The lines in which `train` lists a run's stages, if it has several."""
    if len(timeline.draws.stages) == 1:
        return
    for number, stage in enumerate(timeline.records, 1):
        yield f"Stage {number}, from step {stage.first_step:,}{', amended' * stage.amended}"
        yield from (f"  {change}" for change in stage.changes)
