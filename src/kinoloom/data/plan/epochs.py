"""Which epoch a step belongs to, in a stage that may begin in the middle of one."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Epochs:
    """The epochs of a stage. Each is ⌈`windows` ÷ `batch`⌉ steps, but for the first, which may have begun earlier."""

    windows: int
    batch: int
    first_step: int = 1
    first: int = 1
    """The epoch of the first step."""
    shown: int = 0
    """How many of the windows that epoch has shown before it."""

    @property
    def steps(self) -> int:
        """The steps in a whole epoch."""
        return math.ceil(self.windows / self.batch)

    def last_step(self, epoch: int) -> int:
        """The step that ends an epoch, if the stage lasts so long."""
        opening = math.ceil((self.windows - self.shown) / self.batch)
        return self.first_step - 1 + opening + (epoch - self.first) * self.steps

    def of(self, step: int) -> int:
        """The epoch of a step, counted from 1."""
        return self.first + max(math.ceil((step - self.last_step(self.first)) / self.steps), 0)

    def done_by(self, step: int) -> float:
        """How many epochs a step completes, with the share of its own."""
        epoch = self.of(step)
        return epoch - (self.last_step(epoch) - step) / self.steps

    def then(self, step: int, windows: int, batch: int, kept: float) -> "Epochs":
        """The epochs of a stage that begins at `step`, and still has the share `kept` of the windows shown so far."""
        epoch = self.of(step)
        if epoch == self.first:
            shown = self.shown + (step - self.first_step) * self.batch
        else:
            shown = (step - 1 - self.last_step(epoch - 1)) * self.batch
        shown = round(shown * kept)
        return Epochs(windows, batch, step, *((epoch, shown) if shown < windows else (epoch + 1, 0)))
