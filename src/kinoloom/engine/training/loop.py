"""The training loop. It knows no task and no family."""

import math
import signal
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from kinoloom.core.errors import ExhaustedError, KinoloomError
from kinoloom.core.exhaustion import exhausted, naming_exhaustion
from kinoloom.core.workers import STOP_SIGNALS
from kinoloom.data.plan.stages import StagedDraws
from kinoloom.engine.checkpoint.heartbeat import Heartbeat
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.saver import Saver
from kinoloom.engine.checkpoint.status import Request
from kinoloom.engine.training.callbacks import CallbackRunner
from kinoloom.engine.training.feed import HaltError, StepData
from kinoloom.engine.training.meter import Meter
from kinoloom.engine.training.metrics import MetricsLogger
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.stragglers import RankClock
from kinoloom.engine.training.trainer import StepOutcome, Trainer
from kinoloom.io.console import count, progress, say, warn

_MAX_SKIPS = 3
"""This many non-finite steps in a row end the run."""
_MIN_DRAWS = 200
"""`train.damage_limit` is a share of at least this many draws, so that one early damaged clip does not end a run."""


@dataclass(frozen=True)
class PeriodicHook:
    """Work to do at intervals and at the last step, such as validation. All ranks call it."""

    steps: int | None
    """The interval, or None for that of the checkpoints."""
    work: Callable[[int], None]
    missed: Callable[[int], bool] = lambda step: False
    """Whether the work is still to do for a step. The checkpoint comes first, so a run can stop between the two."""
    request: Request | None = None
    """What the job can be asked, to have the work done at any step."""


