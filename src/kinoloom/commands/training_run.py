"""Putting a run's parts together, from its recipe and whatever it has already done."""

import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kinoloom.cache.cache import Cache
from kinoloom.cache.fill import choose_mode, fill
from kinoloom.checkpoint.catalogue import Catalogue, Checkpoint
from kinoloom.checkpoint.run import Run
from kinoloom.checkpoint.saver import Saver
from kinoloom.checkpoint.tensors import Stored
from kinoloom.commands.lineage import Lineage
from kinoloom.commands.runs import commonest_shape
from kinoloom.console import count, say
from kinoloom.data.draws import Draws
from kinoloom.data.scene import Scene
from kinoloom.families.base import Family
from kinoloom.files import atomic, write_text
from kinoloom.parallel.world import World
from kinoloom.recipe import Recipe
from kinoloom.storage import redact
from kinoloom.training.feed import feed
from kinoloom.training.journal import open_journal
from kinoloom.training.loop import Every, Loop
from kinoloom.training.trainer import Trainer
from kinoloom.training.validation import Validation
from kinoloom.weights.building import compute_dtype, for_training, load, start_adapter
from kinoloom.weights.layers import Layer, read_layers


class TrainingRun:
    def __init__(self, recipe: Recipe, family: Family, draws: Draws, run: Run, world: World) -> None:
        self.family, self.draws, self.run, self.world = family, draws, run, world
        self.catalogue = Catalogue(recipe.train.checkpoints or str(run.folder / "checkpoints"))
        self.resumed = self.catalogue.newest(world)
        self.recipe = recipe = _with_horizon(recipe, self.resumed)
        self.cache = Cache(family, recipe.cache, world.device)
        self.lineage = Lineage(recipe, family, draws, run)

    def train(self, scenes: Sequence[Scene]) -> None:
        recipe, run, world, cache = self.recipe, self.run, self.world, self.cache
        settings = recipe.train
        world.first(lambda: bool(self._past(0)))  # so that one rank hashes the encoders, not all
        if self.resumed:
            self.lineage.check(self.resumed, self._past(self.resumed.step))
            if self.resumed.step >= settings.steps:
                say(f"{run.folder} has already trained {self.resumed.step} steps; raise train.steps to go on.")
                return
        start, adapter = self.resumed, None
        if start is None:
            shutil.rmtree(run.inherited, ignore_errors=True) if world.rank == 0 and not self._orphaned() else None
            start = self.lineage.branch(world)
            adapter = None if start else self.lineage.inherit(world)
        done = start.step if start else 0

        mode = world.first(lambda: choose_mode(cache, self.draws, settings.steps))
        if mode == "ahead":
            fill(cache, self.draws, world)
        elif mode == "off":
            cache.writes = False
        damage = world.first(lambda: run.damage.read() if start else run.damage.rewind(0) or [])

        steps = range(done + 1, settings.steps + 1)
        with feed(self.draws, cache, world, steps, settings.micro_batch, damage) as served:
            trainer, weights = self._trainer(start, adapter)
            world.first(lambda: self._write_folder(done))
            self._introduce(trainer, done)

            def notes(step: int) -> dict[str, Any]:
                scale = recipe.lora.scale if recipe.lora else 1.0
                return {"past": self._past(step) | {"weights": weights}, "adapter_scale": scale}

            with open_journal(run, done, world.rank) as journal:
                saver = Saver(self.catalogue, world, settings.keep)
                loop = Loop(trainer, run, saver, journal, notes, self._hooks(trainer, scenes), done)
                loop.train(served)
        say(f"Saved step {loop.done} in {run.folder}")

    def _past(self, step: int) -> dict[str, Any]:
        return self.lineage.past(step, self.cache.keys)

    def _orphaned(self) -> bool:
        """Whether the run began from an earlier one that has since been deleted."""
        return Run.holding(self.recipe.model.path) is None and "earlier run" in self._past(0)

    def _trainer(self, start: Checkpoint | None, adapter: Layer | None) -> tuple[Trainer, str]:
        recipe, world = self.recipe, self.world
        dtype = compute_dtype(recipe.train.precision, world.device)
        tasks = {pool.task for pool in self.draws.plan.pools}
        network = for_training(self.family, tasks, recipe.lora, world, dtype, recipe.train.checkpointing)
        weights = load(network, self.family, read_layers(self.run.inherited), world.device)
        if self.resumed:
            self.lineage.check(self.resumed, self._past(self.resumed.step) | {"weights": weights})
        if recipe.lora and not start:
            start_adapter(network, recipe.lora, recipe.seed, adapter)
        trainer = Trainer(network, recipe.train, world, dtype, recipe.seed)
        if start:
            Stored(start.location).load_into(trainer.state())
        return trainer, weights

    def _hooks(self, trainer: Trainer, scenes: Sequence[Scene]) -> list[Every]:
        recipe = self.recipe
        validation = Validation(
            trainer, self.cache.encoders, scenes, recipe.validation, recipe.sampling, self.run.samples
        )
        return [Every(recipe.validation.every, validation)] if scenes else []

    def _write_folder(self, done: int) -> None:
        run, recipe, before = self.run, self.recipe, self.run.record
        self.catalogue.set_aside_after(done)
        earlier = Run.holding(recipe.model.path)
        parent = {"id": earlier.record["id"], "path": recipe.model.path} if earlier else None
        run.write_record(
            {
                "id": before.get("id") or secrets.token_hex(8),
                "parent": parent or (before.get("parent") if self._orphaned() else None),
                "model": self.family.settings.given(),
                "shape": commonest_shape(self.draws).plain(),
                "checkpoints": recipe.train.checkpoints,
            }
        )
        write_text(run.recipe, redact(recipe.to_toml()))
        for folder in (run.folder / "checkpoints", run.samples):
            folder.mkdir(exist_ok=True)
        for place, source in enumerate(self.draws.sources):
            with atomic(run.index(place), durable=False) as partial:
                _link_or_copy(source.index.path, partial)

    def _introduce(self, trainer: Trainer, done: int) -> None:
        settings, world, pools = self.recipe.train, self.world, self.draws.plan.pools
        total = sum(weight.numel() for weight in trainer.network.parameters())
        trained = sum(weight.numel() for weight in trainer.weights.values())
        shares = {pool.task: sum(each.weight for each in pools if each.task == pool.task) for pool in pools}
        mix = ", ".join(f"{task} {share / sum(shares.values()):.0%}" for task, share in shares.items())
        dtype = str(trainer.dtype).removeprefix("torch.")
        say(f"Model: {self.recipe.model.family}, {total:,} parameters, {trained:,} trained with {settings.optimizer}")
        say(f"Tasks: {mix}")
        say(
            f"Steps {done + 1:,} to {settings.steps:,}, batch {settings.batch}, in {dtype} on {count(world.size, world.device.type + ' rank')}"
        )


def _with_horizon(recipe: Recipe, resumed: Checkpoint | None) -> Recipe:
    """Fix where a cosine schedule ends, so that raising `train.steps` does not change the rates already used."""
    train = recipe.train
    if train.schedule != "cosine" or train.decay_steps:
        return recipe
    horizon = resumed.manifest["past"].get("train.decay_steps") if resumed else None
    return recipe.replace(train=train.replace(decay_steps=horizon or train.steps))


def _link_or_copy(source: Path, copy: Path) -> None:
    try:
        copy.hardlink_to(source)  # an index is replaced, never changed
    except OSError:
        shutil.copyfile(source, copy)
