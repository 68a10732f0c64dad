"""How long a job takes on this machine, from timing a few of its encodes and steps. Nothing of them is kept."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import TypeVar

import numpy as np
import torch

from kinoloom.engine.cache.cache import Cache, collate
from kinoloom.engine.cache.fetch import decode_requests
from kinoloom.engine.forecast.attention import choose_attention
from kinoloom.engine.forecast.duration import Durations, Work
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import RankBatch, Trainer
from kinoloom.engine.weights.building import compute_dtype, for_training, load, start_adapter
from kinoloom.families.base import EncodeRequest
from kinoloom.families.trials import try_device

_T = TypeVar("_T")
_LEAST_SECONDS = 0.5
"""Work that takes less is repeated for so long."""


def measure(work: Work, recipe: JobSettings, largest: Workload, device: torch.device) -> Durations:
    """The durations on one rank. Loading and compiling count once, in the phase that first needs them."""
    caching = _caching(work, Cache(largest.family, recipe.cache, device))
    watch, tokens, began = _Stopwatch(device), attrgetter("tokens"), perf_counter()
    trainer = _trainer(recipe, largest, device)
    training = perf_counter() - began
    for train, shapes in work.steps:
        trainer.adopt(train)
        training += _total(shapes.items(), tokens, partial(_step, watch, trainer, train))
    generating = _total(work.passes.items(), tokens, partial(_forward, watch, trainer))
    return Durations(caching, training + watch.warming, generating)


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.warming = 0.0
        """The seconds by which first calls took longer than later ones."""

    def __call__(self, work: Callable[[], object]) -> float:
        """The seconds that `work` takes, once it has run before."""
        first, times = self._once(work), [self._once(work)]
        while sum(times) < _LEAST_SECONDS and len(times) < 20:
            times.append(self._once(work))
        seconds = sum(times) / len(times)
        self.warming += max(first - seconds, 0)
        return seconds

    def _once(self, work: Callable[[], object]) -> float:
        began = perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter() - began


def _total(counts: Iterable[tuple[_T, float]], size: Callable[[_T], int], seconds: Callable[[_T], float]) -> float:
    """The seconds of so many of each item, interpolated from those of the smallest, the middle and the largest."""
    counts = list(counts)
    by_size = {size(item): item for item, _ in counts}
    sizes = sorted(by_size)
    timed = sorted({*sizes[:1], *sizes[len(sizes) // 2 :][:1], *sizes[-1:]})
    times = [seconds(by_size[each]) for each in timed]
    return sum(count * float(np.interp(size(item), timed, times)) for item, count in counts)


def _caching(work: Work, encoded: Cache) -> float:
    encoders, watch = encoded.encoders, _Stopwatch(encoded.encoders.device)
    by_encoder = defaultdict(list)
    for request, count in work.encodes:
        by_encoder[request.encoder].append((request, count))

    def seconds(request: EncodeRequest) -> float:
        decoding = watch(lambda: decode_requests({"": request}))
        encoding = watch(partial(encoders.encode, request, decode_requests({"": request})[""]))
        overlapped = encoded.workers and encoders.device.type == "cuda"
        return max(encoding, decoding / encoded.workers) if overlapped else encoding + decoding

    total = 0.0
    for requests in by_encoder.values():
        total += _total(requests, _pixels, seconds)
        encoders.release()
    gc.collect()
    return total + watch.warming


def _pixels(request: EncodeRequest) -> int:
    return sum(math.prod(each.size) * len(each.frames) for each in request.slices)


def _trainer(recipe: JobSettings, largest: Workload, device: torch.device) -> Trainer:
    family, train, world = largest.family, recipe.train, World(device, recipe.parallel)
    dtype = compute_dtype(train.precision, device)
    try_device(device, dtype)
    choose_attention(train, largest, world, dtype)
    network = for_training(family, largest.tasks, recipe.lora, world, dtype, train)
    load(network, family, [], device, train.swap_blocks, recipe.cache.folder)
    if recipe.lora:
        start_adapter(network, recipe.lora, 0, None, family.weights())
    return Trainer(network, largest.objective, train, world, dtype, 0, recipe.lora)


def _step(watch: _Stopwatch, trainer: Trainer, train: TrainSettings, workload: Workload) -> float:
    """The seconds of a step: one micro-batch with the optimizer, and each further one without."""
    sample, (samples, _) = workload.sample(trainer.network), train.micro_batches(1)
    batch = RankBatch([sample] * samples, sample, 1)
    seconds = watch(lambda: trainer.step(1, batch))
    if train.batch > samples:
        seconds += (train.batch / samples - 1) * watch(lambda: trainer.backward(1, batch))
        trainer.network.zero_grad()
    return seconds


@torch.no_grad()
def _forward(watch: _Stopwatch, trainer: Trainer, workload: Workload) -> float:
    batch = collate([workload.sample(trainer.network)]).to(trainer.world.device)
    with trainer.evaluating(ema=False) as network:
        return watch(lambda: workload.objective(network, batch, trainer.dtype))
