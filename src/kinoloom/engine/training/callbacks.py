"""Callbacks: how a host program follows a training run, and stops it."""

import traceback
from collections.abc import Sequence
from copy import deepcopy
from typing import Literal, NotRequired, TypedDict

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.workers import Ranks
from kinoloom.io.console import warn


class StepMetrics(TypedDict):
    """One optimizer step, as its line of `metrics.jsonl`. A number that the file stores as null is NaN or inf here.

    An objective with several losses adds a key `losses/NAME` for each.
    """

    step: int
    """Counted from 1."""
    epoch: int
    """Counted from 1."""
    task: str
    expert: NotRequired[str]
    """`high_noise` or `low_noise`, in a model that has experts."""
    samples: list[str]
    """The clip id of each sample in the global batch."""
    sample_losses: list[float | None]
    """Each sample's loss to four digits, or None where it is not finite."""
    loss: float
    """The mean over the global batch."""
    grad_norm: float
    """Before clipping."""
    learning_rate: float
    """Under Prodigy, the schedule's rate times its estimate."""
    seconds: float
    """The step's wall time, with the wait for data."""
    data_wait_seconds: float
    tokens_per_second: float
    peak_memory_bytes: float
    """Rank 0's peak so far: of tensors on its GPU, or on a CPU of the process, without mapped files."""
    mfu: NotRequired[float]
    """Model FLOPs utilisation, from 0 to 1, on a GPU whose peak rate is known."""
    slowest_rank: NotRequired[int]
    """With several ranks, the one that took longest over its own data and forward passes."""
    slowest_rank_lag_seconds: NotRequired[float]
    """How much longer than the median rank it took."""
    skipped: NotRequired[bool]
    """Present if the loss or gradient was not finite, so that the weights were not updated."""


class SavedCheckpoint(TypedDict):
    """A checkpoint that is completely written."""

    step: int
    location: str
    """Its folder or URL."""


class LossSummary(TypedDict):
    """A step's loss on fixed windows."""

    step: int
    loss: float
    """The mean over all windows and noise levels."""
    windows: int
    """How many windows were measured."""
    tasks: dict[str, float]
    """The mean for each task."""
    sigmas: dict[str, float]
    """The mean at each noise level, keyed like "0.5"."""
    losses: NotRequired[dict[str, float]]
    """The mean of each named loss, such as each stream's, over the windows that have it. Absent if there is one."""
    fingerprint: str
    """Losses are comparable if this is equal: it covers the windows, the noise and its levels."""


class HeldOutMetrics(LossSummary):
    """The loss on the held-out clips, as a line of `held_out.jsonl`."""

    by_clip: dict[str, float]
    """The mean for each clip."""
    drift: float | None
    """The mean squared change that a LoRA makes to the prediction without the trigger, where that is measured."""


class ValidationVideos(TypedDict):
    """The videos that one validation wrote."""

    step: int
    files: list[str]
    """Their paths, in the order of `validation.prompts`."""
    prompts: list[str]
    """The prompt of each file."""


class StopTraining(Exception):
    """Raise this in a callback to stop the run. `train` saves a checkpoint and returns, and the same call resumes."""


class Callback:
    """Subclass this, override the methods that you need, and pass an instance in `train(..., callbacks=[...])`.

    Methods are called on rank 0 only, between steps, in the thread that called `train`. If one raises anything but
    `StopTraining`, that callback is not called again, the run is saved, and `train` raises the same exception.
    """

    def on_step(self, metrics: StepMetrics) -> None:
        """Called after each optimizer step."""

    def on_checkpoint(self, checkpoint: SavedCheckpoint) -> None:
        """Called once a checkpoint is complete. It is written in the background, so later steps may come first."""

    def on_held_out_loss(self, metrics: HeldOutMetrics) -> None:
        """Called each time the held-out loss has been measured."""

    def on_validation(self, videos: ValidationVideos) -> None:
        """Called each time the validation videos have been written."""


Event = Literal["on_step", "on_checkpoint", "on_held_out_loss", "on_validation"]


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    """Refuse anything but a sequence of `Callback` instances, before any work is done."""
    if not isinstance(callbacks, Sequence):
        raise InputError(f"callbacks is {callbacks!r}, not a list; pass callbacks=[...].")
    for place, each in enumerate(callbacks):
        if not isinstance(each, Callback):
            raise InputError(f"callbacks[{place}] is {each!r}; pass an instance of a subclass of kinoloom.Callback.")


class CallbackRunner:
    """Calls rank 0's callbacks, and holds back what they raise until every rank can stop at the same step.

    Every rank makes one, and calls `stop_requested` and `raise_failure` together. The other ranks' own callbacks are
    ignored, so they need not pass any.
    """

    def __init__(self, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._callbacks = list(callbacks) if ranks.rank == 0 else []
        self._ranks = ranks
        self._in_use = ranks.on_rank0(lambda: bool(callbacks))  # without callbacks, a step needs no broadcast
        self._stop = False
        self._failure: BaseException | None = None

    def notify(self, event: Event, value: object) -> None:
        """Call the method `event` of each callback, with its own copy of `value`."""
        for callback in self._callbacks:
            try:
                getattr(callback, event)(deepcopy(value))
            except StopTraining:
                self._stop = True
            except (Exception, SystemExit) as error:
                warn(f"The callback {type(callback).__name__}.{event} raised {error!r}; saving the run and stopping.")
                self._callbacks = [each for each in self._callbacks if each is not callback]
                self._stop = True
                if self._failure is None:
                    self._failure = error

    def stop_requested(self) -> bool:
        """Whether a callback has asked to stop, or has failed."""
        return self._in_use and self._ranks.on_rank0(lambda: self._stop)

    def raise_failure(self, saved_step: int) -> None:
        """If a callback failed, raise its exception on rank 0, and a `KinoloomError` that quotes it on the others.

        Call this after the last save. The others wait here for rank 0, so none exits while it commits the checkpoint.
        """
        failure, saved = self._failure, f"The run is saved at step {saved_step}."
        report = self._ranks.on_rank0(lambda: "" if failure is None else "".join(traceback.format_exception(failure)))
        if failure is not None:
            failure.add_note(saved)
            raise failure
        if report:
            raise KinoloomError(f"A callback failed on rank 0:\n{report}{saved}")
