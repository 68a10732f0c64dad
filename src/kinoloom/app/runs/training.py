"""Putting a run's parts together, from its recipe and whatever it has already done."""

import json
import secrets
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.cache_users import remember
from kinoloom.app.runs.choices import kept_values
from kinoloom.app.runs.dependencies import Listing
from kinoloom.app.runs.fingerprint import VERSION, resume_fingerprint
from kinoloom.app.runs.lineage import Lineage
from kinoloom.app.runs.lora_files import LoraFiles
from kinoloom.app.runs.resuming import check_fingerprint
from kinoloom.app.runs.trained_clips import warn_of_trained_held_out
from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.files import write_text
from kinoloom.core.machine import Machine
from kinoloom.data.plan.draws import Draws
from kinoloom.data.specs import Example
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.fill import fill
from kinoloom.engine.cache.long_prompts import warn_of_cut_captions
from kinoloom.engine.cache.sizing import choose_mode
from kinoloom.engine.checkpoint.claim import Claim
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.saver import Saver
from kinoloom.engine.checkpoint.store import Checkpoint
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.flops import FlopCounter
from kinoloom.engine.forecast.memory_check import check_step_memory
from kinoloom.engine.forecast.phases import Phase
from kinoloom.engine.forecast.refusal import refuse_what_cannot_fit
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.memory.quantization import weight_count
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.shape import commonest_shape
from kinoloom.engine.training.callbacks import CallbackRunner
from kinoloom.engine.training.feed import feed
from kinoloom.engine.training.loop import Loop, PeriodicHook
from kinoloom.engine.training.meter import Meter
from kinoloom.engine.training.metrics import open_metrics_logger
from kinoloom.engine.training.objectives import open_objective
from kinoloom.engine.training.trainer import Trainer
from kinoloom.engine.training.validation import Preview, Validation, listing
from kinoloom.engine.weights.building import compute_dtype, for_training, load, start_adapter
from kinoloom.engine.weights.deltas import WeightDelta, read_deltas, stack
from kinoloom.engine.weights.stacking import read_stack
from kinoloom.families.base import CODEC, TEXT, Family
from kinoloom.families.kernels import choose_backend
from kinoloom.families.network import Network
from kinoloom.families.trials import try_device
from kinoloom.io.console import count, say, warn
from kinoloom.io.storage import redact
from kinoloom.io.tensors.distributed import CheckpointTensors
from kinoloom.tools.compat.omniweaving_optimizer import carry_over
from kinoloom.tools.evaluation.drift import drift_examples, encode_prompts
from kinoloom.tools.evaluation.held_out import HeldOutLoss
from kinoloom.tools.report.data import describe
from kinoloom.tools.report.run import write_run_report


