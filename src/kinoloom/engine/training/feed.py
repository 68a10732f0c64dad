"""The data loader: prefetching each step's samples in worker processes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kinoloom.core.errors import KinoloomError
from kinoloom.core.workers import ordered_map
from kinoloom.data.plan.draws import replaced_attempts
from kinoloom.data.plan.stages import StagedDraws
from kinoloom.engine.cache.cache import Cache, Sample, micro_batches
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.fetcher import Damage, Fetcher
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import RankBatch


@dataclass(frozen=True)
class StepData:
    """The data of one optimizer step. All but `share` and `loading_seconds` is the same on every rank."""

    share: RankBatch
    task: str
    expert: str
    """The expert that it trains, or "" in a model that has none."""
    clips: list[str]
    """The ids of the global batch's clips, in slot order."""
    tokens: int
    damage: list[Damage]
    loading_seconds: float = 0.0
    """How long this rank waited for its own samples."""


class HaltError(KinoloomError):
    """A step's data cannot be loaded. Every rank raises this together, so they can still save a checkpoint."""


@dataclass
class _Loaded:
    samples: dict[int, Sample] = field(default_factory=dict)
    damage: list[Damage] = field(default_factory=list)
    fault: str = ""


@contextmanager
def feed(
    draws: StagedDraws,
    cache: Cache,
    world: World,
    steps: range,
    settings_at: Callable[[int], TrainSettings],
    damage: Sequence[Damage] = (),
) -> Iterator[Iterator[StepData]]:
    """Yield an iterator over the steps' data, in order.

    The ranks of a Ulysses sequence group each load some of the group's samples, and then all-gather them.
    """
    patch = cache.family.geometry.patch
    fetcher = Fetcher(draws.since(steps.start), cache.keys, cache.store, replaced_attempts(damage))

    def share_of(step: int) -> tuple[range, list[Sequence[int]]]:
        """The slots of this rank's sequence group, and those that this rank loads, by micro-batch."""
        batch, micro_batch = settings_at(step).batch, settings_at(step).micro_batch
        own = range(batch)[world.data_rank :: world.data_size]
        # With more ranks than slots, a rank that has none still needs a sample, to run with no weight.
        slots = (own or [world.data_rank % batch])[world.sequence.rank :: world.sequence.size]
        return own, [slots[start : start + micro_batch] for start in range(0, len(slots), micro_batch)]

    def load(results: Iterator[Any], own: range, chunks: list[Sequence[int]]) -> _Loaded:
        loaded = _Loaded()
        try:
            for chunk in chunks:
                if isinstance(result := next(results), KinoloomError):
                    raise result
                for slot, (draw, fetched, damaged) in zip(chunk, result, strict=True):
                    loaded.samples[slot] = replace(cache.sample(draw, fetched), slot=slot)
                    loaded.damage += damaged if own else []
        except KinoloomError as error:
            loaded.fault = str(error)
        return loaded

    def next_step(results: Iterator[Any], step: int) -> StepData:
        settings, (own, chunks) = settings_at(step), share_of(step)
        began = time.perf_counter()
        loaded = load(results, own, chunks)
        seconds = time.perf_counter() - began
        held = {slot: each for part in world.gather_in_sequence(loaded.samples) for slot, each in part.items()}
        samples = [held[slot] for slot in own if slot in held]
        listed = {slot: (sample.clip, sample.tokens(patch)) for slot, sample in loaded.samples.items() if own}
        passes = len(list(micro_batches(samples, settings.micro_batch)))
        faults, counts, lists, damages = zip(*world.gather((loaded.fault, passes, listed, loaded.damage)), strict=True)
        if any(faults):
            raise HaltError(max(faults))
        by_slot = {slot: entry for each in lists for slot, entry in each.items()}
        clips, sizes = zip(*(by_slot[slot] for slot in range(settings.batch)), strict=True)
        filler = min(held.values(), key=lambda sample: sample.latents.numel())
        found = sorted((entry for each in damages for entry in each), key=lambda e: (e["slot"], e["attempt"]))
        task, expert = filler.conditioning.task, draws.of(step).expert_at(filler.sigma)
        return StepData(RankBatch(samples, filler, max(counts)), task, expert, list(clips), sum(sizes), found, seconds)

    work = ((step, chunk) for step in steps for chunk in share_of(step)[1])
    most_chunks = max(len(share_of(stage.first_step)[1]) for stage in fetcher.draws.stages)
    with ordered_map(fetcher, work, cache.workers, ahead=cache.workers + most_chunks) as results:
        yield (next_step(results, step) for step in steps)
