"""The training windows of an uncurated source that cross a cut, for `kinoloom scan --cuts`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from kinoloom.data.corpus.source import Source
from kinoloom.data.formats.registry import reader_of
from kinoloom.data.index.clip import Clip
from kinoloom.data.windows.numbering import Window
from kinoloom.tools.curation.cutting.labels import Label
from kinoloom.tools.curation.measuring import measure, tracks_of
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.store import Store
from kinoloom.tools.curation.tracks import MICROSECONDS, Tracks


class Crossing(TypedDict):
    """A clip with cuts, dissolves or fades in it, as `ScannedCuts` describes it."""

    id: str
    seconds: list[float]
    windows: int


def find_crossings(source: Source, store: Store, *, windows: bool) -> Iterator[Crossing]:
    """Decode a source's videos, unless the store has their tracks. A rig is judged by its first view."""
    by_row: dict[int, set[Window]] = defaultdict(set)
    if windows:
        for found in (each for task in source.tasks for each in source.windows(task, source.used).by_clip()):
            by_row[found[0].row].update(found)
    among = source.used if windows else source.index.column("usable")  # raw footage has no captions yet
    clips = {row: source.index[row] for row in np.flatnonzero(among).tolist()}
    footage = {
        row: Row(clip.id, clip.target, clip.start, clip.start + clip.duration)
        for row, clip in clips.items()
        if not clip.target.still and not reader_of(clip.target).scheme
    }
    faults = measure(list(footage.values()), store)
    for row, each in footage.items():
        if each.key not in faults and len(joins := _joins(tracks_of(each, store))):
            spans = (_span(source, clips[row], window) for window in by_row[row])
            crossing = sum(bool(((joins[:, 1] >= first) & (joins[:, 0] < last)).any()) for first, last in spans)
            yield Crossing(id=each.source_id, seconds=joins[:, 0].round(3).tolist(), windows=crossing)


def _joins(tracks: Tracks) -> NDArray[np.float64]:
    """When each cut, dissolve and fade begins and ends, in seconds, [joins, 2]."""
    blended = np.isin(tracks.label, (Label.DISSOLVE, Label.FADE))
    edges = np.flatnonzero(np.diff(blended, prepend=False, append=False)).reshape(-1, 2).clip(max=len(tracks) - 1)
    cuts = np.flatnonzero(tracks.cut & ~blended)
    return np.sort(tracks.time[np.concatenate([edges, np.stack([cuts, cuts], axis=1)])], axis=0) / MICROSECONDS


def _span(source: Source, clip: Clip, window: Window) -> tuple[float, float]:
    """Two times between which every frame of a window but its first appears."""
    if window.start is None or source.checks.mode.divides_clips:
        return float(clip.start), float(clip.start + clip.duration)
    (least, most), stride = source.settings.offset_frames, source.settings.frame_stride
    first, last = least + window.start * stride, most + (window.start + window.frames - 1) * stride
    rate = source.checks.timing.base_rate(clip)
    slack = 1 / max(rate / stride, clip.target.fps) / 2  # the nearest frame is taken
    return float(clip.start + first / rate + slack), float(clip.start + last / rate + slack)