@dataclass
class Loop:
    """Takes the steps of a run, and logs, saves and calls hooks and callbacks between them. Every rank runs one."""

    trainer: Trainer
    run: Run
    saver: Saver
    logger: MetricsLogger
    callbacks: CallbackRunner
    heartbeat: Heartbeat
    notes: Callable[[int], dict[str, Any]]
    """Gives the extra entries of a step's checkpoint manifest."""
    draws: StagedDraws
    settings_at: Callable[[int], TrainSettings]
    """Gives the settings of a step's stage."""
    done: int = 0
    """The last step taken."""

    def __post_init__(self) -> None:
        self._saved = self.done
        self._clock = RankClock(self.trainer.network, self.trainer.world)
        self._skipped = 0
        self._zero_gradient_tasks: set[str] = set()
        self._damaged = self.trainer.world.on_rank0(lambda: len(self.run.damage.read()))

    @naming_exhaustion("step")
    def train(self, steps: Iterator[StepData], meter: Meter, hooks: Sequence[PeriodicHook] = ()) -> None:
        """Train up to `train.steps`, or until a signal, request or callback stops the run, and save the last step."""
        settings, world = self.trainer.settings, self.trainer.world
        epochs = self.draws.epoch_of(settings.steps)
        with _stop_requests() as stop, progress("Training", settings.steps, self.done) as advance:
            try:
                self.heartbeat.note(phase="train")
                self._catch_up(hooks)
                stopping = False
                while self.done < settings.steps and not (stopping := self.callbacks.stop_requested()):
                    self._enter_stage()
                    began = time.perf_counter()
                    step_data = next(steps)
                    waited = time.perf_counter() - began
                    self._note_damage(step_data)
                    with meter.tracing(self.done + 1), self._clock.timing():
                        outcome = self.trainer.step(self.done + 1, step_data.share)
                    self.done += 1
                    speed = meter.read(time.perf_counter() - began, waited, step_data.tokens, step_data.share.samples)
                    speed = speed | self._clock.compare(self.done, speed["seconds"], step_data.loading_seconds)
                    own = self.heartbeat.take_requests() | ({"stop"} if stop.is_set() else set())
                    asked, shares = zip(*world.gather((own, outcome.by_slot)), strict=True)
                    requests = set[str]().union(*asked)
                    losses = [loss for _, loss in sorted(ChainMap(*shares).items())]
                    self._log(step_data, outcome, losses, speed)
                    self._note_zero_gradient(step_data, outcome)
                    self._note_skip(step_data, outcome, losses)
                    advance(f"epoch {self._epoch:,}/{epochs:,}  loss {outcome.loss:.4f}  {meter}")
                    if stopping := "stop" in requests:
                        break
                    self._between_steps(hooks, requests)
                if stopping:
                    say(f"Stopping after step {self.done}; the same command resumes.")
            except HaltError as halt:
                self.save()
                raise KinoloomError(f"{halt} The run is saved at step {self.done}.") from None
            except Exception as error:
                if isinstance(error, ExhaustedError) or exhausted(error):
                    self.saver.wait()  # the checkpoint that is being written is intact
                raise
            self.heartbeat.note(phase="saving")
            self.save()
        self.callbacks.raise_failure(self.done)

    def save(self, *, wait: bool = True) -> None:
        """Start a checkpoint of the last step, unless it has one. With `wait`, return once it is complete."""
        if self.done > self._saved:
            if not self.trainer.weights_are_finite():
                self.saver.wait()
                raise KinoloomError(
                    f"The weights are no longer finite at step {self.done}, and were not saved; go on from the "
                    "last checkpoint with train.on_change=amend and a lower train.learning_rate."
                )
            self.logger.sync()
            self.saver.save(self.done, self.trainer.state(), self.notes(self.done))
            self._saved = self.done
        if wait:
            self.saver.wait()

    def _enter_stage(self) -> None:
        step = self.done + 1
        self.trainer.adopt(self.settings_at(step))
        if step > 1 and (stage := self.draws.of(step)).first_step == step:
            say(f"Step {step:,} begins stage {self.draws.stages.index(stage) + 1}")

    def _catch_up(self, hooks: Sequence[PeriodicHook]) -> None:
        """Run the hooks that were due at the step being resumed from, but did not finish before the run stopped."""
        if not self.done:
            return
        for hook in hooks:
            if self._due(hook.steps) and self.trainer.world.on_rank0(partial(hook.missed, self.done)):
                hook.work(self.done)

    def _between_steps(self, hooks: Sequence[PeriodicHook], requests: set[str]) -> None:
        self.saver.check()
        if self._due(None) or "save" in requests:
            with self.heartbeat.during("saving"):
                self.save(wait=False)
        for hook in hooks:
            if self._due(hook.steps) or hook.request in requests:
                hook.work(self.done)

    @property
    def _epoch(self) -> int:
        """The epoch of the last step taken, counted from 1."""
        return self.draws.epoch_of(self.done)

    def _due(self, every: int | None) -> bool:
        """Whether work at some interval is due. None is that of the checkpoints, whose epochs may change in length."""
        settings = self.trainer.settings
        if self.done == settings.steps:
            return True
        if every is None and settings.save_every_epochs:
            return self._epoch % settings.save_every_epochs == 0 and self.draws.epoch_of(self.done + 1) > self._epoch
        return self.done % (every or settings.save_every) == 0

    def _log(self, step_data: StepData, outcome: StepOutcome, losses: list[float], speed: dict[str, float]) -> None:
        entry: dict[str, Any] = {"step": self.done, "epoch": self._epoch, "task": step_data.task}
        entry |= ({"expert": step_data.expert} if step_data.expert else {}) | {"samples": step_data.clips}
        entry["sample_losses"] = [float(f"{loss:.4g}") if math.isfinite(loss) else None for loss in losses]
        numbers = {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "learning_rate": outcome.learning_rate}
        numbers |= {f"losses/{name}": loss for name, loss in outcome.named_losses.items()}
        entry |= numbers | speed | ({} if outcome.finite else {"skipped": True})
        self.logger.write(entry)
        self.heartbeat.note_step(self.done, outcome.loss)
        self.callbacks.notify("on_step", entry)

    def _note_damage(self, step_data: StepData) -> None:
        """Log the step's damaged clips, or raise `HaltError` once they exceed `train.damage_limit`."""
        settings = self.trainer.settings
        self._damaged += len(step_data.damage)
        draws = max(self.draws.samples_by(self.done + 1), _MIN_DRAWS)
        if step_data.damage and self._damaged > settings.damage_limit * draws:
            raise HaltError(
                f"{count(self._damaged, 'draw')} met damaged clips, more than train.damage_limit allows. The latest: "
                f"{step_data.damage[-1]['reason']} Restore the files, raise the limit, or list them in train.exclude "
                f"with from_step = {self.done + 1}."
            )
        if self.trainer.world.rank != 0:
            return
        for entry in step_data.damage:
            warn(f"Step {entry['step']} draws another clip in place of {entry['clip']}: {entry['reason']}")
            self.run.damage.append(entry)

    def _note_zero_gradient(self, step_data: StepData, outcome: StepOutcome) -> None:
        if outcome.grad_norm == 0 and step_data.task not in self._zero_gradient_tasks:
            self._zero_gradient_tasks.add(step_data.task)
            warn(
                f"Step {self.done} learnt nothing, as its gradient is zero. If every {step_data.task} step does so, "
                "that task reaches no weight that trains; drop it, or train more of the model."
            )

    def _note_skip(self, step_data: StepData, outcome: StepOutcome, losses: list[float]) -> None:
        self._skipped = 0 if outcome.finite else self._skipped + 1
        if outcome.finite:
            return
        suspects = [clip for clip, loss in zip(step_data.clips, losses, strict=True) if not math.isfinite(loss)]
        names = ", ".join(dict.fromkeys(suspects or step_data.clips))
        fault = f"Step {self.done} gave a non-finite loss or gradient on {names}"
        if self._skipped == _MAX_SKIPS:
            self.saver.wait()
            raise KinoloomError(
                f"{fault}, as did the {_MAX_SKIPS - 1} steps before it. None was applied or saved. List the "
                f"clips in train.exclude with from_step = {self._saved + 1}, or set a lower train.learning_rate "
                "with train.on_change=amend."
            )
        warn(f"{fault}; the weights stay as they were.")


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C, and the other stop signals, into a flag, so that the current step is finished and saved."""
    stop = threading.Event()

    def request(number: int, frame: Any) -> None:
        if number == signal.SIGINT and stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, request) for number in STOP_SIGNALS if main and not _ignored(number)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _ignored(number: signal.Signals) -> bool:
    """Whether the parent process ignores this signal, as nohup does for SIGHUP."""
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
