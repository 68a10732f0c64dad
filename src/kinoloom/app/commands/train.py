"""`kinoloom train`"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from kinoloom.app.commands.common import family_of, note_unknown_exclusions, ranks_of, steering_of
from kinoloom.app.recipe import RecipeLike, load_recipe
from kinoloom.app.recipe.methods import check_methods
from kinoloom.app.recipe.staging import staged
from kinoloom.app.runs.choices import settle
from kinoloom.app.runs.ignoring import ignoring_changes
from kinoloom.app.runs.resuming import check_family
from kinoloom.app.runs.retention import keeping_as_before
from kinoloom.app.runs.timeline import describe_stages
from kinoloom.core.errors import InputError
from kinoloom.core.files import user_cache
from kinoloom.core.machine import Machine
from kinoloom.core.workers import world_size
from kinoloom.data.corpus.accounts import summary
from kinoloom.data.plan.mix import describe_mix
from kinoloom.engine.checkpoint.heartbeat import Heartbeat
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.sampling.prompts import note_triggers, triggers_of, validation_requests, with_trigger
from kinoloom.engine.sampling.requests import spec_of
from kinoloom.engine.sampling.shape import commonest_shape
from kinoloom.engine.training.callbacks import Callback, CallbackRunner, check_callbacks
from kinoloom.engine.training.metrics import log_in_to_wandb
from kinoloom.io.console import say
from kinoloom.io.storage import outlasting_outages


def train(recipe: RecipeLike, *overrides: str, callbacks: Sequence[Callback] = ()) -> Path:
    """Scan, cache and train. The same command resumes. Returns the run folder.

    For a run on an object store that is this machine's copy of it, which every command takes in place of the URL.

    Args:
        recipe: A TOML file.
        overrides: Changes to the recipe, as key=value.
        callbacks: Told of each step, checkpoint, held-out loss and validation. One can stop the run.
    """
    check_callbacks(callbacks)
    settings = keeping_as_before(ignoring_changes(load_recipe(recipe, overrides)), overrides)
    # torch keeps compiled code in the temporary folder, which a restart empties. It reads this as it is imported.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(user_cache("compiled")))
    run = Run.at(settings.output)
    check_family(settings, run)
    family = family_of(settings)
    settings.parallel.check(world_size(), family.heads)
    for stage in staged(settings).values():
        check_methods(stage, world_size())
    settings.sampling.check(family.boundary)
    settings.validation.over(settings.sampling).check(family.boundary, "validation")
    if settings.lora and settings.lora.export:
        family.export_formats().dialect(settings.lora.export)
    starts = [("lora.path", path) for path in (settings.lora.paths if settings.lora else ())]
    for key, path in (*starts, ("train.optimizer_from", settings.train.optimizer_from)):
        if path and not Path(path).exists() and not run.record:
            raise InputError(f"{key} {path} does not exist; correct the path.")
    if not run.record and run.recipe.exists():
        raise InputError(
            f"The output {run.location} holds a recipe.toml that a run would overwrite; use another folder."
        )
    with ranks_of(settings, settings.parallel) as ranks, ExitStack() as stack:
        stack.enter_context(outlasting_outages(settings.train.outage_minutes))
        if settings.train.wandb_project:
            ranks.on_rank0(log_in_to_wandb)
        steering = steering_of(settings, family, ranks)
        timeline = steering.timeline()
        draws = timeline.draws_of(timeline.ahead[0])
        shape = commonest_shape(timeline.final).but(size=settings.validation.size, frames=settings.validation.frames)
        asked, triggers = validation_requests(settings.validation), triggers_of(timeline.own[-1].recipe.data)
        previews = [(each, spec_of(with_trigger(each, triggers), shape, family)) for each in asked]
        heartbeat = Heartbeat(run, can_sample=bool(previews))
        ranks.on_rank0(lambda: stack.enter_context(heartbeat.held()))
        heartbeat.check_seen(ranks)
        run.share(ranks)
        for source in draws.sources:
            say(summary(source))
        say("\n".join([*describe_stages(timeline), *describe_mix(draws)]))
        note_unknown_exclusions(draws)
        note_triggers(asked, triggers)

        from kinoloom.app.runs.training import TrainingRun
        from kinoloom.engine.parallel.world import join

        world = stack.enter_context(join(settings.parallel, ranks))
        world.on_failure = heartbeat.fail
        settings, family = settle(
            settings, family, timeline.draws_of(timeline.largest), Machine.of(world.device), world
        )
        TrainingRun(settings.suited_to(family), family, steering, run, world).train(
            previews, CallbackRunner(callbacks, world), heartbeat
        )
    return run.folder
