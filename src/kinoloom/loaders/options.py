"""How a loader delivers its samples. What the samples are is said by the keys of a `[[data]]` table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kinoloom.core.errors import InputError

CosmosSample = dict[str, Any]


@dataclass(frozen=True)
class Replay:
    """Use each decoded sample several times, for when decoding is slower than training."""

    copies: int = 4
    """How often each sample is used."""
    pool: int = 32
    """The entries, copies included, that are shuffled together."""
    join: int = 1
    """The entries that make a batch. Each holds `batch_size / join` samples."""
    vary: Callable[[CosmosSample, np.random.Generator], CosmosSample] | None = None
    """A function that makes the copies differ, as by a random crop."""

    def __post_init__(self) -> None:
        _check_least(self, copies=1, pool=1, join=1)
        if self.pool % self.copies or self.pool % self.join:
            raise InputError(
                f"A replay pool of {self.pool} does not divide by its {self.copies} copies and join of {self.join}; "
                "make it a multiple of both."
            )


@dataclass(frozen=True)
class Options:
    """The keyword arguments that every loader takes, besides those of a `[[data]]` table."""

    batch_size: int = 1
    """Samples in each of this rank's batches."""
    workers: int = 0
    prefetch: int = 2
    """Batches that each worker prepares ahead."""
    pin_memory: bool = False
    transforms: Sequence[Callable[[CosmosSample], CosmosSample | None]] = ()
    """Functions applied to each sample in turn. One that returns None drops the sample."""
    rank: int = 0
    world_size: int = 1
    """The number of data-parallel ranks. Processes that pass the same `rank` and `world_size` get the same batches."""
    seed: int = 0
    start_step: int = 0
    """The batches to skip, which is the number of steps already trained."""
    validation: bool = False
    """Whether to go through every sample once, in order, and stop."""
    replay: Replay | None = None
    index_folder: str | Path = ".kinoloom/index"
    damage_limit: float = 0.05
    """The share of this rank's draws that may meet a damaged clip, as `train.damage_limit`. 1 sets no limit."""

    def __post_init__(self) -> None:
        _check_least(self, batch_size=1, workers=0, prefetch=1, rank=0, world_size=1, seed=0, start_step=0)
        if not isinstance(self.damage_limit, int | float) or not 0 <= self.damage_limit <= 1:
            raise InputError(f"damage_limit is {self.damage_limit!r}; give a share from 0 to 1.")
        if self.rank >= self.world_size:
            raise InputError(f"rank is {self.rank} but world_size is {self.world_size}; ranks count from 0.")
        if self.replay and self.validation:
            raise InputError("Validation shows each sample once, so it cannot replay; leave `replay` out.")
        if self.replay and self.batch_size % self.replay.join:
            raise InputError(f"batch_size {self.batch_size} does not divide by join {self.replay.join}; change one.")


def _check_least(holder: object, **least: int) -> None:
    for name, bound in least.items():
        value = getattr(holder, name)
        if not isinstance(value, int) or value < bound:
            raise InputError(f"{name} is {value!r}; give a whole number, {bound} or more.")
