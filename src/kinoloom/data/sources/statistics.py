"""A scanned source in figures, worked out over all its clips at once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.checks import Mask
from kinoloom.data.clip import TARGET
from kinoloom.data.source import Source
from kinoloom.data.sources.folder import ORPHAN
from kinoloom.geometry import Size, choose_bucket, exact_rate
from kinoloom.rng import Ints

Reals = NDArray[np.float64]


@dataclass(frozen=True)
class Bucket:
    size: Size
    frames: int
    windows: int
    """In one pass, with `repeats`."""


@dataclass(frozen=True)
class Footage:
    """What becomes of the used clips once they are cut into windows."""

    buckets: list[Bucket]
    """The fullest first. A clip counts under the first task that it serves."""
    sizes: Ints
    """Each used clip's bucket, [clips, 2]."""
    cropped: Reals
    """The share of each used clip's picture that lies outside its bucket's shape: cut, or else padded or stretched."""
    upscaled: Ints
    retimed: Ints
    unused_seconds: float
    """What no window shows. With several lengths, each clip counts by the one that shows most of it."""


@dataclass(frozen=True)
class Statistics:
    """Arrays of clips hold their rows in the index. Groups by fault have the largest first."""

    used: Ints
    images: Ints
    held_out: Ints
    seconds: Reals
    """Each used clip's length, or 0 for an image."""
    rejected: dict[str, Ints]
    serving: dict[str, Ints]
    """By task."""
    not_serving: dict[str, dict[str, Ints]]
    """The clips that are used, but not for a task, by task and fault."""
    duplicates: dict[int, int]
    """For each used clip that repeats the content and span of an earlier one, the first of them."""
    orphans: Ints
    """Captions with no clip."""
    footage: Footage | None
    """None without `windows`."""


def statistics(source: Source, *, windows: bool = True) -> Statistics:
    column, used = source.index.column, np.flatnonzero(source.used)
    still = column("frames")[used] == 1
    faults = source.index.table["fault"].combine_chunks().dictionary_encode()
    codes = faults.indices.to_numpy()
    unreadable = {fault: codes == code for code, fault in enumerate(faults.dictionary.to_pylist()) if fault}
    orphans = np.flatnonzero(unreadable.pop(ORPHAN, []))
    refused = {task: _refused(source, task) for task in source.tasks}
    first = {fault: failed & ~source.used for fault, failed in next(iter(refused.values())).items()}
    seconds = np.where(still, 0, column("duration.n")[used] / column("duration.d")[used])
    return Statistics(
        used=used,
        images=used[still],
        held_out=np.flatnonzero(source.held_out),
        seconds=seconds,
        rejected=_groups(first | {fault: mask | first.get(fault, False) for fault, mask in unreadable.items()}),
        serving={task: np.flatnonzero(mask) for task, mask in source.serves.items()},
        not_serving={
            task: _groups({fault: failed & source.used for fault, failed in found.items()})
            for task, found in refused.items()
        },
        duplicates=duplicates(source),
        orphans=orphans,
        footage=_footage(source, used, seconds) if windows else None,
    )


def duplicates(source: Source) -> dict[int, int]:
    rows, streams = source.index.streams(TARGET)
    used = np.flatnonzero(source.used)
    content = streams["digest"].combine_chunks().dictionary_encode().indices.to_numpy()[np.searchsorted(rows, used)]
    span = (source.index.column(name)[used] for name in ("start.n", "start.d", "duration.n", "duration.d"))
    keys = np.stack([content, *span])
    order = np.lexsort(keys)  # stable, so each group of equals begins with its earliest
    leads = np.diff(keys[:, order], prepend=-1).any(axis=0)
    earliest = order[leads][np.cumsum(leads) - 1]
    return dict(sorted(zip(used[order[~leads]].tolist(), used[earliest[~leads]].tolist(), strict=True)))


def _refused(source: Source, task: str) -> dict[str, Mask]:
    """The readable clips that cannot serve a task, by the first check that they fail."""
    left, found = source.index.column("usable"), dict[str, Mask]()
    for check in source.checks.of(task):
        found[check.fault] = (check.failed & left) | found.get(check.fault, False)
        left = left & ~check.failed
    return found


def _groups(masks: dict[str, Mask]) -> dict[str, Ints]:
    groups = ((fault, np.flatnonzero(mask)) for fault, mask in masks.items() if mask.any())
    return dict(sorted(groups, key=lambda group: -len(group[1])))


def _footage(source: Source, used: Ints, seconds: Reals) -> Footage:
    column, settings = source.index.column, source.settings
    own = np.stack([column("width")[used], column("height")[used]], axis=1)
    sizes = _bucket_sizes(source, own)
    scales = sizes / own
    least, most = scales.min(axis=1), scales.max(axis=1)
    retimed = np.zeros(len(used), bool)
    if settings.fps != "source":
        rate = float(exact_rate(settings.fps or source.geometry.fps))
        retimed = abs(seconds * rate - column("frames")[used]) >= 0.5  # some frame is dropped or shown twice
    available = np.maximum(source.checks.available()[used], 1)
    counts: Counter[tuple[Size, int]] = Counter()
    for shape, number in _shapes(source):
        counts[shape] += number
    return Footage(
        buckets=[Bucket(*shape, number) for shape, number in counts.most_common()],
        sizes=sizes,
        cropped=1 - least / most,
        upscaled=used[(least if settings.fit == "pad" else most) > 1],
        retimed=used[retimed & (seconds > 0)],
        unused_seconds=float(seconds @ (1 - _frames_shown(source, available) / available)),
    )


def _bucket_sizes(source: Source, own: Ints) -> Ints:
    settings, geometry = source.settings, source.geometry
    resolution = settings.resolution or geometry.resolution
    codes, size_of = np.unique(own[:, 0] << 32 | own[:, 1], return_inverse=True)
    chosen = [
        choose_bucket(divmod(code, 1 << 32), resolution, geometry.multiple, upscale=settings.upscale)
        if settings.buckets
        else resolution
        for code in codes.tolist()
    ]
    return np.array(chosen, np.int64).reshape(-1, 2)[size_of]


def _shapes(source: Source) -> Iterator[tuple[tuple[Size, int], int]]:
    left = source.used
    for task, serves in source.serves.items():
        if (left & serves).any():
            windows = source.windows(task, left)
            yield from zip(windows.shapes, np.diff(windows.shape_bounds).tolist(), strict=True)
            left = left & ~serves


def _frames_shown(source: Source, available: Ints) -> Ints:
    """How many of each clip's resampled frames fall in some window. Listing the windows would take far longer."""
    settings, frames = source.settings, available[:, None]
    lengths = np.unique(settings.frames or (source.geometry.frames,))
    match settings.windows:
        case "full":
            most = np.minimum(available, lengths[-1])
            return most - (most - 1) % source.geometry.temporal
        case "head":
            shown = lengths
        case "chunk":
            shown = frames // lengths * lengths
        case "slide":
            shown = lengths + (frames - lengths) // settings.window_stride * np.minimum(settings.window_stride, lengths)
        case "uniform":
            shown = np.minimum(settings.window_count * lengths, frames)
        case _:
            shown = frames
    return np.where(lengths <= frames, shown, 0).max(axis=1)
