"""Which settings fit a card."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

from kinoloom.forecast.peak import Forecaster, Peak
from kinoloom.memory.checkpointing import Level
from kinoloom.parallel.settings import ParallelSettings
from kinoloom.training.settings import TrainSettings
from kinoloom.weights.building import has_frozen_blocks

LEVELS: tuple[Level, ...] = get_args(Level)
CONTEXT_BYTES = 0.8e9
"""What CUDA itself takes of a card."""
_USABLE = 0.9
"""The allocator leaves gaps, and kernels have workspaces."""


@dataclass(frozen=True)
class Proposal:
    train: TrainSettings
    overrides: list[str]
    peak: Peak


def room(card_bytes: float) -> float:
    """What tensors may take of a card."""
    return card_bytes * _USABLE - CONTEXT_BYTES


def propose(forecaster: Forecaster, train: TrainSettings, parallel: ParallelSettings, most: float) -> Proposal | None:
    """The fastest settings within `most` bytes. Those that change the result come only if no exact ones fit."""
    for trained, laid in _candidates(forecaster, train, parallel, most):
        candidate = train.replace(**trained), parallel.replace(**laid)
        if forecaster.floor(*candidate) <= most and (peak := forecaster.peak(*candidate)).total <= most:
            return Proposal(
                candidate[0], [*_changes("train", train, trained), *_changes("parallel", parallel, laid)], peak
            )
    return None


def remedies(train: TrainSettings, *, adapter: bool, ranks: int) -> list[str]:
    """What is left to try, the cheapest first."""
    tighter = LEVELS[LEVELS.index(train.checkpointing) + 1 :]
    options = {
        "train.micro_batch=1": min(train.micro_batch, train.batch) > 1,
        f"train.checkpointing={' or '.join(tighter)}": bool(tighter),
        "a higher parallel.sequence or parallel.shard": ranks > 1,
        "a higher train.swap_blocks": adapter and ranks == 1,
        "train.fp8=true": adapter and not train.fp8,
        "train.optimizer=adamw8bit": not adapter and train.optimizer != "adamw8bit",
        "a [lora] table": not adapter,
        "fewer frames or a lower resolution": True,
    }
    return [option for option, helps in options.items() if helps]


def _candidates(
    forecaster: Forecaster, train: TrainSettings, parallel: ParallelSettings, most: float
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """In order of speed: recomputing costs less than trading tokens, and that less than copying from the host."""
    ranks, heads = forecaster.ranks, forecaster.workload.family.heads
    frozen = has_frozen_blocks(forecaster.network(False))
    sequences = [size for size in range(parallel.sequence, ranks + 1) if ranks % size == heads % size == 0]
    lossy: dict[str, Any] = {"fp8": True} if frozen else {"optimizer": "adamw8bit"}
    for loss in ({}, lossy):
        for shard, sequence in product(dict.fromkeys([parallel.shard or ranks, ranks]), sequences):
            layout = {"sequence": sequence} | ({"shard": shard} if parallel.shard else {})
            for level, samples in product(LEVELS, dict.fromkeys([train.micro_batch, 1])):
                yield loss | {"checkpointing": level, "micro_batch": samples, "swap_blocks": 0}, layout
        for level in LEVELS[2:] if frozen and ranks == 1 else ():
            changes = loss | {"checkpointing": level, "micro_batch": 1}
            yield changes | {"swap_blocks": _blocks_to_swap(forecaster, train.replace(**changes), parallel, most)}, {}


def _blocks_to_swap(forecaster: Forecaster, train: TrainSettings, parallel: ParallelSettings, most: float) -> int:
    """The fewest that fit, or else all."""
    blocks = len(forecaster.network(train.fp8).blocks())

    def fits(count: int) -> bool:
        return forecaster.peak(train.replace(swap_blocks=count), parallel).total <= most

    return min(bisect_left(range(blocks + 1), True, key=fits), blocks)


def _changes(table: str, settings: Any, values: Mapping[str, Any]) -> list[str]:
    changed = {key: value for key, value in values.items() if value != getattr(settings, key)}
    return [f"{table}.{key}={str(value).lower()}" for key, value in changed.items()]
