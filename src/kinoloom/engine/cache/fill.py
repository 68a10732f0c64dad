"""Filling the cache ahead of training."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby, islice, repeat
from typing import NamedTuple

from kinoloom.core.errors import UnusableError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.parts import JobPart
from kinoloom.core.workers import Ranks, ordered_map
from kinoloom.data.corpus.source import Source
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.plan.examples import every_example
from kinoloom.data.specs import FrameSlice
from kinoloom.data.windows.numbering import Window
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.encoding import batch_kind
from kinoloom.engine.cache.fetch import Input, conditioning_requests, decoded_or_fault, repeats, target_requests
from kinoloom.families.base import TEXT, EncodeRequest, Family
from kinoloom.io.console import progress, warn

KINDS = ("latents", "text", "auxiliary")
Inputs = dict[str, list[Input]]

PASS_BYTES = 1 << 30
"""The most bytes of pixels that one decoding pass over a clip returns."""
_PIECE_WINDOWS = 16
_FIRST_PIECES = 256
_WHOLE = JobPart()


@dataclass(frozen=True)
class PlannedEncode:
    """An encode request that the cache should hold the result of."""

    request: EncodeRequest
    kind: str
    """`latents` of a window, `text` of a prompt, or `auxiliary`: conditions, and the prompts that dropout makes."""
    clip: tuple[int, int]
    """The number of the source, and the clip's row in its index."""


@dataclass
class FillCounts:
    """How many entries of each kind a fill encoded or reused, and a message for each clip that was damaged."""

    encoded: Counter[str] = field(default_factory=Counter)
    reused: Counter[str] = field(default_factory=Counter)
    damaged: list[str] = field(default_factory=list)


class _Piece(NamedTuple):
    """Some neighbouring windows of one clip, each with the tasks that it serves. Parts and ranks share these out."""

    source: int
    windows: list[tuple[Window, list[str]]]


@dataclass
class _Survey:
    """What some pieces need of the cache."""

    kinds: dict[str, str] = field(default_factory=dict)
    """The kind of each entry, by key."""
    missing: dict[str, PlannedEncode] = field(default_factory=dict)
    repeats: int = 0
    """How many windows have the same pixels as another, and so share its entry."""

    def add(self, key: str, kind: str) -> None:
        if self.kinds.get(key, "auxiliary") == "auxiliary":
            self.kinds[key] = kind
        elif kind == "latents":
            self.repeats += 1

    def merge(self, other: "_Survey") -> None:
        for key, kind in other.kinds.items():
            self.add(key, kind)
        self.missing |= other.missing
        self.repeats += other.repeats


def planned_encodes(draws: Draws, family: Family) -> Iterator[PlannedEncode]:
    """Every encode request that training or evaluation will repeat. A window's comes once; others may recur."""
    return (planned for piece in _pieces(draws) for planned in _encodes_of(piece, draws, family))


def _pieces(draws: Draws) -> Iterator[_Piece]:
    for number, source in enumerate(draws.sources):
        if source.settings.rests:
            continue
        by_task = (zip(source.windows(task, source.used).by_clip(), repeat(task)) for task in source.tasks)
        for _, clip in groupby(heapq.merge(*by_task, key=lambda each: each[0][0].row), lambda each: each[0][0].row):
            tasks: dict[Window, list[str]] = {}
            for windows, task in clip:
                for window in dict.fromkeys(windows):
                    tasks.setdefault(window, []).append(task)
            served = list(tasks.items())
            yield from (
                _Piece(number, served[at : at + _PIECE_WINDOWS]) for at in range(0, len(served), _PIECE_WINDOWS)
            )


def _encodes_of(piece: _Piece, draws: Draws, family: Family) -> Iterator[PlannedEncode]:
    source = draws.sources[piece.source]
    for window, tasks in piece.windows:
        known = False
        for task in tasks:
            requests = list(window_requests(family, draws.settings, source, window, task))
            for request, kind in requests:
                if not (known and kind == "latents"):
                    yield PlannedEncode(request, kind, (piece.source, window.row))
            known |= any(kind == "latents" for _, kind in requests)  # a task with random controls gives none


def window_requests(
    family: Family, settings: DrawSettings, source: Source, window: Window, task: str
) -> Iterator[tuple[EncodeRequest, str]]:
    """The encode requests of a window and task that are worth caching, each with its kind."""
    seen: set[tuple[FrameSlice, ...]] = set()
    for example in every_example(source, window, task):  # each of a clip's captioned stretches has its own targets
        requests = [(each, "latents") for each in target_requests(family, example) if example.targets not in seen]
        if all(repeats(request, example) for request, _ in requests):
            seen.add(example.targets)
        for variant, spec in enumerate(settings.variants(example, source)):
            for request in conditioning_requests(family, spec):
                requests.append((request, "text" if request.encoder == TEXT and variant == 0 else "auxiliary"))
        yield from ((request, kind) for request, kind in requests if repeats(request, example))


