"""`kinoloom train`"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from kinoloom.app.commands.common import draws_of, family_of, note_unknown_exclusions, ranks_of
from kinoloom.app.recipe import RecipeLike, load_recipe
from kinoloom.app.recipe.methods import check_methods
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.retention import keeping_as_before
from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine
from kinoloom.core.workers import world_size
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.plan.mix import describe_mix
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.sampling.prompts import note_triggers, triggers_of, validation_requests, with_trigger
from kinoloom.engine.sampling.requests import spec_of
from kinoloom.engine.sampling.shape import commonest_shape
from kinoloom.engine.training.callbacks import Callback, CallbackRunner, check_callbacks
from kinoloom.engine.training.metrics import log_in_to_wandb
from kinoloom.io.console import say


def train(recipe: RecipeLike, *overrides: str, callbacks: Sequence[Callback] = ()) -> Path:
    """Scan, cache and train. The same command resumes. Returns the run folder.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        callbacks: Told of each step, checkpoint, held-out loss and validation. One can stop the run.
    """
    check_callbacks(callbacks)
    settings = keeping_as_before(load_recipe(recipe, overrides), overrides)
    family = family_of(settings)
    settings.parallel.check(world_size(), family.heads)
    check_methods(settings, world_size())
    settings.sampling.check(family.boundary)
    settings.validation.over(settings.sampling).check(family.boundary, "validation")
    if settings.lora and settings.lora.export:
        family.export_formats().dialect(settings.lora.export)
    run = Run(Path(settings.output))
    starts = [("lora.path", path) for path in (settings.lora.paths if settings.lora else ())]
    for key, path in (*starts, ("train.optimizer_from", settings.train.optimizer_from)):
        if path and not Path(path).exists() and not run.record:
            raise InputError(f"{key} {path} does not exist; correct the path.")
    if not run.record and run.recipe.exists():
        raise InputError(f"The output {run.folder} holds a recipe.toml that a run would overwrite; use another folder.")
    with ranks_of(settings.parallel) as ranks, ExitStack() as stack:
        if settings.train.wandb_project:
            ranks.on_rank0(log_in_to_wandb)
        draws = draws_of(settings, family, ranks)
        shape = commonest_shape(draws).but(size=settings.validation.size, frames=settings.validation.frames)
        asked, triggers = validation_requests(settings.validation), triggers_of(settings.data)
        previews = [(each, spec_of(with_trigger(each, triggers), shape, family)) for each in asked]
        ranks.on_rank0(lambda: stack.enter_context(run.lock()))
        for source in draws.sources:
            say(summary(source))
        say("\n".join(describe_mix(draws)))
        note_unknown_exclusions(draws)
        note_triggers(asked, triggers)

        from kinoloom.app.runs.training import TrainingRun
        from kinoloom.engine.parallel.world import join

        world = stack.enter_context(join(settings.parallel, ranks))
        settings, family = settle(settings, family, draws, Machine.of(world.device), world)
        TrainingRun(settings.suited_to(family), family, draws, run, world).train(
            previews, CallbackRunner(callbacks, world)
        )
    return run.folder
