"""Filling the cache ahead of training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kinoloom.core.errors import UnusableError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.core.workers import Team, ordered_map
from kinoloom.data.corpus.source import Source
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.plan.examples import every_example
from kinoloom.data.specs import Cut
from kinoloom.data.windows.numbering import Window
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.encoding import batch_kind
from kinoloom.engine.cache.fetch import Input, decode_jobs, repeats, scene_jobs
from kinoloom.families.base import TEXT, Family, Job
from kinoloom.io.console import progress, say

KINDS = ("latents", "text", "auxiliary")
Inputs = dict[str, list[Input]]

PASS_BYTES = 1 << 30
"""The most pixels that one pass over a clip hands back."""


@dataclass(frozen=True)
class Need:
    job: Job
    kind: str
    """`latents` of a window, `text` of a prompt, or `auxiliary`: conditions, and the prompts that dropout makes."""
    clip: tuple[int, int]


@dataclass
class Tally:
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
                for job, kind in window_jobs(family, draws.settings, source, window, task):
                    if kind == "latents":  # a task with random controls gives none
                        seen.add(window)
                    if not (known and kind == "latents"):
                        yield Need(job, kind, (number, window.row))


def window_jobs(
    family: Family, settings: DrawSettings, source: Source, window: Window, task: str
) -> Iterator[tuple[Job, str]]:
    """The jobs that a window will repeat for a task, each with its kind."""
    seen: set[tuple[Cut, ...]] = set()
    for example in every_example(source, window, task):  # each of a clip's captioned stretches has its own targets
        jobs = [(family.latent_job(cut), "latents") for cut in example.targets if example.targets not in seen]
        if all(repeats(job, example) for job, _ in jobs):
            seen.add(example.targets)
        for place, scene in enumerate(settings.variants(example.scene)):
            for job in scene_jobs(family, scene):
                jobs.append((job, "text" if job.encoder == TEXT and place == 0 else "auxiliary"))
        yield from ((job, kind) for job, kind in jobs if repeats(job, example))


@naming_exhaustion("cache")
def fill(cache: Cache, draws: Draws, team: Team, kinds: Collection[str] = KINDS, batch: int = 1) -> Tally:
    """Encode what is missing, one encoder at a time. Workers decode and a thread writes while the encoder runs."""
    missing, tally = team.first(lambda: _missing(cache, draws, kinds))
    for encoder in sorted({need.job.encoder for need in missing.values()}):
        passes = team.share(list(_passes({key: n for key, n in missing.items() if n.job.encoder == encoder})))
        workers = cache.workers if any(job.cuts for jobs in passes for job in jobs.values()) else 0
        with (
            ordered_map(_decode, passes, workers, ahead=workers + 1) as decoded,
            progress(f"Encoding with {encoder}", sum(map(len, passes))) as advance,
            ThreadPoolExecutor(1) as writer,
        ):
            written: Future[None] = writer.submit(lambda: None)
            for inputs in _batches(decoded, missing, batch, tally):
                jobs = [missing[key].job for key in inputs]
                results = cache.encoders.encode_many(jobs, list(inputs.values()))
                for key, job, result in zip(inputs, jobs, results, strict=True):
                    written.result()
                    written = writer.submit(cache.keep, key, job, result)
                    tally.encoded[missing[key].kind] += 1
                    advance()
            written.result()
        cache.encoders.release()
    tallies = team.gather(tally)
    return Tally(sum((t.encoded for t in tallies), Counter()), tally.reused, [x for t in tallies for x in t.damaged])


def _batches(
    decoded: Iterable[Inputs | UnusableError], missing: dict[str, Need], most: int, tally: Tally
) -> Iterator[Inputs]:
    """Jobs wait for others of their kind, unless too many pixels are waiting."""
    waiting: dict[Hashable, Inputs] = defaultdict(dict)
    for inputs in decoded:
        if isinstance(inputs, UnusableError):
            say(f"Not cached: {inputs}", any_rank=True)
            tally.damaged.append(str(inputs))
            continue
        for key, pixels in inputs.items():
            kind = batch_kind(missing[key].job)
            waiting[kind][key] = pixels
            held = sum(_bytes(missing[each].job) for batch in waiting.values() for each in batch)
            if len(waiting[kind]) == most or held > most * PASS_BYTES // 4:
                yield waiting.pop(kind)
    yield from waiting.values()


def _bytes(job: Job) -> int:
    return sum(3 * len(cut.frames) * cut.size[0] * cut.size[1] for cut in job.cuts)


def _missing(cache: Cache, draws: Draws, kinds: Collection[str]) -> tuple[dict[str, Need], Tally]:
    wanted: dict[str, Need] = {}
    tally = Tally()
    for need in needs(draws, cache.family):
        if need.kind in kinds:
            key = cache.keys.of(need.job)
            if key not in wanted or wanted[key].kind == "auxiliary":
                wanted[key] = need
            elif need.kind == "latents":  # the same pixels as another window
                tally.reused[need.kind] += 1
    missing = {key: need for key, need in wanted.items() if cache.store is None or key not in cache.store}
    tally.reused.update(need.kind for key, need in wanted.items() if key not in missing)
    return missing, tally


def _passes(missing: dict[str, Need]) -> Iterator[dict[str, Job]]:
    """Jobs grouped by clip, so that a clip is decoded once for all its windows that fit in memory together."""
    by_clip = defaultdict(list)
    for key, need in missing.items():
        by_clip[need.clip].append((key, need.job))
    for jobs in by_clip.values():
        group: dict[str, Job] = {}
        size = 0
        for key, job in sorted(jobs, key=lambda item: [cut.frames[0] for cut in item[1].cuts]):
            own = _bytes(job)
            if group and size + own > PASS_BYTES:
                yield group
                group, size = {}, 0
            group[key] = job
            size += own
        yield group


def _decode(jobs: dict[str, Job]) -> Inputs | UnusableError:
    try:
        return decode_jobs(jobs)
    except UnusableError as error:
        return error
