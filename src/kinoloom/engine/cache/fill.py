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
from kinoloom.engine.cache.fetch import Input, conditioning_requests, decoded_or_fault, repeats
from kinoloom.families.base import TEXT, EncodeRequest, Family
from kinoloom.io.console import progress, warn

KINDS = ("latents", "text", "auxiliary")
Inputs = dict[str, list[Input]]

PASS_BYTES = 1 << 30
"""The most bytes of pixels that one decoding pass over a clip returns."""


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


def planned_encodes(draws: Draws, family: Family) -> Iterator[PlannedEncode]:
    """Every encode request that training or evaluation will repeat. A window's comes once; others may recur."""
    for number, source in enumerate(draws.sources):
        seen = set()
        for task in source.tasks:
            for window in (window for clip in source.windows(task, source.used).by_clip() for window in clip):
                known = window in seen
                for request, kind in window_requests(family, draws.settings, source, window, task):
                    if kind == "latents":  # a task with random controls gives none
                        seen.add(window)
                    if not (known and kind == "latents"):
                        yield PlannedEncode(request, kind, (number, window.row))


def window_requests(
    family: Family, settings: DrawSettings, source: Source, window: Window, task: str
) -> Iterator[tuple[EncodeRequest, str]]:
    """The encode requests of a window and task that are worth caching, each with its kind."""
    seen: set[tuple[FrameSlice, ...]] = set()
    for example in every_example(source, window, task):  # each of a clip's captioned stretches has its own targets
        requests = [(family.latent_request(each), "latents") for each in example.targets if example.targets not in seen]
        if all(repeats(request, example) for request, _ in requests):
            seen.add(example.targets)
        for variant, spec in enumerate(settings.variants(example, source)):
            for request in conditioning_requests(family, spec):
                requests.append((request, "text" if request.encoder == TEXT and variant == 0 else "auxiliary"))
        yield from ((request, kind) for request, kind in requests if repeats(request, example))


@naming_exhaustion("cache")
def fill(cache: Cache, draws: Draws, ranks: Ranks, kinds: Collection[str] = KINDS, batch: int = 1) -> FillCounts:
    """Encode what is missing, one encoder at a time. Workers decode and a thread writes while the encoder runs."""
    missing, counts = ranks.on_rank0(lambda: _missing(cache, draws, kinds))
    for encoder in sorted({planned.request.encoder for planned in missing.values()}):
        passes = ranks.share(list(_passes({key: n for key, n in missing.items() if n.request.encoder == encoder})))
        workers = cache.workers if any(request.slices for requests in passes for request in requests.values()) else 0
        with (
            ordered_map(decoded_or_fault, passes, workers, ahead=workers + 1) as decoded,
            progress(f"Encoding with {encoder}", sum(map(len, passes))) as advance,
            ThreadPoolExecutor(1) as writer,
        ):
            written: Future[None] = writer.submit(lambda: None)
            for inputs in _batches(decoded, missing, batch, counts):
                requests = [missing[key].request for key in inputs]
                results = cache.encoders.encode_many(requests, list(inputs.values()))
                for key, request, result in zip(inputs, requests, results, strict=True):
                    written.result()
                    written = writer.submit(cache.keep, key, request, result)
                    counts.encoded[missing[key].kind] += 1
                    advance()
            written.result()
        cache.encoders.release()
    gathered = ranks.gather(counts)
    return FillCounts(
        sum((t.encoded for t in gathered), Counter()), counts.reused, [x for t in gathered for x in t.damaged]
    )


def _batches(
    decoded: Iterable[Inputs | UnusableError], missing: dict[str, PlannedEncode], most: int, counts: FillCounts
) -> Iterator[Inputs]:
    """Group decoded requests into batches of one `batch_kind`. A batch goes early if too many pixels are waiting."""
    waiting: dict[Hashable, Inputs] = defaultdict(dict)
    for inputs in decoded:
        if isinstance(inputs, UnusableError):
            warn(f"Not cached: {inputs}", any_rank=True)
            counts.damaged.append(str(inputs))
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


def _missing(cache: Cache, draws: Draws, kinds: Collection[str]) -> tuple[dict[str, PlannedEncode], FillCounts]:
    wanted: dict[str, PlannedEncode] = {}
    counts = FillCounts()
    for planned in planned_encodes(draws, cache.family):
        if planned.kind in kinds:
            key = cache.keys.of(planned.request)
            if key not in wanted or wanted[key].kind == "auxiliary":
                wanted[key] = planned
            elif planned.kind == "latents":  # the same pixels as another window
                counts.reused[planned.kind] += 1
    missing = {key: planned for key, planned in wanted.items() if cache.store is None or key not in cache.store}
    counts.reused.update(planned.kind for key, planned in wanted.items() if key not in missing)
    return missing, counts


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
