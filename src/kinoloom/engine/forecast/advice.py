"""Which settings make every phase of a job fit a machine."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from operator import attrgetter
from typing import Any

from kinoloom.core.machine import Machine
from kinoloom.core.settings.marks import Mark
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.phases import PHASES, JobForecaster, Phase, Usage
from kinoloom.engine.memory.checkpointing import LEVELS
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.building import has_frozen_blocks

Changes = dict[str, Any]
"""Values by dotted key, such as `train.swap_blocks`."""

CONTEXT_BYTES = 0.8e9
"""The GPU memory that CUDA itself takes."""
_USABLE = 0.9
"""The usable share of a memory.

A GPU loses some to fragmentation and workspaces, and a host to its system and page cache.
"""
_TILES = (512, 384, 256, 192, 128)


@dataclass(frozen=True)
class Limits:
    """The bytes that a phase may take."""

    gpu: float = math.inf
    host: float = math.inf

    @classmethod
    def of(cls, machine: Machine, share: float = _USABLE) -> "Limits":
        """A machine's limits, by default with room to spare. A `share` of 1 gives all its memory."""
        gpu = machine.gpu_bytes * share - CONTEXT_BYTES if machine.gpu_bytes else math.inf
        return cls(gpu, machine.host_bytes * share)

    def admit(self, usage: Usage) -> bool:
        return usage.gpu_bytes <= self.gpu and usage.host_bytes <= self.host


@dataclass(frozen=True)
class Proposal:
    recipe: JobSettings
    changes: Changes

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={str(value).lower()}" for key, value in self.changes.items()]

    @property
    def lossy(self) -> list[str]:
        """The keys among the changes that alter results."""
        keys = (key.split(".") for key in self.changes)
        return [f"{table}.{name}" for table, name in keys if getattr(self.recipe, table).mark_of(name) is Mark.STEP]


def propose(
    forecaster: JobForecaster,
    recipe: JobSettings,
    limits: Limits,
    phases: Collection[Phase] = PHASES,
    *,
    exact: bool = False,
) -> Proposal | None:
    """The fastest settings with which `phases` fit. Those that change results come only if no exact ones fit.

    With `exact` they never come, as a run that has begun may not change them.
    """
    search, given = Search(forecaster, limits, phases), changed(recipe, {"train.checkpointing": recipe.train.level})
    recipe = changed(recipe, {"train.faster_blocks": 0}) if "train" in phases else recipe
    for lossy in islice(search.lossy_changes(recipe), 1 if exact else None):
        for encoding in search.encodings(rounded := changed(recipe, lossy)):
            for layout in search.layouts(prepared := changed(rounded, encoding)):
                if search.fits(found := changed(prepared, layout)):
                    spare = search.spending_the_rest(found)
                    changes = (lossy | layout | spare | encoding).items()
                    differing = {key: value for key, value in changes if value != attrgetter(key)(given)}
                    if differing.get("train.faster_blocks"):  # it counts from a level, which may have been left open
                        differing = {"train.checkpointing": found.train.level} | differing
                    return Proposal(changed(found, spare), differing)
    return None


def remedies(train: TrainSettings, *, adapter: bool, ranks: int) -> list[str]:
    """The changes that could still lower a step's memory, the cheapest first."""
    tighter = LEVELS[LEVELS.index(train.level) + 1 :]
    options = {
        f"train.checkpointing={train.level} train.faster_blocks=0": train.faster_blocks > 0,
        "train.micro_batch=1": min(train.micro_batch, train.batch) > 1,
        f"train.checkpointing={' or '.join(tighter)}": bool(tighter),
        "a higher parallel.sequence or parallel.shard": ranks > 1,
        "a higher train.swap_blocks": adapter and ranks == 1,
        "train.fp8=true": adapter and not train.quantization,
        "train.nf4=true": adapter and not train.nf4,
        "train.optimizer=adamw8bit": not adapter and train.optimizer in ("muon", "adamw"),
        "a [lora] table": not adapter,
        "fewer frames or a lower resolution": True,
    }
    return [option for option, helps in options.items() if helps]


