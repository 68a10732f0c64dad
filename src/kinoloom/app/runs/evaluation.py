"""Evaluating a trained run, once its items have been checked."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from kinoloom.app.runs.layout import fit_layout
from kinoloom.app.runs.trained import Trained
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.shape import Shape, largest
from kinoloom.engine.training.objectives import open_objective
from kinoloom.io.console import warn
from kinoloom.io.storage import redact
from kinoloom.tools.evaluation.eval_set import EvalSet
from kinoloom.tools.evaluation.loss import FixedLoss
from kinoloom.tools.evaluation.results import write_results
from kinoloom.tools.evaluation.runner import SweepRunner
from kinoloom.tools.evaluation.sweep import Sweep, SweepCell
from kinoloom.tools.report.run import write_run_report


@naming_exhaustion("eval")
def run_evaluation(
    trained: Trained,
    eval_set: EvalSet,
    sweep: Sweep,
    cells: Sequence[SweepCell],
    folder: Path,
    siglip: str | Path | None,
    world: World,
) -> dict[str, Any]:
    """Measure each checkpoint's loss, make and score the cells, and write the results and the run's report."""
    trained.run.exchange(world, folder)
    recipe, ema, runner = trained.recipe, trained.evaluates_ema, SweepRunner(folder, cells, world)
    eval_set.left_out |= runner.left_out
    runner.cells = eval_set.usable(runner.cells)
    faults = [redact(f"{item}: {fault}") for item, fault in eval_set.left_out.items()]
    for fault in faults:
        warn(f"Left out {fault}")
    fit_layout(recipe, trained.family, _largest(runner.cells, trained.shape), world)
    trained.at(max(sweep.step)).check(world)
    agreement = None
    if siglip:
        from kinoloom.tools.evaluation.agreement import Agreement

        agreement = Agreement(str(siglip), world.device)
    cache = Cache(trained.family, recipe.cache, world.device)
    objective = open_objective(recipe.train.objective)
    loss = FixedLoss(eval_set.examples, objective, recipe.eval, cache, world) if eval_set.examples else None
    losses = []
    for step, strength in product(sweep.step, dict.fromkeys(sweep.strength)):
        load = partial(trained.at(step).sampler, world, recipe.sampling, cache.encoders, ema=ema, strength=strength)
        weights = {"step": step, "strength": strength}
        runner.encode_ahead(weights, cache.encoders, recipe.sampling)
        if measured := runner.run(weights, load, loss, recipe.train.micro_batch):
            losses.append(measured)
    trained.run.exchange(world, folder)
    scored = runner.score(trained.family.geometry, agreement)

    def write() -> dict[str, Any]:
        more = {"held_out": eval_set.held_out, "ema": ema, "losses": losses, "left_out": faults}
        results = write_results(folder, eval_set.title, scored, **more)
        trained.run.fetch_to_report()
        write_run_report([trained.run], trained.run.report)
        trained.run.publish("eval/*", trained.run.report.name)
        return results | {"folder": str(folder)}

    return world.on_rank0(write)


def _largest(cells: Sequence[SweepCell], usual: Shape) -> Shape:
    """The largest shape that is made at once, or with no cells the `usual` one."""
    specs = ((cell.example.spec, cell.chunks or cell.example.spec) for cell in cells)
    return largest([usual.but(size=x.size, frames=part.frames, view_ids=x.view_ids) for x, part in specs] or [usual])
