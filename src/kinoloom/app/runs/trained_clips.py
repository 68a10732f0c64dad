"""Which clips a run's weights have been trained on, so that none of them passes for held out."""

from collections.abc import Iterator

import numpy as np

from kinoloom.app.recipe import Recipe, load_recipe
from kinoloom.app.recipe.defaults import defaults_of
from kinoloom.app.runs.dependencies import last_saved
from kinoloom.app.runs.history import History
from kinoloom.core.settings import is_url
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.table import Index
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io.console import count, warn
from kinoloom.tools.evaluation.examples import held_out_lots


def trained_lots(*runs: Run) -> np.ndarray:
    """The `lot` of each clip that these runs trained on, or the runs before them, as far as those can be found."""
    lots, seen, waiting = [np.empty(0)], set[str](), list(runs)
    while waiting:
        run = waiting.pop()
        if run.record["id"] not in seen and run.recipe.exists():
            seen.add(run.record["id"])
            recipe = load_recipe(run.recipe, (), run)
            lots += _own_lots(run, defaults_of(recipe, run)["data"]["held_out"])
            waiting += _earlier_runs(recipe)
    return np.concatenate(lots)


def warn_of_trained_held_out(recipe: Recipe, corpus: Corpus) -> None:
    """Warn a new run if it holds out clips that the run it starts from has trained on."""
    lots = held_out_lots(corpus)
    if len(lots) and (seen := int(np.isin(lots, trained_lots(*_earlier_runs(recipe))).sum())):
        warn(
            f"data.held_out selects {count(len(lots), 'clip')}, but the run that this one starts from trained on "
            f"{seen:,} of them, so they cannot show overfitting; use the value that it trained with."
        )


def _earlier_runs(recipe: Recipe) -> list[Run]:
    paths = (path for path in (recipe.model.path, recipe.train.branch_from) if path and not is_url(path))
    return [run for run in map(Run.holding, paths) if run]


def _own_lots(run: Run, usual_share: float) -> Iterator[np.ndarray]:
    """For each source of each stage, by the index and the `held_out` share that the run trained with."""
    checkpoint, place = last_saved(run), 0
    if checkpoint and (history := History.read(run)) and len(history.stages) > 1:
        for stage in history.until(checkpoint.step):
            tables = (table for parts in stage.sources for table in parts)
            for table, name in zip(tables, stage.indexes, strict=True):
                yield _lots(Index(run.folder / name), table["given"].get("held_out", usual_share))
        return
    while checkpoint and run.index(place).exists():
        index, share = Index(run.index(place)), checkpoint.manifest["past"].get(f"data[{place}].held_out", usual_share)
        yield _lots(index, share)
        place += 1


def _lots(index: Index, held_out: float) -> np.ndarray:
    return index.column("lot")[index.column("usable") & (index.column("lot") >= held_out)]
