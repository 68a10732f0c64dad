"""From a schedule to batches, decoded by torch's workers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from kinoloom.core import rng
from kinoloom.core.errors import InputError, KinoloomError, UnusableError
from kinoloom.data.corpus.corpus import Pool
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import Clip
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.specs import Example
from kinoloom.io.console import warn
from kinoloom.loaders.options import CosmosSample, Options
from kinoloom.loaders.schedule import Candidate, Entry, Load, Training, Validation, substitutes
from kinoloom.loaders.urls import Urls

Builder = Callable[[Source, int, Clip, Example], CosmosSample]
"""A function that decodes the example that was drawn from a row of a source."""

_MIN_DRAWS = 200
"""`damage_limit` is a share of at least this many draws, as in training, so one early damaged clip ends nothing."""


class Loader:
    """An iterable of batches. Each iteration starts again from `start_step`."""

    def __init__(
        self,
        sources: Sequence[Source],
        pools: Sequence[Pool],
        build: Builder,
        options: Options,
        rejected: Counter[str],
        urls: Urls,
    ) -> None:
        self.options = options
        self.rejected = rejected
        """The clips that the scan left out, by reason."""
        self.dropped: Counter[str] = Counter()
        """The samples that this rank has dropped while loading, by reason."""
        self._schedule = (Validation if options.validation else Training)(pools, options)
        self._loads = _Loads(sources, self._schedule, build, options, urls)

    def __len__(self) -> int:
        if isinstance(self._schedule, Training):
            raise TypeError("A training loader is endless; only a validation loader has a length.")
        return len(self._schedule)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[CosmosSample]:
        replay = self.options.replay
        if replay is None:
            yield from self._decoded()
            return
        entries = self._replayed()
        while True:
            yield collate([sample for entry in islice(entries, replay.join) for sample in entry], copy=True)

    def _decoded(self) -> Iterator[Any]:
        options, damage = self.options, _Damage(self.options.damage_limit)
        for loaded, drops in DataLoader(
            self._loads,
            batch_size=None,
            sampler=_FirstUses(self._schedule.entries),
            collate_fn=_as_it_is,
            num_workers=options.workers,
            prefetch_factor=options.prefetch if options.workers else None,
            pin_memory=options.pin_memory,
            generator=torch.Generator(),  # or starting it would draw from the trainer's
        ):
            self.dropped.update(drop.kind for drop in drops)
            if isinstance(loaded, KinoloomError):
                raise loaded
            damage.note(self._schedule.load_size, [drop.reason for drop in drops if drop.damaged])
            yield loaded

    def _replayed(self) -> Iterator[list[CosmosSample]]:
        decoded, vary = self._decoded(), self.options.replay and self.options.replay.vary
        pool: dict[Load, list[CosmosSample]] = {}
        for entry in self._schedule.entries():
            if entry.first:
                pool[entry.load] = next(decoded)
            samples = pool.pop(entry.load) if entry.last else pool[entry.load]
            if vary:
                samples = [vary(_copied(each), rng.generator(entry.key, place)) for place, each in enumerate(samples)]
            yield samples


@dataclass(frozen=True)
class _FirstUses:
    """A torch sampler of the loads to decode: each once, however often replay uses it."""

    entries: Callable[[], Iterator[Entry]]

    def __iter__(self) -> Iterator[Load]:
        return (entry.load for entry in self.entries() if entry.first)


@dataclass(frozen=True)
class _Drop:
    kind: str
    reason: str
    damaged: bool
    """Whether the clip was at fault. A transform may drop any share."""
    counted: bool


class _FilteredError(UnusableError):
    """A transform returned None."""


@dataclass
class _Damage:
    """The draws of one iteration on one rank, and those that met a damaged clip."""

    limit: float
    draws: int = 0
    damaged: int = 0
    told: set[str] = field(default_factory=set)

    def note(self, draws: int, reasons: list[str]) -> None:
        """Warn of each damaged clip once, and raise when there are too many for the batches to stand for the source."""
        self.draws += draws
        self.damaged += len(reasons)
        # A draw may try several damaged clips, so the count can pass the draws. A limit of 1 still means none.
        if self.limit < 1 and self.damaged > self.limit * max(self.draws, _MIN_DRAWS):
            raise InputError(
                f"{self.damaged} draws met damaged clips, more than damage_limit={self.limit:g} allows. The latest: "
                f"{reasons[-1]} Restore or remove the files, or raise the limit."
            )
        for reason in reasons:
            if reason not in self.told:
                self.told.add(reason)
                warn(f"The loader draws another clip: {reason}", any_rank=True)


@dataclass(frozen=True)
class _Loads(Dataset[tuple[Any, list[_Drop]]]):
    """The data set that torch's workers read. It keeps no state, so their number and timing change no batch."""

    sources: Sequence[Source]
    schedule: Training | Validation
    build: Builder
    options: Options
    urls: Urls

    def __getitem__(self, load: Load) -> tuple[Any, list[_Drop]]:
        drops: list[_Drop] = []
        try:
            samples = self._load(*load, drops)
            loaded: Any = samples if self.options.replay else collate(samples)
        except KinoloomError as error:
            loaded = error  # Raised here, torch would turn it into a traceback of another type.
        return loaded, [drop for drop in drops if drop.counted]

    def _load(self, step: int, first: int, drops: list[_Drop]) -> list[CosmosSample]:
        """The samples of a load. A dropped one is replaced by one of its size, or else all come from another size."""
        slots = range(first, first + self.schedule.load_size)
        planned = [self.schedule.at(step, slot) for slot in slots]
        own = planned[0][0]
        for pool in (own, *(pool for pool in self.schedule.pools if pool is not own)):
            filled = [
                self._fill(
                    candidate if pool is own else None, pool, rng.key(self.options.seed, step, slot, "again"), drops
                )
                for slot, (_, candidate) in zip(slots, planned, strict=True)
            ]
            if samples := [sample for sample in filled if sample is not None]:
                break
        if len(samples) < len(slots):
            raise InputError(f"Too many samples were dropped to fill a batch. The last: {drops[-1].reason}")
        return samples

    def _fill(self, planned: Candidate | None, pool: Pool, key: int, drops: list[_Drop]) -> CosmosSample | None:
        for candidate in chain([planned] if planned else [], substitutes(pool, key)):
            filler = self.options.validation and candidate is not planned
            try:
                sample = self._sample(candidate)
            except UnusableError as error:
                drops.append(_Drop(error.kind, str(error), not isinstance(error, _FilteredError), counted=not filler))
            else:
                return sample | {"__filler__": filler} if self.options.validation else sample
        return None

    def _sample(self, candidate: Candidate) -> CosmosSample:
        source, row = self.sources[candidate.pool.source], candidate.window.row
        chance, training = partial(rng.generator, candidate.key), not self.options.validation
        example = draw_example(source, candidate.window, candidate.pool.task, chance, augment=training)
        clip = source.index[row]
        sample = self.build(source, row, clip, example)
        url = self.urls(clip.target.location)
        sample |= {"__key__": clip.id, "__url__": url, "__seed__": rng.key(candidate.key, "user")}
        for transform in self.options.transforms:
            if (changed := transform(sample)) is None:
                name = getattr(transform, "__name__", type(transform).__name__)
                raise _FilteredError(f"dropped by {name}", f"{name} returned None for {clip.id}; have it keep more.")
            sample = changed
        return sample


def collate(samples: Sequence[CosmosSample], *, copy: bool = False) -> CosmosSample:
    """Stack numbers, and tensors of one shape, and list the rest. A lone sample's tensors are shared unless `copy`."""
    batch: CosmosSample = {}
    for key in dict.fromkeys(key for sample in samples for key in sample):
        values: list[Any] = [sample.get(key) for sample in samples]
        if all(isinstance(value, torch.Tensor) and value.shape == values[0].shape for value in values):
            batch[key] = torch.stack(values) if copy or len(values) > 1 else values[0][None]
        elif all(isinstance(value, int | float) for value in values):
            batch[key] = torch.tensor(values, dtype=torch.float64 if float in map(type, values) else None)
        else:
            batch[key] = [_copy(value) for value in values] if copy else values
    return batch


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else list(value) if isinstance(value, list) else value


def _copied(sample: CosmosSample) -> CosmosSample:
    return {key: _copy(value) for key, value in sample.items()}


def _as_it_is(loaded: Any) -> Any:
    return loaded