@naming_exhaustion("cache")
def fill(
    cache: Cache,
    draws: Draws,
    ranks: Ranks,
    kinds: Collection[str] = KINDS,
    batch: int = 1,
    part: JobPart = _WHOLE,
    stopping: Callable[[], bool] = lambda: False,
) -> FillCounts:
    """Encode what is missing, one encoder at a time. Of a large set, a few windows come before the rest is checked.

    Those show at once whether encoding works, and how fast. Parts take pieces in turn, and need know nothing of each
    other, since an entry is written atomically and is the same whoever writes it. Once a rank finds that it is
    `stopping`, it encodes no more.
    """
    pieces, counts = islice(_pieces(draws), part.number - 1, None, part.count), FillCounts()
    done: set[str] = set()

    def encode(encoder: str) -> None:
        own = {key: each for key, each in survey.missing.items() if each.request.encoder == encoder and key not in done}
        for keys, damaged in ranks.gather(_encode(cache, encoder, own, ranks, batch, stopping)):
            counts.encoded.update(survey.kinds[key] for key in keys)
            counts.damaged += damaged
        done.update(own)

    first, following = list(islice(pieces, _FIRST_PIECES)), list(islice(pieces, 1))
    survey = ranks.on_rank0(lambda: _check(cache, draws, kinds, first))  # it hashes the encoders' files for all
    if following:
        if encoders := _encoders(survey):
            encode(encoders[0])
        with ranks.patience():
            own = _check(cache, draws, kinds, ranks.share([*following, *pieces]))
        for each in ranks.gather(own):
            survey.merge(each)
    for encoder in sorted(_encoders(survey), key=lambda name: name not in cache.encoders.loaded):
        encode(encoder)
        cache.encoders.release()
    counts.reused.update(kind for key, kind in survey.kinds.items() if key not in survey.missing)
    counts.reused["latents"] += survey.repeats
    return counts


def _encoders(survey: _Survey) -> list[str]:
    return sorted({planned.request.encoder for planned in survey.missing.values()})


def _check(cache: Cache, draws: Draws, kinds: Collection[str], pieces: Sequence[_Piece]) -> _Survey:
    survey = _Survey()
    with progress("Checking the cache", sum(len(piece.windows) for piece in pieces)) as advance:
        for piece in pieces:
            for planned in (each for each in _encodes_of(piece, draws, cache.family) if each.kind in kinds):
                key = cache.keys.of(planned.request)
                if key not in survey.kinds and (cache.store is None or key not in cache.store):
                    survey.missing[key] = planned
                if not (planned.request.sound and key in survey.kinds):  # that is no window of its own
                    survey.add(key, planned.kind)
            advance(by=len(piece.windows))
    return survey


def _encode(
    cache: Cache,
    encoder: str,
    missing: dict[str, PlannedEncode],
    ranks: Ranks,
    batch: int,
    stopping: Callable[[], bool],
) -> tuple[list[str], list[str]]:
    """Encode this rank's share, while workers decode and a thread writes. Returns its keys, and the damaged clips."""
    passes, encoded, damaged = ranks.share(list(_passes(missing))), list[str](), list[str]()
    reads = any(request.slices or request.sound for requests in passes for request in requests.values())
    workers = cache.workers if reads else 0
    with (
        ordered_map(decoded_or_fault, passes, workers, ahead=workers + 1) as decoded,
        progress(f"Encoding with {encoder}", sum(map(len, passes))) as advance,
        ThreadPoolExecutor(1) as writer,
    ):
        written: Future[None] = writer.submit(lambda: None)
        for inputs in _batches(decoded, missing, batch, damaged):
            if stopping():
                break
            requests = [missing[key].request for key in inputs]
            results = cache.encoders.encode_many(requests, list(inputs.values()))
            for key, request, result in zip(inputs, requests, results, strict=True):
                written.result()
                written = writer.submit(cache.keep, key, request, result)
                encoded.append(key)
                advance()
        written.result()
    return encoded, damaged


def _batches(
    decoded: Iterable[Inputs | UnusableError], missing: dict[str, PlannedEncode], most: int, damaged: list[str]
) -> Iterator[Inputs]:
    """Group decoded requests into batches of one `batch_kind`. A batch goes early if too many pixels are waiting."""
    waiting: dict[Hashable, Inputs] = defaultdict(dict)
    for inputs in decoded:
        if isinstance(inputs, UnusableError):
            warn(f"Not cached: {inputs}", any_rank=True)
            damaged.append(str(inputs))
            continue
        for key, pixels in inputs.items():
            kind = batch_kind(missing[key].request)
            waiting[kind][key] = pixels
            held = sum(_bytes(missing[each].request) for batch in waiting.values() for each in batch)
            if len(waiting[kind]) == most or held > most * PASS_BYTES // 4:
                yield waiting.pop(kind)
    yield from waiting.values()


def _bytes(request: EncodeRequest) -> int:
    return sum(3 * len(each.frames) * each.size[0] * each.size[1] for each in request.slices)


def _passes(missing: dict[str, PlannedEncode]) -> Iterator[dict[str, EncodeRequest]]:
    """Encode requests grouped by clip, so that a clip is decoded once for all its windows that fit in memory."""
    by_clip = defaultdict(list)
    for key, planned in missing.items():
        by_clip[planned.clip].append((key, planned.request))
    for requests in by_clip.values():
        group: dict[str, EncodeRequest] = {}
        size = 0
        for key, request in sorted(requests, key=lambda item: [each.frames[0] for each in item[1].slices]):
            own = _bytes(request)
            if group and size + own > PASS_BYTES:
                yield group
                group, size = {}, 0
            group[key] = request
            size += own
        yield group