class TrainingRun:
    def __init__(self, recipe: Recipe, family: Family, draws: Draws, run: Run, world: World) -> None:
        self.family, self.draws, self.run, self.world = family, draws, run, world
        self.claim = Claim(run, run.checkpoints_in(recipe.train.checkpoints))
        world.on_rank0(self.claim.check_free)
        self.resumed = run.newest_in(self.claim.checkpoints, world)
        lineage = Lineage(recipe, family, run)
        self.start = self.resumed or lineage.branch_point(world)
        """The checkpoint whose weights, optimizer and step are restored."""
        recipe = lineage.as_begun() if self.resumed else recipe
        recipe = recipe.replace(train=recipe.train.in_steps(draws.epoch_steps))
        self.recipe = recipe = _with_horizon(recipe, self.start)
        world.on_rank0(self._refuse_what_cannot_fit)
        self.cache = Cache(family, recipe.cache, world.device)
        self.lineage = Lineage(recipe, family, run)
        self.parent = self.lineage.parent()
        self.encoders = world.on_rank0(lambda: {name: self.cache.keys.encoder(name) for name in (CODEC, TEXT)})
        self.weights: str | None = None
        """The fingerprint of the base weights, once they are loaded."""
        self.dependencies: Listing = {}
        """What its checkpoints stand on, once that is known."""

    @naming_exhaustion("loading")
    def train(self, previews: Sequence[Preview], callbacks: CallbackRunner) -> None:
        recipe, settings, run, world = self.recipe, self.recipe.train, self.run, self.world
        self._check_fingerprint()
        done, loras = self.start.step if self.start else 0, LoraFiles(recipe, self.family, run)
        if done >= settings.steps and not (done == settings.steps and self._unjudged(previews)):
            length = "train.epochs" if settings.epochs else "train.steps"
            if not self.resumed:
                raise InputError(f"train.branch_from is at step {done} already; raise {length} above that.")
            world.on_rank0(loras.catch_up)
            self._report()
            say(f"{run.folder} has already trained {done} steps; raise {length} to go on.")
            return
        dtype = compute_dtype(settings.precision, world.device)
        try_device(world.device, dtype)
        tasks = {pool.task for pool in self.draws.plan.pools}
        if previews:  # a file that does not fit is refused now, and not at the first round
            read_stack(recipe.validation.over(recipe.sampling).loras, self.family, announce=True)
        adapter = None
        if not self.resumed:
            adapter = self.lineage.begin(self.start, tasks, world)
            world.on_rank0(lambda: warn_of_trained_held_out(recipe, self.draws.corpus))
        inherited = read_deltas(run.inherited)
        network = for_training(self.family, tasks, recipe.lora, world, dtype, settings, inherited)
        world.on_rank0(self.family.check_weights)
        world.on_rank0(lambda: warn_of_cut_captions(self.draws.corpus, self.family))
        self.dependencies = world.on_rank0(self._checked_dependencies)
        self._fill_cache()
        validation = Validation(self.cache, previews, recipe.validation, recipe.sampling, run.samples, world)
        validation.encode()
        untriggered = self._drift_examples()
        if not self.resumed:
            world.on_rank0(lambda: run.damage.rewind(0))
        damage = world.on_rank0(run.damage.read)
        steps = range(done + 1, settings.steps + 1)
        with feed(self.draws, self.cache, world, steps, settings.micro_batch, damage) as step_data:
            trainer = self._trainer(network, inherited, dtype, adapter)
            workload = Workload.of(self.draws, self.family, recipe.lora, open_objective(recipe.train.objective))
            check_step_memory(trainer, workload)
            world.on_rank0(lambda: self._write_folder(done))
            world.on_rank0(loras.catch_up)
            self._introduce(trainer, done)

            def on_saved(checkpoint: dict[str, Any]) -> None:
                if world.rank == 0:
                    loras.write(checkpoint["step"])
                callbacks.notify("on_checkpoint", checkpoint)

            saver = Saver(self.claim, world, settings.keep, on_saved)
            with open_metrics_logger(run, done, world.rank, settings.wandb_project) as logger, closing(saver):
                loop = Loop(trainer, run, saver, logger, callbacks, self._notes, self.draws.epoch_steps, done)
                meter = Meter(world, settings.profile, run.folder, FlopCounter(workload).of)
                if previews and recipe.validation.at_start and not self.resumed:
                    validation(trainer, done, partial(callbacks.notify, "on_validation"))
                    self._report()
                loop.train(step_data, meter, self._hooks(loop, validation, untriggered))
        self._report()
        say(f"Saved step {loop.done}; see {run.report}")

    def _refuse_what_cannot_fit(self) -> None:
        """A run that resumes has filled its cache, and one that has finished needs no memory."""
        recipe, resumed, world = self.recipe, self.resumed, self.world
        due: dict[Phase, object] = {"cache": not resumed, "train": True, "validation": recipe.validation.has_prompts}
        if not resumed or resumed.step < recipe.train.steps:
            phases, machine = [phase for phase in due if due[phase]], Machine.of(world.device)
            refuse_what_cannot_fit(recipe, self.family, self.draws, machine, world.size, phases, resumed=bool(resumed))

    def _unjudged(self, previews: Sequence[Preview]) -> bool:
        """Whether the run stopped between its newest checkpoint and that step's loss or videos."""
        if not self.resumed:
            return False
        step, held_out = self.resumed.step, bool(self.draws.corpus.held_out())
        return self.world.on_rank0(
            lambda: (held_out and self._lacks_loss(step)) or (bool(previews) and self._lacks_videos(step))
        )

    def _lacks_loss(self, step: int) -> bool:
        return bool(self.resumed) and all(entry["step"] != step for entry in self.run.held_out.read())

    def _lacks_videos(self, step: int) -> bool:
        return bool(self.resumed) and not listing(self.run.samples, step).exists()

    def _fill_cache(self) -> None:
        self.world.on_rank0(lambda: remember(self.recipe))  # only now, lest a refused resume hide what the run needs
        mode = self.world.on_rank0(lambda: choose_mode(self.cache, self.draws, self.recipe.train.steps))
        self.cache.writes = mode != "off"
        if mode == "ahead":
            fill(self.cache, self.draws, self.world)

    def _drift_examples(self) -> list[Example]:
        """The windows that a LoRA's drift is measured on, with their prompts encoded."""
        recipe = self.recipe
        examples = (
            drift_examples(self.draws.corpus, recipe.eval, recipe.train.preservation_class) if recipe.lora else []
        )
        try:
            if examples:
                encode_prompts(examples, self.cache, self.world)
        except KinoloomError as error:
            warn(f"Drift from the base will not be measured, and training goes on: {error}")
            return []
        return examples

    def _resume_fingerprint(self, step: int) -> dict[str, Any]:
        more = {"encoders": self.encoders, "weights": self.weights, "earlier run": self.parent and self.parent["id"]}
        return resume_fingerprint(self.recipe, self.family, self.draws.corpus, step, **more)

    def _check_fingerprint(self) -> None:
        if self.resumed:
            check_fingerprint(self.recipe, self.draws.corpus, self.resumed, self._resume_fingerprint(self.resumed.step))

    def _checked_dependencies(self) -> Listing:
        encoders = Demands.of(self.recipe, self.family, self.draws).encoders
        listing = self.lineage.dependencies.listing(sorted(encoders), self.run)
        if self.resumed:
            self.lineage.check_resume(self.resumed, listing)
        return listing

    def _notes(self, step: int) -> dict[str, Any]:
        scale = self.recipe.lora.scale if self.recipe.lora else 1.0
        fingerprint = {"past": self._resume_fingerprint(step), "past_version": VERSION}
        return {"run": self.run.record["id"], **fingerprint, "adapter_scale": scale, "dependencies": self.dependencies}

    def _report(self, step: int = 0) -> None:
        try:
            if self.world.rank == 0:
                write_run_report([self.run], self.run.report)
        except (OSError, KinoloomError) as error:
            warn(f"The report could not be refreshed: {error}")

    def _trainer(
        self,
        network: Network,
        inherited: list[WeightDelta],
        dtype: torch.dtype,
        adapter: WeightDelta | None,
    ) -> Trainer:
        recipe, start, world = self.recipe, self.start, self.world
        swap, scratch = recipe.train.swap_blocks, Path(recipe.cache.path)
        self.weights = load(network, self.family, inherited, world.device, swap, scratch)
        self._check_fingerprint()
        if recipe.lora and not start:
            loaded = [each.without_parts(self.family.export_formats().absent) for each in inherited]
            base = stack(self.family.weights(), loaded)
            start_adapter(network, recipe.lora, recipe.seed, adapter, base)
        objective, plus_ratio = open_objective(recipe.train.objective), recipe.lora.plus_ratio if recipe.lora else 1.0
        trainer = Trainer(network, objective, recipe.train, world, dtype, recipe.seed, plus_ratio)
        if start:
            trainer.restore(CheckpointTensors(start.location))
        elif recipe.train.optimizer_from and not self.parent:  # an earlier run has already learnt on from it
            carry_over(trainer.optimizer, Path(recipe.train.optimizer_from))
        return trainer

    def _hooks(self, loop: Loop, validation: Validation, untriggered: Sequence[Example]) -> list[PeriodicHook]:
        recipe, run, cache, trainer = self.recipe, self.run, self.cache, loop.trainer
        held_out = HeldOutLoss(
            trainer, cache, self.draws, run, loop.logger, loop.saver, recipe.eval, loop.done, untriggered
        )

        def measure(step: int) -> None:
            if held_out(step, partial(loop.callbacks.notify, "on_held_out_loss")):
                loop.save(wait=False)

        def validate(step: int) -> None:
            if self.world.size > 1:  # a failure inside a collective ends the run, and must not cost the checkpoint
                loop.saver.wait()
            validation(trainer, step, partial(loop.callbacks.notify, "on_validation"))

        return [
            PeriodicHook(held_out.every, measure, self._lacks_loss),
            *([PeriodicHook(recipe.validation.every, validate, self._lacks_videos)] if validation.previews else []),
            PeriodicHook(recipe.train.save_every, self._report),
        ]

    def _write_folder(self, done: int) -> None:
        run, recipe, before = self.run, self.recipe, self.run.record
        self.claim.take(done if self.resumed else 0)
        self.claim.checkpoints.set_aside_after(done)
        run.write_record(
            {
                "id": before.get("id") or secrets.token_hex(8),
                "parent": self.parent,
                "model": self.family.settings.explicit(),
                "shape": commonest_shape(self.draws).to_dict(),
                "steps": recipe.train.steps,
                "epoch_steps": self.draws.epoch_steps,
                "checkpoints": recipe.train.checkpoints,
                **kept_values(recipe, self.family),
            }
        )
        write_text(run.recipe, redact(recipe.to_toml()))
        write_text(run.folder / "data.json", json.dumps(describe(self.draws.corpus)))
        for folder in (run.folder / "checkpoints", run.samples):
            folder.mkdir(exist_ok=True)
        for place, source in enumerate(self.draws.sources):
            source.index.save(run.index(place))

    def _introduce(self, trainer: Trainer, done: int) -> None:
        settings, world = self.recipe.train, self.world
        total = weight_count(trainer.network)
        trained = sum(weight.numel() for weight in trainer.weights.values())
        dtype = str(trainer.dtype).removeprefix("torch.")
        say(f"Model: {self.recipe.model.family}, {total:,} parameters, {trained:,} trained with {settings.optimizer}")
        where = count(world.size, f"{world.device.type} rank")
        say(f"Attention: {choose_backend(world.device, trainer.dtype)}")
        say(f"Steps {done + 1:,} to {settings.steps:,}, batch {settings.batch}, in {dtype} on {where}")


def _with_horizon(recipe: Recipe, start: Checkpoint | None) -> Recipe:
    """Fix where a decaying schedule ends, so that raising `train.steps` does not change the rates already used."""
    train = recipe.train
    if train.schedule == "constant" or train.decay_steps:
        return recipe
    past = start.manifest["past"] if start else {}
    horizon = past.get("train.decay_steps") if past.get("train.schedule") == train.schedule else None
    if horizon and horizon < train.steps:
        warn(
            f"The {train.schedule} schedule ends at step {horizon:,}, as it first did, and later steps keep its final "
            f"rate of {train.learning_rate * train.final_rate_share:g}; a branch can set another train.decay_steps."
        )
    return recipe.replace(train=train.replace(decay_steps=horizon or train.steps))
