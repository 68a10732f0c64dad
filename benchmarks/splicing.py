"""Footage whose cuts are known exactly: real shots joined by cuts, dissolves and fades, with flashes and pans added."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from kinoloom.data.specs import Pixels

FPS = 25


@dataclass
class Spliced:
    frames: list[Pixels] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)
    """The first frame of each shot that follows a hard cut."""
    gradual: list[range] = field(default_factory=list)
    """The frames of each dissolve and fade."""


def splice(shots: Sequence[Pixels], joins: int, seed: int) -> Spliced:
    """Join takes of some shots: three in five by a cut, one by a dissolve and one by a fade to black or white."""
    rng, video = np.random.default_rng(seed), Spliced()
    previous = -1
    for _ in range(joins + 1):
        previous = rng.choice([each for each in range(len(shots)) if each != previous])
        take = _take(shots[previous], rng)
        join, length = rng.choice(["cut", "dissolve", "fade"], p=[0.6, 0.2, 0.2]), int(rng.integers(6, 26))
        at = len(video.frames)
        if at and join == "cut":
            video.cuts.append(at)
        elif at and join == "dissolve":
            video.frames[-length:] = blend(video.frames[-length:], take[:length])
            video.gradual.append(range(at - length, at))
            take = take[length:]
        elif at:
            length = length // 2 + 2
            flat = [np.full_like(take[0], rng.choice([0, 0, 255]))] * length
            video.frames[-length:] = blend(video.frames[-length:], flat)
            take = [flat[0], *blend(flat, take[:length]), *take[length:]]
            video.gradual.append(range(at - length, at + 1 + length))
        video.frames += take
    return video


def blend(going: Sequence[Pixels], coming: Sequence[Pixels]) -> list[Pixels]:
    shares = np.linspace(0, 1, len(going) + 2)[1:-1]
    return [cv2.addWeighted(a, 1 - share, b, share, 0) for a, b, share in zip(going, coming, shares, strict=True)]


def flash(frames: Sequence[Pixels], at: int, length: int, levels: float) -> list[Pixels]:
    """The frames with `length` of them, from `at`, brighter by `levels`."""
    return [cv2.add(each, (levels,) * 3) if 0 <= n - at < length else each for n, each in enumerate(frames)]


def pan(frames: Sequence[Pixels], at: int, length: int) -> list[Pixels]:
    """Half of each frame's width, with a blurred swing from the left half to the right over `length` frames."""
    height, width, _ = frames[0].shape
    lefts = np.clip((np.arange(len(frames)) - at) / length, 0, 1) * (width // 2)
    panned = []
    for frame, left, step in zip(frames, lefts, np.diff(lefts, prepend=0), strict=True):
        blurred = cv2.blur(frame, (max(int(step / 2), 1), 1))
        view = blurred[height // 4 : height * 3 // 4, int(left) : int(left) + width // 2]
        panned.append(cv2.resize(view, (width, height)))
    return panned


def _take(shot: Pixels, rng: np.random.Generator) -> list[Pixels]:
    """Three seconds or so of a shot, which plays to and fro if it is shorter. Half have a flash or a pan."""
    steps = rng.integers(len(shot)) + np.arange(rng.integers(70, 90))
    frames = list(shot[abs((steps + len(shot) - 1) % (2 * len(shot) - 2) - len(shot) + 1)])
    at = int(rng.integers(30, 36))
    match rng.integers(4):
        case 0:
            return flash(frames, at, int(rng.integers(1, 4)), float(rng.choice([80, 140, 255])))
        case 1:
            return pan(frames, at, int(rng.integers(3, 9)))
    return frames


def f1(hits: int, found: int, true: int) -> float:
    return 2 * hits / max(found + true, 1)


def judge(video: Spliced, cuts: Iterable[int], gradual: Iterable[range]) -> np.ndarray:
    """Hits, detections and truths, for hard cuts and for gradual joins, [2, 3].

    A cut must be on its exact frame. One inside a dissolve or a fade counts as finding that, and not as a false cut.
    A gradual join is found by the first detection that overlaps it, and further ones cost nothing.
    """
    inside = [range(each.start - 1, each.stop + 2) for each in video.gradual]
    cuts = set(cuts)
    hard = {cut for cut in cuts if not any(cut in each for each in inside)}
    soft = [*gradual, *(range(cut, cut + 1) for cut in cuts - hard)]
    overlaps = np.array([[a.start < b.stop and b.start < a.stop for b in inside] for a in soft], bool)
    overlaps = overlaps.reshape(len(soft), len(inside))
    hits = overlaps.any(axis=0).sum()
    return np.array(
        [
            [len(hard & set(video.cuts)), len(hard), len(video.cuts)],
            [hits, hits + (~overlaps.any(axis=1)).sum(), len(inside)],
        ]
    )