@dataclass(frozen=True)
class Search:
    """The candidates for `propose`: three kinds of changes, each listed from the best to the worst."""

    forecaster: JobForecaster
    limits: Limits
    phases: Collection[Phase]

    def fits(self, recipe: JobSettings) -> bool:
        """Whether every phase fits. A trace takes seconds, so lower bounds on a step are tried first."""
        if "train" in self.phases:
            room = self.limits.gpu if self.forecaster.machine.gpu_bytes else self.limits.host
            if self.forecaster.step.floor(recipe.train, recipe.parallel) > room:
                return False
            keeps_more = recipe.train.level in LEVELS[:2]
            if keeps_more and not self.fits(changed(recipe, {"train.checkpointing": "full", "train.faster_blocks": 0})):
                return False
        return all(self.limits.admit(self.forecaster.usage(recipe, phase)) for phase in self.phases)

    def lossy_changes(self, recipe: JobSettings) -> Iterator[Changes]:
        """The changes that alter results, mildest first: none, a VAE tile, 8-bit weights, an 8-bit optimizer, 4-bit
        weights.
        """
        train, step = recipe.train, self.forecaster.demands.step
        tiled = self.forecaster.family.codec_cost().parameters > 0
        tiles = [{"model.vae_tile": tile} for tile in _TILES if tiled and tile < (recipe.model.tile or max(step.size))]
        narrow = "train" in self.phases and (train.optimizer == "adamw" or not self._frozen)
        narrow &= train.optimizer != "prodigy"  # whose learning_rate would not suit AdamW
        optimizers: list[Changes] = [{}, {"train.optimizer": "adamw8bit"}] if narrow else [{}]
        eight: list[Changes] = [{}, {"train.fp8": True}] if self._frozen and not train.quantization else [{}]
        rounding = [weights | optimizer for optimizer, weights in product(optimizers, eight)]
        if self._frozen and not train.nf4:
            rounding += [{"train.fp8": False, "train.nf4": True} | optimizer for optimizer in optimizers]
        return (changes | tile for changes in rounding for tile in [{}, *tiles])

    def encodings(self, recipe: JobSettings) -> Iterator[Changes]:
        """The changes to how encoders and workers run.

        Unless they run beside the network, only the best that fits matters.
        """
        most = recipe.cache.worker_count
        workers: list[Changes] = [{}, *({"cache.workers": count} for count in (4, 2, 1, 0) if count < most)]
        streaming: list[Changes] = [{}, {"cache.stream_encoders": True}]
        options = (fewer | stream for fewer, stream in product(workers, streaming))
        if "cache" not in self.phases:
            return options
        fitting = (each for each in options if self.limits.admit(self.forecaster.usage(changed(recipe, each), "cache")))
        return fitting if self.forecaster.demands.live else islice(fitting, 1)

    def layouts(self, recipe: JobSettings) -> Iterator[Changes]:
        """The changes to where the network's tensors go: activation checkpointing, Ulysses, then block swapping."""
        ranks, parallel = self.forecaster.ranks, recipe.parallel
        if "train" not in self.phases:
            yield from self._swaps(recipe, {}) if self._frozen else [{}]
            return
        heads = self.forecaster.family.heads
        sequences = [size for size in range(parallel.sequence, ranks + 1) if ranks % size == heads % size == 0]
        shards = [1] if recipe.train.optimizer == "prodigy" else dict.fromkeys([parallel.shard or ranks, ranks])
        for shard, sequence in product(shards, sequences):
            split = {"parallel.sequence": sequence} | ({"parallel.shard": shard} if parallel.shard else {})
            for level, samples in product(LEVELS, dict.fromkeys([recipe.train.micro_batch, 1])):
                yield {"train.checkpointing": level, "train.micro_batch": samples, "train.swap_blocks": 0} | split
        if self._frozen and ranks == 1:
            for level in LEVELS[2:]:
                yield from self._swaps(recipe, {"train.checkpointing": level, "train.micro_batch": 1})

    def spending_the_rest(self, recipe: JobSettings) -> Changes:
        """The most blocks that can take the next faster checkpointing, in a recipe that fits."""
        if "train" not in self.phases:
            return {}
        blocks = 0 if recipe.train.checkpointing == "none" else len(self.forecaster.step.network.blocks())

        def overflows(count: int) -> bool:
            return not self.fits(changed(recipe, {"train.faster_blocks": count}))

        return {"train.faster_blocks": bisect_left(range(1, blocks), True, key=overflows)}

    def _swaps(self, recipe: JobSettings, changes: Changes) -> Iterator[Changes]:
        """The block swaps to try: the fewest blocks that fit the GPU, then all, which takes least of the host.

        Without a GPU only all are tried: that costs little time there, and leaves the host room to cache their file.
        """
        blocks = len(self.forecaster.step.network.blocks())

        def fits_gpu(count: int) -> bool:
            usages = self.forecaster.phases(changed(recipe, changes | {"train.swap_blocks": count}), self.phases)
            return all(usage.gpu_bytes <= self.limits.gpu for usage in usages.values())

        if fits_gpu(blocks):
            fewest = bisect_left(range(blocks), True, key=fits_gpu) if self.forecaster.machine.gpu_bytes else blocks
            yield from (changes | {"train.swap_blocks": count} for count in (fewest, blocks))

    @cached_property
    def _frozen(self) -> bool:
        """Whether the phases have frozen weights to round or to swap."""
        if "train" in self.phases:
            return has_frozen_blocks(self.forecaster.step.network)
        return "sample" in self.phases


def changed(recipe: JobSettings, changes: Mapping[str, Any]) -> JobSettings:
    """A recipe with other values, by dotted key."""
    for key, value in changes.items():
        table, name = key.split(".")
        recipe = recipe.replace(**{table: getattr(recipe, table).replace(**{name: value})})
    return recipe
