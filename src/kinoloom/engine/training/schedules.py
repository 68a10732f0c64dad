"""The learning rate at each step."""

import math
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kinoloom.core.settings import Probability, Settings
from kinoloom.core.settings.marks import ChangesStep, KeepsStep

_ENDING = {"cosine", "linear", "polynomial", "rex"}
_READERS = {
    **dict.fromkeys(("decay_steps", "final_rate_share", "stable_steps", "schedule_cycles"), _ENDING),
    "schedule_power": {"polynomial"},
    "schedule_timescale": {"inverse_sqrt"},
}
"""The schedules that read each key."""


class ScheduleSettings(Settings):
    """The keys of `[train]` that decide the learning rate."""

    steps: KeepsStep[PositiveInt] = 2000
    """Optimizer steps. Raise it to continue a finished run."""
    learning_rate: ChangesStep[NonNegativeFloat] = 1e-5
    """The rate after warm-up, of one scale for Muon and AdamW. Prodigy's own is multiplied by it, by default by 1."""
    warmup_steps: ChangesStep[NonNegativeInt] = 0
    """Steps over which the rate rises."""
    first_rate_share: ChangesStep[Probability] = 0.0
    """Where the warm-up starts, as a share of `learning_rate`."""
    warmup_from_zero: ChangesStep[bool] = False
    """Run the schedule one step late, as PyTorch's schedulers do, so that the first step is at the warm-up's start."""
    schedule: ChangesStep[Literal["constant", "cosine", "linear", "polynomial", "rex", "inverse_sqrt"]] = "constant"
    """The rate after warm-up. `rex` stays high and falls late, and `inverse_sqrt` falls without end."""
    stable_steps: ChangesStep[NonNegativeInt] = 0
    """Steps at the full rate between the warm-up and the decay, as in warmup-stable-decay."""
    decay_steps: ChangesStep[PositiveInt | None] = None
    """The step at which a decaying schedule ends. By default, `steps` as it was when the run began."""
    final_rate_share: ChangesStep[Probability] = 0.1
    """Where a decaying schedule ends, as a share of `learning_rate`."""
    schedule_cycles: ChangesStep[PositiveInt] = 1
    """How many times the decay runs, restarting from the full rate."""
    schedule_power: ChangesStep[PositiveFloat] = 2.0
    """The power of `polynomial`."""
    schedule_timescale: ChangesStep[PositiveInt | None] = None
    """`inverse_sqrt` halves the rate in three times this many steps. By default `warmup_steps`, or else 10,000."""

    @property
    def schedule_ends(self) -> bool:
        """Whether the rate depends on `decay_steps`."""
        return self.schedule in _ENDING

    def learning_rate_at(self, step: int) -> float:
        step -= self.warmup_from_zero
        if self.warmup_steps and step <= self.warmup_steps:
            first = self.learning_rate * self.first_rate_share
            return first + (self.learning_rate - first) * step / self.warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        if self.schedule == "inverse_sqrt":
            timescale = self.schedule_timescale or self.warmup_steps or 10_000
            return self.learning_rate / math.sqrt(1 + (step - self.warmup_steps) / timescale)
        start = self.warmup_steps + self.stable_steps
        length = max((self.decay_steps or self.steps) - start, 1)
        done = max(step - start, 0) * self.schedule_cycles % length / length if step - start < length else 1
        return self.learning_rate * (self.final_rate_share + (1 - self.final_rate_share) * self._left(done))

    def unread_schedule_keys(self) -> dict[str, str]:
        """For each key that this schedule does not read, why not."""
        unread = (key for key, readers in _READERS.items() if self.schedule not in readers)
        causes = dict.fromkeys(unread, f'with schedule = "{self.schedule}"')
        if not self.warmup_steps:
            causes["first_rate_share"] = "without `warmup_steps`"
        if self.schedule == "constant" and not self.warmup_steps:
            causes["warmup_from_zero"] = "without `warmup_steps` or a decaying schedule"
        return causes

    def _left(self, done: float) -> float:
        """The share of the decay's fall that is still to come, when a share of its steps is `done`."""
        match self.schedule:
            case "cosine":
                return (1 + math.cos(math.pi * done)) / 2
            case "polynomial":
                return (1 - done) ** self.schedule_power
            case "rex":
                return (1 - done) / (1 - 0.9 * done)
        return 1 - done
