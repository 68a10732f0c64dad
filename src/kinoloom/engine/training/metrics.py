"""Logging each step's metrics: to `metrics.jsonl`, TensorBoard and, if configured, Weights & Biases."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.files import writing
from kinoloom.engine.checkpoint.run import Run

Plotter = Callable[[int, dict[str, float]], None]


class MetricsLogger:
    """Writes metrics to a run's log and to its plotters. On other ranks than 0, `run` is None and it does nothing."""

    def __init__(self, run: Run | None, plotters: Sequence[Plotter] = ()) -> None:
        self.run, self.plotters = run, plotters

    def write(self, entry: dict[str, Any]) -> None:
        if self.run is None:
            return
        numbers = {name: value for name, value in entry.items() if isinstance(value, float)}
        self.run.metrics.append(entry | {name: None for name, value in numbers.items() if not math.isfinite(value)})
        groups = {f"loss/{entry[key]}": entry["loss"] for key in ("task", "expert") if key in entry}
        self.plot(entry["step"], numbers | groups | {"epoch": entry["epoch"]})

    def plot(self, step: int, numbers: dict[str, float]) -> None:
        for plotter in self.plotters:
            plotter(step, numbers)

    def sync(self) -> None:
        """Flush the log to disk. Call this before a checkpoint, so that the log is never behind it."""
        if self.run is not None:
            self.run.metrics.sync()


@contextmanager
def open_metrics_logger(run: Run, step: int, rank: int, wandb_project: str | None = None) -> Iterator[MetricsLogger]:
    """Open a run's logs to continue after `step`, dropping any later steps that a killed process had logged."""
    if rank != 0:
        yield MetricsLogger(None)
        return
    run.metrics.rewind(step)
    with ExitStack() as stack:
        plotters = [stack.enter_context(_tensorboard(run, step))]
        if wandb_project:
            plotters.append(stack.enter_context(_wandb(run, wandb_project)))
        yield MetricsLogger(run, plotters)


@contextmanager
def _tensorboard(run: Run, step: int) -> Iterator[Plotter]:
    from torch.utils.tensorboard import SummaryWriter

    def plot(step: int, numbers: dict[str, float]) -> None:
        with writing(folder):
            for name, value in numbers.items():
                board.add_scalar(name, value, step)

    folder = run.folder / "tensorboard"
    with writing(folder):
        board = SummaryWriter(folder, purge_step=step + 1, max_queue=1000, flush_secs=20)
    try:
        yield plot
    finally:
        with writing(folder):
            board.close()


def log_in_to_wandb() -> None:
    """Have the server accept the user's key. Call this first, as the logs open only after hours of caching."""
    try:
        import wandb
    except ImportError:
        raise InputError("train.wandb_project needs Weights & Biases; `pip install wandb`.") from None
    try:
        wandb.login(verify=True)  # which asks for a key on a terminal, and does nothing in offline mode
    except wandb.Error as error:
        raise InputError(
            f"train.wandb_project needs a login to Weights & Biases ({str(error).rstrip('.')}); "
            "run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline to keep the log in the run folder."
        ) from None


@contextmanager
def _wandb(run: Run, project: str) -> Iterator[Plotter]:
    import wandb

    with wandb.init(
        project=project, name=run.folder.name, id=run.record["id"], resume="allow", dir=run.folder
    ) as remote:
        remote.define_metric("*", step_metric="step")  # its own counter cannot be wound back on a resume
        yield lambda step, numbers: remote.log({"step": step, **numbers})
