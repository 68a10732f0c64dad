"""Measuring frames as they are decoded: a thumbnail of each, and a closer look at one in every second."""

import math
from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from kinoloom.core.errors import UnusableError
from kinoloom.core.geometry import Size
from kinoloom.io.media.sweep import Picture, Sweep
from kinoloom.tools.curation.cutting.labels import Label, emptiness, label_frames
from kinoloom.tools.curation.cutting.thumbnails import HEIGHT, SIZE, WIDTH, Thumbnails, luma_of
from kinoloom.tools.curation.letterbox import margins
from kinoloom.tools.curation.tracks import MICROSECONDS, Tracks

_SAMPLED = 3 * WIDTH, 3 * HEIGHT
"""A thumbnail's pixel is the mean of nine of the frame's. Reading them all would cost as much as decoding."""
_SHARPNESS_SIDE = 360
_FROZEN_SECONDS, _FROZEN_LEVELS = 0.5, 3
_WHITE_LEVEL = 250


def measure_frames(sweep: Sweep, pictures: Iterable[Picture], size: Size) -> tuple[Tracks, UnusableError | None]:
    """The tracks of a sweep's pictures, and any damage, from which on the frames are labelled as damaged."""
    times, count, damage = sweep.times(), 0, None
    pixels = np.zeros((len(sweep), HEIGHT, WIDTH, 3), np.uint8)
    sharpness, bars = np.full(len(sweep), np.nan, np.float32), np.full((len(sweep), 2, 3), np.nan, np.float32)
    clipped, due = np.full(len(sweep), np.nan, np.float16), -math.inf
    try:
        for picture in pictures:
            cv2.resize(sweep.pixels(picture, _SAMPLED, nearest=True), SIZE, pixels[count], interpolation=cv2.INTER_AREA)
            if times[count] >= due:
                bars[count], sharpness[count], clipped[count] = _look_closely(sweep, picture, size)
                due = times[count] + 1
            count += 1
    except UnusableError as error:
        damage = error
        pixels[count:] = pixels[max(count - 1, 0)]

    frames = Thumbnails(pixels, 1 / max(float(np.median(np.diff(times))), 1e-3))
    labels, cuts = label_frames(frames)
    labels[count:] = Label.DAMAGED
    signature = cv2.resize(frames.luma.reshape(-1, WIDTH), None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    tracks = Tracks(
        time=np.floor(times[:-1] * MICROSECONDS + 1e-3).astype(np.int64),
        label=labels,
        cut=cuts,
        black=emptiness(frames) == Label.BLACK,
        frozen=_frozen(frames, times),
        brightness=(frames.brightness / 255).astype(np.float16),
        clipped=clipped,
        motion=_motion(frames, times, np.cumsum(cuts), size),
        sharpness=sharpness,
        bars=bars,
        signature=signature.reshape(len(sweep), -1).astype(np.uint8, copy=False),
    )
    return tracks, damage


def _look_closely(sweep: Sweep, picture: Picture, size: Size) -> tuple[list[tuple[int, int, bool]], float, float]:
    """A frame's black margins, to the pixel, and between them the variance of its Laplacian and its clipped share."""
    width, height = size
    rows = luma_of(sweep.pixels(picture, (WIDTH, height), nearest=True))
    columns = luma_of(sweep.pixels(picture, (width, HEIGHT), nearest=True)).T
    bars = [margins(rows), margins(columns)]
    scale = _SHARPNESS_SIDE / max(min(size), max(size) / 4)
    luma = luma_of(sweep.pixels(picture, (max(round(width * scale), 8), max(round(height * scale), 8))))
    down, across = (math.ceil(max(first, last) * scale + 2) * barred for first, last, barred in bars)
    inside = luma[down : len(luma) - down, across : luma.shape[1] - across]
    inside = inside if inside.size else luma
    sharpness = cv2.meanStdDev(cv2.Laplacian(inside, cv2.CV_16S))[1].item() ** 2
    return bars, sharpness, np.count_nonzero(inside >= _WHITE_LEVEL) / inside.size


def _frozen(frames: Thumbnails, times: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The frames in any half second throughout which no part of the picture changes by more than noise."""
    frozen, first = np.zeros(len(frames), bool), 0
    for at in range(1, len(frames) + 1):
        if at == len(frames) or cv2.norm(frames.luma[first], frames.luma[at], cv2.NORM_INF) > _FROZEN_LEVELS:
            frozen[first:at] = times[at] - times[first] >= _FROZEN_SECONDS - 1e-6
            first = at
    return frozen


def _motion(
    frames: Thumbnails, times: NDArray[np.float64], shots: NDArray[np.int64], size: Size
) -> NDArray[np.float16]:
    """The mean speed of optical flow, in picture widths a second, measured four times a second."""
    motion, step = np.full(len(frames), np.nan, np.float16), frames.frames_in(1 / 8)
    pixel = np.array([1 / WIDTH, size[1] / size[0] / HEIGHT], np.float32)
    for at in range(step, len(frames), 2 * step):
        if shots[at - step] == shots[at]:
            flow = frames.flow(at - step, at)[frames.pictures[at]] * pixel
            motion[at] = min(np.hypot(flow[..., 0], flow[..., 1]).mean() / max(times[at] - times[at - step], 1e-3), 99)
    return motion
