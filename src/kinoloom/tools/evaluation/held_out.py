"""Measuring the held-out loss while a run trains, and telling which checkpoint is the best."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from kinoloom.core.errors import KinoloomError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.data.plan.draws import Draws
from kinoloom.data.specs import Example
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.saver import Saver
from kinoloom.engine.training.metrics import MetricsLogger
from kinoloom.engine.training.preservation import Preservation
from kinoloom.engine.training.trainer import Trainer
from kinoloom.families.network import Network
from kinoloom.io.console import count, say, warn
from kinoloom.tools.evaluation.examples import fixed_examples
from kinoloom.tools.evaluation.loss import FixedLoss
from kinoloom.tools.evaluation.settings import EvalSettings


class HeldOutLoss:
    """The validation loss of a training run, logged to `held_out.jsonl`.

    Every rank makes one and calls it. `done` is the step that training resumes from. Drift is measured on the
    `untriggered` examples.
    """

    def __init__(
        self,
        trainer: Trainer,
        cache: Cache,
        draws: Draws,
        run: Run,
        logger: MetricsLogger,
        saver: Saver,
        settings: EvalSettings,
        done: int,
        untriggered: Sequence[Example] = (),
    ) -> None:
        self.trainer, self.cache, self.logger, self.saver, self.settings = trainer, cache, logger, saver, settings
        self.examples = fixed_examples(draws.corpus, draws.corpus.held_out(), settings.window_count, settings.seed)
        self.log = run.held_out
        self.untriggered = untriggered
        self._loss: FixedLoss | None = None
        self._drift: FixedLoss | None = None
        self._best = trainer.world.on_rank0(lambda: self._resume(done))
        if self._best:
            saver.spare = {self._best["step"]}
        if settings.keep_best and not self.examples:
            warn("No clip is held out, so eval.keep_best has nothing to go by; set held_out in [[data]], or raise it.")

    @naming_exhaustion("eval")
    def __call__(self, step: int, on_loss: Callable[[dict[str, Any]], None]) -> bool:
        """Measure and log. Returns whether this step is to be saved as the best; pruning then spares it."""
        if not self.examples:
            return False
        trainer = self.trainer
        try:
            self._loss = self._loss or FixedLoss(
                self.examples, trainer.objective, self.settings, self.cache, trainer.world
            )
        except KinoloomError as error:
            warn(f"Step {step} has no held-out loss, and training goes on: {error}")
            return False
        with trainer.evaluating(ema=self.settings.ema) as network:
            losses = self._loss.measure(network, trainer.dtype, trainer.settings.micro_batch)
            drift = self._measure_drift(network)
        entry: dict[str, Any] = {"step": step} | self._loss.summary(losses)
        entry |= {"by_clip": self._loss.by_clip(losses), "drift": drift}
        drifted = "" if drift is None else f", and drift {drift:.3g} without the trigger"
        say(f"Step {step:,}: held-out loss {entry['loss']:.4f} on {count(entry['windows'], 'window')}{drifted}")
        on_loss(entry)
        if not math.isfinite(entry["loss"]):
            return False
        if trainer.world.rank == 0:
            self.log.append(entry)
            self.log.sync()
        by_task = {f"held_out/{task}": loss for task, loss in entry["tasks"].items()}
        by_task |= {f"held_out/losses/{name}": loss for name, loss in entry.get("losses", {}).items()}
        self.logger.plot(
            step, {"held_out/loss": entry["loss"]} | by_task | ({} if drift is None else {"held_out/drift": drift})
        )
        if not (self.settings.keep_best and _beats(entry, self._best)):
            return False
        self.saver.wait()  # or a save in flight could prune the last best before this one is stored
        self._best, self.saver.spare = entry, {step}
        return True

    def _measure_drift(self, network: Network) -> float | None:
        """The mean squared difference between the predictions with the adapter and without, if there are examples."""
        if not self.untriggered:
            return None
        trainer = self.trainer
        try:
            self._drift = self._drift or FixedLoss(
                self.untriggered, Preservation(), self.settings, self.cache, trainer.world
            )
        except KinoloomError as error:
            warn(f"Drift from the base was not measured, and training goes on: {error}")
            return None
        return self._drift.summary(self._drift.measure(network, trainer.dtype, trainer.settings.micro_batch))["loss"]

    def _resume(self, done: int) -> dict[str, Any] | None:
        """Drop the log's entries after step `done`. Returns the best entry whose checkpoint still exists."""
        if self.log.path.exists():
            self.log.rewind(done)
        best, saved = None, self.saver.checkpoints.steps() if self.settings.keep_best else []
        for entry in self.log.read():
            if entry["step"] in saved and _beats(entry, best):
                best = entry
        return best


def _beats(entry: dict[str, Any], best: dict[str, Any] | None) -> bool:
    """Whether `entry` is the new best. One on other windows or noise levels is not comparable, so it always is."""
    return best is None or entry["fingerprint"] != best["fingerprint"] or entry["loss"] < best["loss"]
