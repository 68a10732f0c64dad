"""Small videos made from scikit-image's photographs, and `curate` without a captioner."""

import json
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from skimage import data

import kinoloom

SIZE = 128, 72
PHOTOS = "astronaut", "coffee", "chelsea", "rocket"


@cache
def _photo(number):
    return cv2.resize(getattr(data, PHOTOS[number % 4])(), (240, 160), interpolation=cv2.INTER_AREA)


def shot(number, frames=60, *, path=0, speed=0.4):
    """A slow pan over a photograph, with a ball flying through it along one of many paths. Eight numbers differ."""
    photo = _photo(number)[:: 1 if number % 8 < 4 else -1]
    turn, pictures = np.random.default_rng(path).uniform(0, 6.3, 2), []
    for at in range(frames):
        centre = 120 + 50 * np.sin(at * speed / 50), 80
        picture = cv2.getRectSubPix(np.ascontiguousarray(photo), SIZE, centre)
        x, y = np.sin(at * np.array([0.05, 0.08]) + turn) * (45, 22) + (64, 36)
        pictures.append(cv2.circle(picture, (int(x), int(y)), 7, (250, 240, 40), -1))
    return pictures


def curated(source, out, **options):
    """The manifest's rows."""
    return rows_in(kinoloom.curate(source, out=out, captioner="none", **options)["manifest"])


def rows_in(manifest):
    return [json.loads(line) for line in Path(manifest).read_text("utf-8").splitlines()]


def spans(rows, fps=25):
    """Each row's first frame, the frame after its last, and why it is rejected."""
    return [(round(row["start"] * fps), round(row["end"] * fps), row["rejected"]) for row in rows]
