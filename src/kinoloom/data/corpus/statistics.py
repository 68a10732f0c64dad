"""A scanned source in figures, worked out over all its clips at once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.geometry import Size
from kinoloom.core.rng import Ints
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.clip import TARGET
from kinoloom.data.index.refusals import Mask
from kinoloom.data.index.remarks import REMARKS
from kinoloom.data.windows.mode import WindowMode
from kinoloom.data.windows.numbering import Windows

Reals = NDArray[np.float64]


@dataclass(frozen=True)
class Bucket:
    size: Size
    frames: int
    windows: int
    """The windows in one epoch, with `repeats`."""


@dataclass(frozen=True)
class Footage:
    """What becomes of the used clips once they are divided into windows."""

    buckets: list[Bucket]
    """The buckets, fullest first. A clip counts under the first task that it serves."""
    sizes: Ints
    """Each used clip's bucket, [clips, 2]."""
    cropped: Reals
    """The share of each used clip's picture that lies outside its bucket's shape, which `fit` crops by default."""
    upscaled: Ints
    retimed: Ints
    unused_seconds: float | None
    """The footage in no window, at the length that shows most of each clip. None if the mode divides clips."""


@dataclass(frozen=True)
class Statistics:
    """A source's figures. Arrays of clips hold their rows in the index, and groups by fault come largest first."""

    used: Ints
    images: Ints
    held_out: Ints
    seconds: Reals
    """Each used clip's length, or 0 for an image."""
    rejected: dict[str, Ints]
    serving: dict[str, Ints]
    """The clips that serve each task."""
    not_serving: dict[str, dict[str, Ints]]
    """The clips that are used, but not for a task, by task and fault."""
    duplicates: dict[int, int]
    """For each used clip that repeats the content and time range of an earlier one, the first of them."""
    remarks: dict[str, Ints]
    """The entries that are not clips, under each of `REMARKS`."""
    footage: Footage | None
    """The figures that depend on windows, or None if those were not asked for."""


def statistics(source: Source, *, windows: bool = True) -> Statistics:
    column, used = source.index.column, np.flatnonzero(source.used)
    still = column("frames")[used] == 1
    faults = source.index.table["fault"].combine_chunks().dictionary_encode()
    codes = faults.indices.to_numpy()
    unreadable = {fault: codes == code for code, fault in enumerate(faults.dictionary.to_pylist()) if fault}
    remarks = {kind: np.flatnonzero(unreadable.pop(kind, [])) for kind in REMARKS}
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
        remarks=remarks,
        footage=_footage(source, used, seconds) if windows else None,
    )


def duplicates(source: Source) -> dict[int, int]:
    """For each used clip that repeats the content and time range of an earlier one, the row of the first."""
    rows, streams = source.index.streams(TARGET)
    used = np.flatnonzero(source.used)
    content = streams["digest"].combine_chunks().dictionary_encode().indices.to_numpy()[np.searchsorted(rows, used)]
    repeated = np.bincount(content)[content] > 1  # few are, which spares sorting all the rest
    used, content = used[repeated], content[repeated]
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
    column, settings, timing = source.index.column, source.settings, source.checks.timing
    counts: Counter[tuple[Size, int]] = Counter()
    sizes = np.zeros((len(source.index), 2), np.int64)
    for windows in _windows(source):
        counts.update(dict(zip(windows.shapes, np.diff(windows.shape_bounds).tolist(), strict=True)))
        for size, rows in windows.rows_by_size().items():
            sizes[rows] = size
    scales = sizes[used] / np.stack([column("width")[used], column("height")[used]], axis=1)
    least, most = scales.min(axis=1), scales.max(axis=1)
    change = timing.base_rates()[used] / settings.frame_stride - timing.source_rates()[used]
    retimed = seconds * abs(change) >= 0.5  # a frame is dropped or shown twice
    unused = None
    if not source.checks.mode.divides_clips:
        total = np.maximum(-(-timing.frames()[used] // settings.frame_stride), 1)
        unused = float(seconds @ (1 - _frames_shown(source.checks.mode, source.checks.available()[used]) / total))
    return Footage(
        buckets=[Bucket(*shape, number) for shape, number in counts.most_common()],
        sizes=sizes[used],
        cropped=1 - least / most,
        upscaled=used[(least if settings.fit == "pad" else most) > 1],
        retimed=used[retimed],
        unused_seconds=unused,
    )


def _windows(source: Source) -> Iterator[Windows]:
    """Each used clip's windows, for the first task that it serves."""
    left = source.used
    for task, serves in source.serves.items():
        if (left & serves).any():
            yield source.windows(task, left)
            left = left & ~serves


def _frames_shown(mode: WindowMode, available: Ints) -> Ints:
    """How many of each clip's resampled frames fall in some window. Listing the windows would take far longer."""
    lengths = mode.lengths(available)
    slack = available[:, None] - lengths
    fits = (slack >= 0) & (available[:, None] > 0)
    shown = np.zeros_like(slack)
    shown[fits] = mode.frames_shown(slack[fits], lengths[fits])
    return shown.max(axis=1)
