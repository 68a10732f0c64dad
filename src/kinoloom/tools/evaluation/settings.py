"""The `[eval]` table."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from kinoloom.core.settings import Settings
from kinoloom.core.settings.marks import KeepsStep

Sigma = Annotated[float, Field(gt=0, lt=1)]


class EvalSettings(Settings):
    """The loss on the clips that `held_out` keeps from training. With none held out, training does not measure it."""

    every: KeepsStep[PositiveInt | None] = None
    """Steps between measurements, by default `train.save_every`. The last step always has one."""
    window_count: KeepsStep[PositiveInt] = 32
    """How many windows to measure, shared among the sources and tasks. Each of those gets at least one."""
    sigmas: KeepsStep[Annotated[tuple[Sigma, ...], Field(min_length=1)]] = (0.1, 0.3, 0.5, 0.7, 0.9)
    """The noise levels at which each window is measured. If one is a frozen expert's, all are fitted to the other."""
    seed: KeepsStep[NonNegativeInt] = 0
    """Chooses the windows, captions and noise. It is apart from the recipe's seed, so that runs can be compared."""
    ema: KeepsStep[bool] = True
    """Measure the averaged weights, where `train.ema` keeps them."""
    drift_windows: KeepsStep[NonNegativeInt] = 4
    """On how many of them to measure a LoRA's drift from the base, without the trigger. Each costs as two do."""
    keep_best: KeepsStep[bool] = False
    """Save a checkpoint whenever the loss is the lowest so far, and never prune the best one."""
