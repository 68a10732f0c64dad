"""Filling the cache ahead of training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kinoloom.core.errors import UnusableError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.workers import Ranks, ordered_map
from kinoloom.data.corpus.source import Source
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.plan.examples import every_example
from kinoloom.data.specs import FrameSlice
from kinoloom.data.windows.numbering import Window
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.encoding import batch_kind
from kinoloom.engine.cache.fetch import Input, conditioning_requests, decode_requests, repeats
from kinoloom.families.base import TEXT, EncodeRequest, Family
from kinoloom.io.console import progress, warn

KINDS = ("latents", "text", "auxiliary")
Inputs = dict[str, list[Input]]

PASS_BYTES = 1 << 30
"""The most pixels that one pass over a clip hands back."""


@dataclass(frozen=True)
class Need:
    request: EncodeRequest
    kind: str
    """`latents` of a window, `text` of a prompt, or `auxiliary`: conditions, and the prompts that dropout makes."""
    clip: tuple[int, int]


@dataclass
class FillCounts:
    encoded: Counter[str] = field(default_factory=Counter)
    reused: Counter[str] = field(default_factory=Counter)
    damaged: list[str] = field(default_factory=list)


def needs(draws: Draws, family: Family) -> Iterator[Need]:
    """Every job that training or evaluation will repeat. Each window comes once; other jobs may come often."""
    for number, source in enumerate(draws.sources):
        seen = set()
        for task in source.tasks:
            for window in (window for clip in source.windows(task, source.used).by_clip() for window in clip):
                known = window in seen
                for request, kind in window_requests(family, draws.settings, source, window, task):
                    if kind == "latents":  # a task with random controls gives none
                        seen.add(window)
                    if not (known and kind == "latents"):
                        yield Need(request, kind, (number, window.row))


def window_requests(
    family: Family, settings: DrawSettings, source: Source, window: Window, task: str
) -> Iterator[tuple[EncodeRequest, str]]:
    """The jobs that a window will repeat for a task, each with its kind."""
    seen: set[tuple[FrameSlice, ...]] = set()
    for example in every_example(source, window, task):  # each of a clip's captioned stretches has its own targets
        requests = [
            (family.latent_request(frame_slice), "latents")
            for frame_slice in example.targets
            if example.targets not in seen
        ]
        if all(repeats(request, example) for request, _ in requests):
            seen.add(example.targets)
        for place, spec in enumerate(settings.variants(example.spec)):
            for request in conditioning_requests(family, spec):
                requests.append((request, "text" if request.encoder == TEXT and place == 0 else "auxiliary"))
        yield from ((request, kind) for request, kind in requests if repeats(request, example))


@naming_exhaustion("cache")
def fill(cache: Cache, draws: Draws, ranks: Ranks, kinds: Collection[str] = KINDS, batch: int = 1) -> FillCounts:
    """Encode what is missing, one encoder at a time. Workers decode and a thread writes while the encoder runs."""
    missing, tally = ranks.on_rank0(lambda: _missing(cache, draws, kinds))
    for encoder in sorted({need.request.encoder for need in missing.values()}):
        passes = ranks.share(list(_passes({key: n for key, n in missing.items() if n.request.encoder == encoder})))
        workers = cache.workers if any(request.slices for requests in passes for request in requests.values()) else 0
        with (
            ordered_map(_decode, passes, workers, ahead=workers + 1) as decoded,
            progress(f"Encoding with {encoder}", sum(map(len, passes))) as advance,
            ThreadPoolExecutor(1) as writer,
        ):
            written: Future[None] = writer.submit(lambda: None)
            for inputs in _batches(decoded, missing, batch, tally):
                requests = [missing[key].request for key in inputs]
                results = cache.encoders.encode_many(requests, list(inputs.values()))
                for key, request, result in zip(inputs, requests, results, strict=True):
                    written.result()
                    written = writer.submit(cache.keep, key, request, result)
                    tally.encoded[missing[key].kind] += 1
                    advance()
            written.result()
        cache.encoders.release()
    tallies = ranks.gather(tally)
    return FillCounts(
        sum((t.encoded for t in tallies), Counter()), tally.reused, [x for t in tallies for x in t.damaged]
    )


def _batches(
    decoded: Iterable[Inputs | UnusableError], missing: dict[str, Need], most: int, tally: FillCounts
) -> Iterator[Inputs]:
    """Jobs wait for others of their kind, unless too many pixels are waiting."""
    waiting: dict[Hashable, Inputs] = defaultdict(dict)
    for inputs in decoded:
        if isinstance(inputs, UnusableError):
            warn(f"Not cached: {inputs}", any_rank=True)
            tally.damaged.append(str(inputs))
            continue
        for key, pixels in inputs.items():
            kind = batch_kind(missing[key].request)
            waiting[kind][key] = pixels
            held = sum(_bytes(missing[each].request) for batch in waiting.values() for each in batch)
            if len(waiting[kind]) == most or held > most * PASS_BYTES // 4:
                yield waiting.pop(kind)
    yield from waiting.values()


def _bytes(request: EncodeRequest) -> int:
    return sum(
        3 * len(frame_slice.frames) * frame_slice.size[0] * frame_slice.size[1] for frame_slice in request.slices
    )


def _missing(cache: Cache, draws: Draws, kinds: Collection[str]) -> tuple[dict[str, Need], FillCounts]:
    wanted: dict[str, Need] = {}
    tally = FillCounts()
    for need in needs(draws, cache.family):
        if need.kind in kinds:
            key = cache.keys.of(need.request)
            if key not in wanted or wanted[key].kind == "auxiliary":
                wanted[key] = need
            elif need.kind == "latents":  # the same pixels as another window
                tally.reused[need.kind] += 1
    missing = {key: need for key, need in wanted.items() if cache.store is None or key not in cache.store}
    tally.reused.update(need.kind for key, need in wanted.items() if key not in missing)
    return missing, tally


def _passes(missing: dict[str, Need]) -> Iterator[dict[str, EncodeRequest]]:
    """Jobs grouped by clip, so that a clip is decoded once for all its windows that fit in memory together."""
    by_clip = defaultdict(list)
    for key, need in missing.items():
        by_clip[need.clip].append((key, need.request))
    for requests in by_clip.values():
        group: dict[str, EncodeRequest] = {}
        size = 0
        for key, request in sorted(
            requests, key=lambda item: [frame_slice.frames[0] for frame_slice in item[1].slices]
        ):
            own = _bytes(request)
            if group and size + own > PASS_BYTES:
                yield group
                group, size = {}, 0
            group[key] = request
            size += own
        yield group


def _decode(requests: dict[str, EncodeRequest]) -> Inputs | UnusableError:
    try:
        return decode_requests(requests)
    except UnusableError as error:
        return error
