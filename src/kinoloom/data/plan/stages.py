"""The draws of a whole run, whose settings and data may change at the start of each of its stages."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from kinoloom.core.rng import Ints
from kinoloom.data.corpus.corpus import Corpus, Pool
from kinoloom.data.corpus.source import Source
from kinoloom.data.plan.draws import Draw, Draws, DrawSettings, Opening
from kinoloom.data.plan.matching import Renumbering, matching_rows
from kinoloom.data.plan.order import PoolKey, Progress

_Rows = Callable[[Source, Source], Ints]


@dataclass(frozen=True)
class StagedDraws:
    """The `Draws` of each stage, in order. Any step is computed from those of its own stage alone."""

    stages: Sequence[Draws] = ()

    def of(self, step: int) -> Draws:
        """The draws of the stage that a step belongs to."""
        return self.stages[max(bisect_right(self.stages, step, key=lambda each: each.first_step) - 1, 0)]

    def since(self, step: int) -> "StagedDraws":
        """The stages that have this step or a later one, which are all that their draws need."""
        return StagedDraws(self.stages[self.stages.index(self.of(step)) :])

    def at(self, step: int, slot: int, attempt: int = 0) -> Draw:
        return self.of(step).at(step, slot, attempt)

    def epoch_of(self, step: int) -> int:
        """The epoch of a step, counted from 1."""
        return self.of(step).epochs.of(step)

    def samples_by(self, step: int) -> int:
        """The samples in all the steps up to one."""
        begun = [each for each in self.stages if each.first_step <= step]
        ends = [*(each.first_step for each in begun[1:]), step + 1]
        return sum((end - each.first_step) * each.settings.batch for each, end in zip(begun, ends, strict=True))

    def last_step(self, epoch: int) -> int:
        """The step that ends an epoch."""
        last = [each for each in self.stages if each.epochs.first <= epoch][-1]
        return min([last.epochs.last_step(epoch), *(x.first_step - 1 for x in self.stages if x.epochs.first > epoch)])

    def then(
        self, step: int, corpus: Corpus, settings: DrawSettings, seed: int, experts: Sequence[tuple[float, float]]
    ) -> "StagedDraws":
        """These stages and one more, which begins at `step`.

        Each pool goes on with its epoch: that shows the windows which it has not yet shown, new ones among them. If its
        windows and the batch are as they were, so is its order.
        """
        if not self.stages:
            return StagedDraws([Draws(corpus, settings, seed, experts)])
        last, rows = self.stages[-1], cache(matching_rows)
        ends = [*(each.first_step for each in self.stages[1:]), step]
        progress: dict[PoolKey, Progress] = {}
        still_shown = 0
        for pool in corpus.pools():
            for stage, end in zip(reversed(self.stages), reversed(ends), strict=True):  # it may have rested for some
                if not (before := _forerunner(stage, corpus, pool, rows)):
                    continue
                clips = rows(stage.sources[before.source], corpus.sources[pool.source])
                renumbered = Renumbering(before.windows, pool.windows, clips)
                epoch, shown = stage.plan.epoch_at(before, end)
                alike = (stage.settings.batch, stage.seed, before.source) == (settings.batch, seed, pool.source)
                if alike and renumbered.changes_nothing:
                    carried = stage.plan.progress(before, end)
                else:
                    numbers = renumbered(stage.plan.shown(before, end))
                    all_new, shown = shown and not len(numbers), len(numbers)
                    # Wholly new windows are shuffled anew, or every stage would see the same clips first.
                    carried = Progress(epoch + 1) if all_new or shown == len(pool.windows) else Progress(epoch, numbers)
                progress[pool.source, pool.task] = carried
                still_shown += shown * (stage is last)
                break
        all_shown = sum(last.plan.epoch_at(pool, step)[1] for pool in last.plan.pools)
        epochs = last.epochs.then(
            step, corpus.window_count, settings.batch, still_shown / all_shown if all_shown else 1
        )
        return StagedDraws([*self.stages, Draws(corpus, settings, seed, experts, Opening(epochs, progress))])


def _forerunner(stage: Draws, corpus: Corpus, pool: Pool, rows: _Rows) -> Pool | None:
    """The pool of an earlier stage that `pool` carries on from, unless that rested then or had no such task.

    Its source is the one in the same place or, if sources have come, gone or moved, that with most of the same clips.
    """
    now = corpus.sources[pool.source]

    def likeness(place: int) -> tuple[int, bool, bool]:
        then = stage.sources[place]
        found = rows(then, now)[then.used]
        return int(now.used[found[found >= 0]].sum()), then.settings.frames == now.settings.frames, place == pool.source

    place = pool.source if len(stage.sources) == len(corpus.sources) else None
    if place is None or not likeness(place)[0]:
        best = max(range(len(stage.sources)), key=likeness)
        place = best if likeness(best)[0] else place
    return next((each for each in stage.plan.pools if (each.source, each.task) == (place, pool.task)), None)
