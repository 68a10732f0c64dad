"""Rows and footage for the tests of what follows cutting."""

import json
from dataclasses import replace
from fractions import Fraction

import cv2
import numpy as np

from kinoloom.core.files import digest_file, stamp
from kinoloom.data.index.clip import Stream
from kinoloom.io.media import probe, write_video
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.stage import run_stage
from kinoloom.tools.curation.store import Store
from tests.tools.curation.servers import COLOURS

FPS = 10


def wall(colour, seconds=3, size=(64, 36), seed=0):
    """A slow pan over a mottled wall."""
    frames, (width, height) = round(seconds * FPS), size
    blotches = np.random.default_rng([seed, *COLOURS[colour]]).uniform(-40, 40, (6, 6 + frames // 6, 1))
    picture = cv2.resize(blotches, (width + frames, height), interpolation=cv2.INTER_CUBIC)[..., None] + COLOURS[colour]
    return [picture[:, time : time + width].clip(0, 255).astype(np.uint8) for time in range(frames)]


def write_walls(path, *colours, **options):
    """One video with a shot of each colour."""
    write_video(path, [frame for seed, each in enumerate(colours) for frame in wall(each, seed=seed, **options)], FPS)
    return path


def row_of(path, start=0, end=None, **fields):
    info = probe(path)
    stream = Stream(str(path), stamp=stamp(path), digest=digest_file(path), width=info.width, height=info.height)
    stream = replace(stream, frames=info.frames, fps=info.fps, duration=info.duration)
    return Row(path.name, stream, Fraction(start), None if info.still else Fraction(end or info.duration), **fields)


def after(stage, rows, out):
    """The rows after a stage, which must fail on none."""
    failures = []
    rows = run_stage(stage, rows, Store(out / ".work"), failures)
    assert failures == []
    return rows


def manifest_in(out):
    return [json.loads(line) for line in (out / "clips.jsonl").read_text("utf-8").splitlines()]


def rewrite(out, rows):
    (out / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
