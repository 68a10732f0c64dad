"""Writing down each step: `metrics.jsonl` and TensorBoard."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from kinoloom.checkpoint.run import Run


class Journal:
    """Only the first rank's has a run to write to."""

    def __init__(self, run: Run | None, board: Any = None) -> None:
        self.run, self.board = run, board

    def write(self, entry: dict[str, Any]) -> None:
        if self.run is None:
            return
        numbers = {name: value for name, value in entry.items() if isinstance(value, float)}
        self.run.metrics.append(entry | {name: None for name, value in numbers.items() if not math.isfinite(value)})
        self.plot(entry["step"], numbers | {f"loss/{entry['task']}": entry["loss"]})

    def plot(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items() if self.board else ():
            self.board.add_scalar(name, value, step)

    def sync(self) -> None:
        """Before a checkpoint, so that the log is never behind it."""
        if self.run is not None:
            self.run.metrics.sync()


@contextmanager
def open_journal(run: Run, step: int, rank: int) -> Iterator[Journal]:
    """Carry on after `step`, forgetting what a killed process logged beyond it."""
    if rank != 0:
        yield Journal(None)
        return
    from torch.utils.tensorboard import SummaryWriter

    run.metrics.rewind(step)
    with closing(
        SummaryWriter(str(run.folder / "tensorboard"), purge_step=step + 1, max_queue=1000, flush_secs=20)
    ) as board:
        yield Journal(run, board)
