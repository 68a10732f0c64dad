"""Working out a run's timeline from its recipe, its history and its checkpoint. Nothing here writes to the run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.recipe.defaults import begun_run, defaults_of
from kinoloom.app.recipe.staging import from_step, staged
from kinoloom.app.runs.dependencies import last_saved
from kinoloom.app.runs.fingerprint import resume_fingerprint
from kinoloom.app.runs.held_out_split import check_split, split_as_before
from kinoloom.app.runs.history import History, RecordedStage, recorded_stage, train_settings
from kinoloom.app.runs.kept_index import as_trained
from kinoloom.app.runs.rank_facts import corpus_facts
from kinoloom.app.runs.resuming import BegunStage, amended_at, changes_since, fingerprints_of, fixed_keys
from kinoloom.app.runs.timeline import Stage, Timeline
from kinoloom.core.errors import InputError
from kinoloom.core.workers import Ranks
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.table import Index
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.stages import StagedDraws
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.families.base import Family
from kinoloom.io.console import warn


class Steering:
    """A recipe and its scanned sources, from which the timeline follows for any checkpoint of its run.

    `scan` gives the corpus of a recipe without stages. Every rank works out the same timeline.
    """

    def __init__(self, recipe: Recipe, family: Family, ranks: Ranks, scan: Callable[[Recipe], Corpus]) -> None:
        self.recipe, self.family, self.run = recipe, family, Run.at(recipe.output)
        self.recipes = staged(recipe)
        self._ranks, self._scan, self._scanned = ranks, scan, list[tuple[Recipe, Corpus]]()
        self._timelines: dict[int, Timeline] = {}

    def timeline(self) -> Timeline:
        """The timeline from the run's newest checkpoint, which is not verified. Every rank must call this."""
        checkpoint = self._ranks.on_rank0(lambda: last_saved(self.run) if self.run.record else None)
        timeline = self.resuming(checkpoint) if checkpoint else self.beginning(self._branch_point())
        for stage in timeline.own:
            self._ranks.agree(partial(corpus_facts, stage.corpus))
        return timeline

    def beginning(self, branch_point: Checkpoint | None) -> Timeline:
        """The timeline of a run with no checkpoint. A branch of an amended run takes over its history."""
        done = branch_point.step if branch_point else 0
        if branch_point and amended_at(branch_point):
            trunk = Run.holding(branch_point.location)
            if trunk and (history := History.read(trunk)):
                return self._timeline(history, history.until(done), self._stages(done + 1, history, done), done)
            warn(
                "train.branch_from is of an amended run, but does not lie in its folder. Without that run's history, "
                "this one may repeat or skip some windows of its first epoch."
            )
        if 0 not in self._timelines:
            self._timelines[0] = self._timeline(None, [], self._stages(1, None, 0), 0)
        return replace(self._timelines[0], done=done)

    def resuming(self, checkpoint: Checkpoint) -> Timeline:
        """The timeline from one of the run's own checkpoints.

        If the recipe or data have changed and may not be amended, it is as if the run had always had them, and
        `check_fingerprint` will refuse it.
        """
        if checkpoint.step not in self._timelines:
            self._timelines[checkpoint.step] = self._resuming(checkpoint)
        return self._timelines[checkpoint.step]

    def _resuming(self, checkpoint: Checkpoint) -> Timeline:
        done, history = checkpoint.step, History.read(self.run)
        begun = history.until(done) if history else []
        amendments = amended_at(checkpoint)
        if amendments != [each.first_step for each in begun if each.amended]:
            raise InputError(
                f"{self.run.stages} is missing, or is not the history of the checkpoint of step {done}; restore the "
                "`history` folder, or start a new run from these weights with model.path."
            )
        first = max(amendments, default=1)
        unchanged = self._stages(first, history, done)
        if self._amends(checkpoint, history, unchanged):
            history = history or self._first_history(checkpoint)
            amended = self._stages(done + 1, history, done)
            self._warn_of_spent_changes(checkpoint, unchanged, amended[0])
            return self._timeline(history, history.until(done), amended, done)
        return self._timeline(history, [each for each in begun if each.first_step < first], unchanged, done)

    def _amends(self, checkpoint: Checkpoint, history: History | None, unchanged: Sequence[Stage]) -> bool:
        """Whether a new stage begins after the checkpoint. One that a killed start has recorded needs no more leave."""
        done, on_change = checkpoint.step, self.recipe.train.on_change
        pending = next((x for x in history.stages if x.amended and x.first_step == done + 1), None) if history else None
        if on_change != "amend" and not pending:
            return False
        changes = changes_since(checkpoint, self.run, self._trained(unchanged, done))
        if fixed_keys(changes, self.recipe):
            return False
        if pending and changes and on_change == "refuse":
            return pending.fingerprint == self._stages(done + 1, history, done)[0].fingerprint(self.family)
        return bool(changes) or on_change == "ignore"

    def _warn_of_spent_changes(self, checkpoint: Checkpoint, unchanged: Sequence[Stage], amended: Stage) -> None:
        """Warn of the keys that have been changed for earlier steps only, as a planned stage has set them since."""
        then, now = fingerprints_of(checkpoint), amended.fingerprint(self.family)
        last = then.pop(max(then))
        spent = {
            key
            for stage, given in self._trained(unchanged, checkpoint.step)
            if stage.first_step in then
            for key in given
            if given[key] != then[stage.first_step].get(key) and now.get(key) == last.get(key)
        }
        if keys := sorted(key for key in spent if not key.endswith(".clips")):
            warn(
                f"The change to {', '.join(keys)} has no effect, as a stage that has begun sets another value; "
                f"change it in [[stages]], or add a stage with from_step = {checkpoint.step + 1}."
            )

    def _stages(self, first: int, history: History | None, done: int) -> list[Stage]:
        """The recipe's stages from step `first` on, where the run has trained up to `done`."""
        own = bool(done) and (not history or history.run == self.run)  # or else it is a branch's trunk's
        ignores = own and self.recipe.train.on_change == "ignore"
        stages = []
        for step, recipe in from_step(self.recipes, first).items():
            corpus, at = self.corpus(recipe), step if ignores else min(step, done)
            stored = history.indexes_at(at) if history else self.run.indexes() if own else []
            if own:
                corpus = as_trained(corpus, recipe, stored)
            if history and first > 1:
                corpus = split_as_before(corpus, self._recorded_corpus(history, history.until(at)[-1]))
            stages.append(Stage(step, recipe, corpus, stored))
        return stages

    def _timeline(
        self, history: History | None, past: Sequence[RecordedStage], own: Sequence[Stage], done: int
    ) -> Timeline:
        recipe, experts, draws = self.recipe, self.family.experts, StagedDraws()
        for record in past:
            assert history is not None
            settings = train_settings(record, defaults_of(recipe, history.run))
            draws = draws.then(
                record.first_step, self._recorded_corpus(history, record), settings, record.seed, experts
            )
        is_branch = history is not None and history.run != self.run
        for stage in own:
            stage.recipe.train.check_sigmas(experts)
            if draws.stages and stage.first_step > done and not is_branch:
                check_split([each.corpus for each in draws.stages], stage.corpus, stage.first_step)
            draws = draws.then(stage.first_step, stage.corpus, stage.recipe.train, recipe.seed, experts)
        steps = draws.last_step(recipe.train.epochs) if recipe.train.epochs else recipe.train.steps
        recorded = history.stages if history and not is_branch else ()
        timeline = Timeline(self.family, past, own, draws, done, steps, recorded).reached()
        for stage in own[len(timeline.own) :]:
            warn(f"The stage from step {stage.first_step:,} has no effect, as the run ends at step {steps:,}.")
        return timeline

    def corpus(self, recipe: Recipe) -> Corpus:
        """Today's corpus of a stage. Stages with the same `[[data]]` tables share one."""
        if not any(each.data == recipe.data for each, _ in self._scanned):
            self._scanned.append((recipe, self._scan(recipe)))
        return next(corpus for each, corpus in self._scanned if each.data == recipe.data)

    def _recorded_corpus(self, history: History, stage: RecordedStage) -> Corpus:
        return history.corpus(stage, self.family.geometry, defaults_of(self.recipe, history.run))

    def _trained(self, stages: Sequence[Stage], done: int) -> list[BegunStage]:
        begun = (each for each in stages if each.first_step <= done)
        return [BegunStage(each, resume_fingerprint(each.recipe, self.family, each.corpus, done)) for each in begun]

    def _branch_point(self) -> Checkpoint | None:
        """The checkpoint that `train.branch_from` names, if it lies in a run. Training finds and verifies any."""
        location = self.recipe.train.branch_from
        if not location or not (trunk := Run.holding(location)):
            return None
        return last_saved(trunk) if location.rstrip("/") == trunk.location else Checkpoint.open(location)

    def _first_history(self, checkpoint: Checkpoint) -> History:
        """The history of a run that has recorded none, from the recipe and indexes in its folder."""
        run, paths = self.run, self.run.indexes()
        recipe = load_recipe(run.recipe, (), begun_run(self.recipe))
        moved = len(recipe.data) == len(self.recipe.data)
        if moved:  # only the formats' own keys are wanted from the scan, and the data may have moved
            tables = zip(recipe.data, self.recipe.data, strict=True)
            recipe = recipe.replace(data=tuple(then.replace(source=now.source) for then, now in tables))
        scanned, indexes = self.corpus(recipe), map(Index, paths)
        if len(scanned.sources) == len(paths) and not recipe.stages:
            corpus = Corpus([[Source(x.settings, next(indexes), x.geometry) for x in parts] for parts in scanned.parts])
            stage = Stage(1, recipe, corpus)
            if not changes_since(checkpoint, run, self._trained([stage], checkpoint.step)):
                draws = Draws(corpus, recipe.train, recipe.seed)
                record = recorded_stage(draws, stage.fingerprint(self.family), [], amended=False)
                names = [path.relative_to(run.folder).as_posix() for path in paths]
                return History(run, {}, [replace(record, indexes=names)])
        raise InputError(
            f"{run.location} has recorded no history, and its recipe.toml and `data` do not tell what step "
            f"{checkpoint.step} was trained with. Train one more step with the recipe as it was, and then amend it."
        )
