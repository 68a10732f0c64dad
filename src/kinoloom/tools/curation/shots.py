"""From a video's tracks to its rows: shots with their scores and crops, and all that lies between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kinoloom.core.errors import InputError
from kinoloom.data.index.clip import Caption
from kinoloom.tools.curation.cutting.gradual import runs
from kinoloom.tools.curation.cutting.labels import Label
from kinoloom.tools.curation.letterbox import crop_of, usual_bars
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.tracks import MICROSECONDS, Tracks

_FROZEN_SECONDS = 2
"""A shorter freeze stays in its shot, as animation holds a drawing for that long."""
_MOSTLY = 0.9
_DETAILS = {
    Label.DISSOLVE: "One shot is blended into another here.",
    Label.FADE: "The picture fades in or out here.",
    Label.BLACK: "The picture is black.",
    Label.BLANK: "The picture is all of one colour.",
    Label.FROZEN: "The picture does not change.",
    Label.DAMAGED: "The file cannot be decoded here; copy it again to use this part.",
}


@dataclass(frozen=True)
class CutOptions:
    cut: bool = True
    """If false, each file is one row, however long."""
    min_seconds: float = 2
    max_seconds: float = 10

    def __post_init__(self) -> None:
        if not 0 <= self.min_seconds < math.inf:
            raise InputError(f"--min-seconds is {self.min_seconds:g}; give 0 or more.")
        if self.cut and not self.max_seconds >= max(self.min_seconds, 0.1):
            least = max(self.min_seconds, 0.1)
            raise InputError(f"--max-seconds is {self.max_seconds:g}; give at least {least:g}, or lower --min-seconds.")


@dataclass(frozen=True)
class Shot:
    """Frames with no cut among them, or a stretch between shots, as the rows that it is divided into."""

    footage: Row
    frames: range
    """Its place in the footage's tracks."""
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Cutter:
    """Divides one video. The rows of its shots follow one another with no gap, from its start to its end."""

    footage: Row
    tracks: Tracks
    options: CutOptions

    def shots(self) -> Iterator[Shot]:
        labels = self.tracks.label.copy()
        if not self.options.cut:
            damaged = (labels == Label.DAMAGED).any()
            labels[:] = Label.DAMAGED if damaged else Label.BLANK if (labels == Label.BLANK).all() else Label.SHOT
        elif self.footage.end is not None:
            for run in runs(self.tracks.frozen & (labels == Label.SHOT)):
                for each in _split(run, self.tracks.cut):
                    labels[each.start : each.stop] = Label.FROZEN * (self._seconds(each) >= _FROZEN_SECONDS)
        cuts = self.tracks.cut & (labels == Label.SHOT) & self.options.cut
        for frames in _split(range(len(labels)), cuts | (np.diff(labels, prepend=labels[0]) != 0)):
            yield Shot(self.footage, frames, tuple(self._rows(frames, Label(labels[frames.start]))))

    def _rows(self, frames: range, label: Label) -> list[Row]:
        crop = self.footage.crop or crop_of(self.tracks.bars[frames.start : frames.stop], self._bars, self.footage.size)
        row, least = replace(self._row(frames), crop=crop), self.options.min_seconds
        if label == Label.DAMAGED:
            row = replace(row, scores={}, stream=replace(row.stream, fault=_DETAILS[label]))
        if label != Label.SHOT:
            return [row.reject(label.name.lower(), _DETAILS[label])]
        for junk in (Label.BLACK, Label.FROZEN):
            if row.scores[junk.name.lower()] >= _MOSTLY:
                return [row.reject(junk.name.lower(), _DETAILS[junk])]
        return [
            each.reject("too short", f"It lasts {float(each.seconds):.2f} s, and --min-seconds is {least:g}.")
            if each.end is not None and each.seconds < least - 1e-3
            else each
            for each in (replace(self._row(part), crop=crop) for part in self._divided(frames))
        ]

    def _divided(self, frames: range) -> list[range]:
        """A shot in the fewest equal parts that are no longer than `max_seconds`.

        If those would be too short, the parts are as long as they may be, and only the last is lost.
        """
        start, seconds = self._edges[frames.start], self._seconds(frames)
        most = self.options.max_seconds
        if not self.options.cut or seconds <= most + 1e-3:
            return [frames]
        frame = seconds / len(frames)
        longest = max(math.floor(most / frame + 1e-3), 1) * frame
        count = math.ceil(seconds / longest - 1e-6)
        step = seconds / count if seconds / count >= self.options.min_seconds + frame else longest
        due = start + np.arange(1, count) * step * MICROSECONDS
        edges = np.searchsorted(self._edges, due - frame * MICROSECONDS / 2).clip(frames.start, frames.stop).tolist()
        return [range(first, stop) for first, stop in pairwise(sorted({frames.start, *edges, frames.stop}))]

    def _row(self, frames: range) -> Row:
        footage, tracks = self.footage, self.tracks[frames.start : frames.stop]
        start = Fraction(int(self._edges[frames.start]), MICROSECONDS) if frames.start else footage.start
        end = Fraction(int(self._edges[frames.stop]), MICROSECONDS) if frames.stop < len(self.tracks) else footage.end
        held = np.maximum(np.diff(self._edges[frames.start : frames.stop + 1]), 1)
        scores = {
            "motion": 0.0 if end is None else _mean(tracks.motion),
            "sharpness": _mean(tracks.sharpness),
            "brightness": _mean(tracks.brightness),
            "clipped": _mean(tracks.clipped),
            "black": float(np.average(tracks.black, weights=held)),
            "frozen": 0.0 if end is None else float(np.average(tracks.frozen, weights=held)),
        }
        middle = round((start + (end or start)) / 2 * footage.stream.fps)
        row = replace(footage, start=start, end=end, captions=_captions_at(footage.captions, middle))
        return row.scored(**{name: value for name, value in scores.items() if not math.isnan(value)})

    def _seconds(self, frames: range) -> float:
        return float(self._edges[frames.stop] - self._edges[frames.start]) / MICROSECONDS

    @cached_property
    def _edges(self) -> NDArray[np.int64]:
        """When each frame appears and the last one ends, in microseconds."""
        return np.append(self.tracks.time, math.floor((self.footage.end or 0) * MICROSECONDS))

    @cached_property
    def _bars(self) -> list[tuple[int, int]]:
        return usual_bars(self.tracks.bars)


def _split(frames: range, begins: NDArray[np.bool_]) -> list[range]:
    """Some frames in parts, with a new one at each frame that is flagged."""
    edges = (np.flatnonzero(begins[frames.start + 1 : frames.stop]) + frames.start + 1).tolist()
    return [range(start, stop) for start, stop in pairwise([frames.start, *edges, frames.stop])]


def _mean(track: NDArray[np.floating]) -> float:
    taken = track[~np.isnan(track)]
    return float(taken.mean(dtype=np.float64)) if len(taken) else math.nan


def _captions_at(captions: tuple[Caption, ...], frame: int) -> tuple[Caption, ...]:
    """The captions of a whole video, and those of the window of it that holds a frame."""
    covering = (each for each in captions if not each.window or each.window[0] <= frame < each.window[1])
    return tuple(replace(each, start_frame=None, end_frame=None) for each in covering)
