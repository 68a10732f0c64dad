"""Putting a run's parts together, from its recipe and whatever it has already done."""

import json
import secrets
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kinoloom.app.recipe import Recipe
from kinoloom.app.runs.cache_users import remember
from kinoloom.app.runs.choices import kept_values
from kinoloom.app.runs.dependencies import Listing
from kinoloom.app.runs.fingerprint import Fingerprint, resume_fingerprint
from kinoloom.app.runs.history import write_history
from kinoloom.app.runs.lineage import Lineage
from kinoloom.app.runs.lora_files import LoraFiles
from kinoloom.app.runs.resuming import BegunStage, check_amendment, check_fingerprint, checkpoint_notes, fingerprints_of
from kinoloom.app.runs.steering import Steering
from kinoloom.app.runs.timeline import Stage
from kinoloom.app.runs.trained_clips import warn_of_trained_held_out
from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.files import write_text
from kinoloom.core.machine import Machine
from kinoloom.data.specs import Example
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.fill import fill
from kinoloom.engine.cache.long_prompts import warn_of_cut_captions
from kinoloom.engine.cache.settings import Mode
from kinoloom.engine.cache.sizing import choose_mode
from kinoloom.engine.checkpoint.claim import Claim
from kinoloom.engine.checkpoint.heartbeat import Heartbeat
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.saver import Saver
from kinoloom.engine.forecast.advice import Limits
from kinoloom.engine.forecast.attention import choose_attention
from kinoloom.engine.forecast.automatic import choose_checkpointing
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.flops import FlopCounter
from kinoloom.engine.forecast.memory_check import check_step_memory
from kinoloom.engine.forecast.phases import JobForecaster, Phase
from kinoloom.engine.forecast.refusal import refuse_what_cannot_fit
from kinoloom.engine.forecast.trace import trace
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
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import Trainer
from kinoloom.engine.training.validation import Preview, Validation, listing
from kinoloom.engine.weights.building import compute_dtype, for_training, load, start_adapter
from kinoloom.engine.weights.deltas import WeightDelta, read_deltas, stack
from kinoloom.engine.weights.stacking import read_stack
from kinoloom.families.base import CODEC, CODECS, TEXT, Family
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
    def __init__(self, recipe: Recipe, family: Family, steering: Steering, run: Run, world: World) -> None:
        self.family, self.steering, self.run, self.world = family, steering, run, world
        self.claim = Claim(run, run.checkpoints_in(recipe.train.checkpoints))
        world.on_rank0(self.claim.check_free)
        self.resumed = run.newest_in(self.claim.checkpoints, world)
        lineage = Lineage(recipe, family, run)
        self.start = self.resumed or lineage.branch_point(world)
        """The checkpoint whose weights, optimizer and step are restored."""
        self.timeline = timeline = steering.resuming(self.resumed) if self.resumed else steering.beginning(self.start)
        self.draws = timeline.final
        recipe = lineage.as_begun() if self.resumed else recipe
        self.recipes = {each.first_step: self._in_steps(each.within(recipe), each.first_step) for each in timeline.own}
        """The recipe of each stage, by its first step."""
        self.recipe = recipe = self._in_steps(recipe, 1)
        if not timeline.own[-1].recipe.train.decay_steps:
            _warn_of_early_horizon(self._settings_at(timeline.steps))
        self.chosen = world.on_rank0(self._choose_checkpointing)
        """The `[train]` values that suit this machine. The run does not store them, so each start chooses anew."""
        self.recipes = {step: x.replace(train=x.train.replace(**self.chosen)) for step, x in self.recipes.items()}
        world.on_rank0(self._refuse_what_cannot_fit)
        self.cache = Cache(family, recipe.cache, world.device)
        self.lineage = Lineage(recipe, family, run)
        self.parent = self.lineage.parent()
        names = (
            (*CODECS, TEXT)
            if any(x.settings.audio for each in timeline.draws.stages for x in each.sources)
            else (CODEC, TEXT)
        )
        self.encoders = world.on_rank0(lambda: {name: self.cache.keys.encoder(name) for name in names})
        self.weights: str | None = None
        """The fingerprint of the base weights, once they are loaded."""
        self.dependencies: Listing = {}
        """What its checkpoints stand on, once that is known."""

    @naming_exhaustion("loading")
    def train(self, previews: Sequence[Preview], callbacks: CallbackRunner, heartbeat: Heartbeat) -> None:
        recipe, settings, run, world = self.recipe, self.recipe.train, self.run, self.world
        self._check_fingerprint()
        done = self.start.step if self.start else 0
        loras = LoraFiles(recipe, self.family, run, self.timeline.own[-1].recipe.data)
        heartbeat.note(step=done, steps=settings.steps)
        if done >= settings.steps and not (done == settings.steps and self._unjudged(previews)):
            length = "train.epochs" if settings.epochs else "train.steps"
            if not self.resumed:
                raise InputError(f"train.branch_from is at step {done} already; raise {length} above that.")
            heartbeat.note(phase="saving")
            world.on_rank0(loras.catch_up)
            self._report()
            say(f"{run.location} has already trained {done} steps; raise {length} to go on.")
            return
        dtype = compute_dtype(settings.precision, world.device)
        try_device(world.device, dtype)
        choose_attention(settings, self._workload(self.timeline.largest), world, dtype)
        world.on_rank0(self._check_routing)
        tasks, draws = self.timeline.tasks, self.timeline.draws
        if previews:  # a file that does not fit is refused now, and not at the first round
            read_stack(recipe.validation.over(recipe.sampling).loras, self.family, announce=True)
        adapter = None
        if not self.resumed:
            adapter = self.lineage.begin(self.start, tasks, world)
            world.on_rank0(lambda: warn_of_trained_held_out(recipe, self.draws.corpus))
        inherited = read_deltas(run.inherited)
        with world.patience():  # each node may have to download the weights
            network = for_training(self.family, tasks, recipe.lora, world, dtype, self._settings_at(1), inherited)
        world.on_rank0(self.family.check_weights)
        world.on_rank0(lambda: warn_of_cut_captions(self.draws.corpus, self.family))
        self.dependencies = world.on_rank0(self._checked_dependencies)
        heartbeat.note(phase="cache")
        self._fill_cache(heartbeat)
        if world.on_rank0(heartbeat.stopping):
            say("Stopping as asked. What has been cached is kept, and the same command carries on.")
            return
        validation = Validation(self.cache, previews, recipe.validation, recipe.sampling, run.samples, world)
        validation.encode()
        untriggered = self._drift_examples()
        if not self.resumed:
            world.on_rank0(lambda: run.damage.rewind(0))
        as_recorded = world.on_rank0(self.timeline.last_step_as_recorded)
        damage = [entry for entry in world.on_rank0(run.damage.read) if entry["step"] <= as_recorded]
        steps = range(done + 1, settings.steps + 1)
        with feed(draws, self.cache, world, steps, self._settings_at, damage) as step_data:
            heartbeat.note(phase="loading")
            trainer = self._trainer(network, inherited, dtype, adapter)
            for stage in reversed(self.timeline.ahead):
                trainer.adopt(self._settings_at(stage.first_step))
                check_step_memory(trainer, self._workload(stage))
            world.on_rank0(lambda: self._write_folder(done, as_recorded))
            run.share(world)
            world.on_rank0(loras.catch_up)
            self._introduce(trainer, done)

            def on_saved(checkpoint: dict[str, Any]) -> None:
                if world.rank == 0:
                    loras.write(checkpoint["step"])
                callbacks.notify("on_checkpoint", checkpoint)

            saver = Saver(self.claim, world, settings.keep, on_saved)
            with open_metrics_logger(run, done, world.rank, settings.wandb_project) as logger, closing(saver):
                loop = Loop(
                    trainer, run, saver, logger, callbacks, heartbeat, self._notes, draws, self._settings_at, done
                )
                flops = FlopCounter(self._workload(self.timeline.largest))
                meter = Meter(world, settings.profile, run.folder, lambda own: flops.of(own, trainer.settings.routing))
                if previews and recipe.validation.at_start and not self.resumed:
                    self._validate(loop, validation, done)
                    self._report()
                loop.train(step_data, meter, self._hooks(loop, validation, untriggered))
        self._report()
        say(f"Saved step {loop.done}; see {run.report}")

    def _in_steps(self, recipe: Recipe, first_step: int) -> Recipe:
        """The recipe of a stage, with its length, its interval of saving and the end of its schedule in steps."""
        train = recipe.train.in_steps(self.draws.epoch_steps).replace(steps=self.timeline.steps)
        pasts = fingerprints_of(self.start) if self.start else {1: {}}
        was_given = self.timeline.stage_at(self.timeline.done).recipe.train.decay_steps  # for that stage alone
        return _with_horizon(recipe.replace(train=train), pasts.get(first_step, {} if was_given else pasts[max(pasts)]))

    def _settings_at(self, step: int) -> TrainSettings:
        return self.recipes[self.timeline.stage_at(step).first_step].train

    def _workload(self, stage: Stage) -> Workload:
        objective = open_objective(self.recipe.train.objective)
        return Workload.of(self.timeline.draws_of(stage), self.family, self.recipe.lora, objective)

    def _choose_checkpointing(self) -> dict[str, Any]:
        train, timeline, machine = self.recipe.train, self.timeline, Machine.of(self.world.device)
        if train.checkpointing != "auto" or timeline.done >= train.steps:
            return {}
        stages = []
        for stage in timeline.ahead:
            own = self.recipes[stage.first_step]
            demands = Demands.of(own, self.family, timeline.draws_of(stage))
            stages.append((JobForecaster(demands, train.precision, machine, self.world.size), own))
        return choose_checkpointing(stages, Limits.of(machine))

    def _refuse_what_cannot_fit(self) -> None:
        """A run that resumes has filled its cache unless it is amended, and one that has finished needs no memory."""
        recipe, resumed, world, timeline = self.recipe, self.resumed, self.world, self.timeline
        fills = not (resumed and timeline.trained)
        due: dict[Phase, object] = {"cache": fills, "train": True, "validation": recipe.validation.has_prompts}
        if not resumed or resumed.step < recipe.train.steps:
            phases, machine = [phase for phase in due if due[phase]], Machine.of(world.device)
            for stage in sorted(timeline.ahead, key=lambda each: each is not timeline.largest):
                own, draws = self.recipes[stage.first_step], timeline.draws_of(stage)
                refuse_what_cannot_fit(own, self.family, draws, machine, world.size, phases, resumed=bool(resumed))

    def _check_routing(self) -> None:
        """Refuse a route that the network cannot take before anything is cached. Only a forward pass finds that out."""
        for stage in self.timeline.ahead:
            if routing := self._settings_at(stage.first_step).routing:
                trace(replace(self._workload(stage), routing=routing), torch.float32, "none")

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

    def _fill_cache(self, heartbeat: Heartbeat) -> None:
        self.world.on_rank0(lambda: remember(self.recipe))  # only now, lest a refused resume hide what the run needs
        modes = []
        for stage in self.timeline.ahead:
            draws, steps = self.timeline.draws_of(stage), len(self.timeline.steps_of(stage.first_step))
            modes.append(self.world.on_rank0(partial(choose_mode, self.cache, draws, steps)))
            if modes[-1] == "ahead":
                fill(self.cache, draws, self.world, stopping=heartbeat.stopping)
            elif not self.resumed:  # whose own entries may be what fills the disk
                self.world.on_rank0(partial(self._refuse_live_encoders, stage, modes[-1]))
        self.cache.writes = "off" not in modes

    def _refuse_live_encoders(self, stage: Stage, mode: Mode) -> None:
        """Forecast training again if the disk is too full to cache ahead, as the encoders then stay in memory."""
        planned, draws = self.recipes[stage.first_step], self.timeline.draws_of(stage)
        actual = planned.replace(cache=planned.cache.replace(mode=mode))
        if Demands.of(actual, self.family, draws).live != Demands.of(planned, self.family, draws).live:
            warn(f"The disk of {planned.cache.path} is too full to cache ahead, so the encoders stay in memory.")
            refuse_what_cannot_fit(
                actual, self.family, draws, Machine.of(self.world.device), self.world.size, ["train"]
            )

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

    def _begun(self, step: int) -> list[BegunStage]:
        """The recipe's stages that have begun by a step, with their fingerprints."""
        more = {"encoders": self.encoders, "weights": self.weights, "earlier run": self.parent and self.parent["id"]}
        return [
            BegunStage(each, resume_fingerprint(self.recipes[each.first_step], self.family, each.corpus, step, **more))
            for each in self.timeline.own
            if each.first_step <= step
        ]

    def _check_fingerprint(self) -> None:
        if self.resumed and self.timeline.trained:
            check_fingerprint(self.recipe, self.run, self.resumed, self._begun(self.resumed.step))
        elif self.resumed:
            check_amendment(self.recipe, self.run, self.resumed, *self._begun(self.resumed.step + 1))

    def _checked_dependencies(self) -> Listing:
        stages = ((self.recipes[each.first_step], self.timeline.draws_of(each)) for each in self.timeline.own)
        encoders = {name for recipe, draws in stages for name in Demands.of(recipe, self.family, draws).encoders}
        listing = self.lineage.dependencies.listing(sorted(encoders), self.run)
        if self.resumed:
            self.lineage.check_resume(self.resumed, listing)
        return listing

    def _notes(self, step: int) -> dict[str, Any]:
        """What a checkpoint's manifest says of the run. Only rank 0 writes it, and others would ask their store."""
        if self.world.rank != 0:
            return {}
        scale = self.recipe.lora.scale if self.recipe.lora else 1.0
        fingerprint = checkpoint_notes(self._begun(step), self.timeline.amended_at)
        return {"run": self.run.record["id"], **fingerprint, "adapter_scale": scale, "dependencies": self.dependencies}

    def _report(self, step: int = 0) -> None:
        try:
            if self.world.rank == 0:
                self.run.fetch("eval/*")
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
        swap, scratch = recipe.train.swap_blocks, recipe.cache.folder
        with world.patience():
            self.weights = load(network, self.family, inherited, world.device, swap, scratch)
            encoders = {f"the hash of the {name} encoder": self.cache.keys.encoder(name) for name in self.encoders}
        world.agree(lambda: {"the hash of the base weights": self.weights, **encoders})
        self._check_fingerprint()
        if recipe.lora and not start:
            loaded = [each.without_parts(self.family.export_formats().absent) for each in inherited]
            base = stack(self.family.weights(), loaded)
            start_adapter(network, recipe.lora, recipe.seed, adapter, base)
        objective = open_objective(recipe.train.objective)
        trainer = Trainer(network, objective, recipe.train, world, dtype, recipe.seed, recipe.lora)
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
            with loop.heartbeat.during("eval"):
                is_best = held_out(step, partial(loop.callbacks.notify, "on_held_out_loss"))
            if is_best:
                loop.save(wait=False)

        validate = PeriodicHook(
            recipe.validation.every, partial(self._validate, loop, validation), self._lacks_videos, request="sample"
        )
        return [
            PeriodicHook(recipe.eval.every, measure, self._lacks_loss),
            *([validate] if validation.previews else []),
            PeriodicHook(None, self._report),
        ]

    def _validate(self, loop: Loop, validation: Validation, step: int) -> None:
        if self.world.size > 1:  # a failure inside a collective ends the run, and must not cost the checkpoint
            loop.saver.wait()
        with loop.heartbeat.during("validation"):
            validation(loop.trainer, step, partial(loop.callbacks.notify, "on_validation"))
            self.run.exchange(self.world, listing(self.run.samples, step).parent)

    def _write_folder(self, done: int, as_recorded: int) -> None:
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
        if run.damage.last_step() > as_recorded:  # its notes are of other draws
            run.damage.rewind(as_recorded)
        corpora = [each.corpus for each in self.timeline.draws.stages]
        write_history(run, self.steering.recipe, self.timeline.records, corpora)
        write_text(run.recipe, redact(recipe.to_toml()))
        write_text(run.folder / "data.json", json.dumps(describe(self.draws.corpus)))
        for folder in (run.folder / "checkpoints", run.samples):
            folder.mkdir(exist_ok=True)
        for place, source in enumerate(self.draws.sources):
            source.index.save(run.index(place))

    def _introduce(self, trainer: Trainer, done: int) -> None:
        settings, world = self._settings_at(done + 1), self.world
        total = weight_count(trainer.network)
        trained = sum(weight.numel() for weight in trainer.weights.values())
        dtype = str(trainer.dtype).removeprefix("torch.")
        say(f"Model: {self.recipe.model.family}, {total:,} parameters, {trained:,} trained with {settings.optimizer}")
        where = count(world.size, f"{world.device.type} rank")
        if self.chosen:
            say(f"Chosen for this machine: {' '.join(f'train.{key}={each}' for key, each in self.chosen.items())}")
        say(f"Attention: {choose_backend(world.device, trainer.dtype)}")
        say(f"Steps {done + 1:,} to {settings.steps:,}, batch {settings.batch}, in {dtype} on {where}")


def _with_horizon(recipe: Recipe, past: Fingerprint) -> Recipe:
    """Fix where a decaying schedule ends, so that raising `train.steps` does not change the rates already used."""
    train = recipe.train
    if not train.schedule_ends or train.decay_steps:
        return recipe
    horizon = past.get("train.decay_steps") if past.get("train.schedule") == train.schedule else None
    return recipe.replace(train=train.replace(decay_steps=horizon or train.steps))


def _warn_of_early_horizon(train: TrainSettings) -> None:
    if (horizon := train.decay_steps) and horizon < train.steps:
        warn(
            f"The {train.schedule} schedule ends at step {horizon:,}, as it first did, and later steps keep its final "
            f"rate of {train.learning_rate * train.final_rate_share:g}; an amendment can set another train.decay_steps."
        )
