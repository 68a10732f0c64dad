"""The one decode of all footage: in chunks, on every core, and only of what the store lacks."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from kinoloom.core.errors import UnusableError
from kinoloom.core.files import digest
from kinoloom.core.settings import is_url
from kinoloom.data.index.scanner.isolation import Lost, isolated_map, time_limit
from kinoloom.data.index.streams import open_stream
from kinoloom.io.console import progress
from kinoloom.io.media.sweep import open_sweep
from kinoloom.io.storage import redact
from kinoloom.tools.curation.cutting.gradual import LONGEST_SECONDS
from kinoloom.tools.curation.cutting.labels import Label
from kinoloom.tools.curation.frame_measures import measure_frames
from kinoloom.tools.curation.previews import previewed
from kinoloom.tools.curation.rows import Row
from kinoloom.tools.curation.store import Store
from kinoloom.tools.curation.tracks import MICROSECONDS, Tracks

_VERSION = 1
"""Raise it when the same frames would give other tracks."""
_CHUNK_FRAMES = 4096
"""This bounds a worker's memory and what a kill loses, and lets all cores work on one long video."""
_SLOWEST_SECONDS_PER_FRAME = 2
_LONG_FRAMES = 500


def chunks_of(footage: Row) -> list[Row]:
    """Some footage in equal parts, each of which is decoded and stored by itself."""
    if footage.end is None:
        return [footage]
    count = math.ceil(footage.seconds * footage.stream.fps / _CHUNK_FRAMES)
    edges = [footage.start + footage.seconds * Fraction(each, count) for each in range(count + 1)]
    return [replace(footage, start=start, end=end) for start, end in pairwise(edges)]


def measure(footage: Sequence[Row], store: Store) -> dict[str, UnusableError]:
    """Store the tracks of every chunk that has none. Returns the faults, by `Row.key`, of those that cannot be read."""
    chunks = {chunk.key: (row, chunk) for row in footage for chunk in chunks_of(row)}
    missing = [(row, chunk) for row, chunk in chunks.values() if Tracks.load(_path(chunk, store)) is None]
    faults: dict[str, UnusableError] = {}
    total = sum(_frames(chunk) for _, chunk in chunks.values())
    with progress("Cutting and scoring frames", total, total - sum(_frames(chunk) for _, chunk in missing)) as advance:

        def done(task: tuple[Row, Row], fault: UnusableError | Lost | None) -> None:
            row, chunk = task
            if isinstance(fault, Lost):
                how = "hung" if fault.timed_out else f"crashed (exit code {fault.exit_code})"
                fault = UnusableError("crashed", f"The decoder {how} on {_name(row)}; curate again, or re-encode it.")
            if fault:
                faults[row.key] = fault
            advance(by=_frames(chunk))

        isolated_map(partial(_measure_chunk, store), missing, done)
    return faults


def tracks_of(footage: Row, store: Store) -> Tracks:
    """The tracks of some footage that has been measured."""
    parts = [Tracks.load(_path(chunk, store)) for chunk in chunks_of(footage)]
    if any(part is None for part in parts):
        raise UnusableError("not measured", f"{store.folder} lost its measures of {_name(footage)}; curate again.")
    return Tracks.join([part for part in parts if part is not None])


def _measure_chunk(store: Store, task: tuple[Row, Row]) -> UnusableError | None:
    """Decode a chunk with enough on each side to see a whole dissolve, and store the tracks of its own frames."""
    footage, chunk = task
    stream = footage.stream
    cv2.setNumThreads(0)
    if _frames(chunk) > _LONG_FRAMES:
        gc.collect()  # earlier chunks' filter graphs are reference cycles, and too old for Python to look at soon
    margin = max(Fraction(LONGEST_SECONDS), 8 / stream.fps)
    start = max(chunk.start - margin, footage.start)
    end = None if chunk.end is None or footage.end is None else min(chunk.end + margin, footage.end)
    try:
        in_ranges = is_url(stream.location) and stream.length is None
        source = stream.location if in_ranges else open_stream(stream)
        with (
            time_limit(600 + _SLOWEST_SECONDS_PER_FRAME * _frames(chunk)),
            open_sweep(source, _name(footage), start, end) as sweep,
        ):
            tracks, damage = measure_frames(sweep, previewed(sweep, chunk, store), (stream.width, stream.height))
    except UnusableError as error:
        return error
    if damage and (damage.kind != "damaged" or (chunk == footage and tracks.label[0] == Label.DAMAGED)):
        return damage  # it may pass, or there is nothing to keep
    first = np.searchsorted(tracks.time, math.floor(chunk.start * MICROSECONDS)) if chunk.start > footage.start else 0
    stop = np.searchsorted(tracks.time, math.floor(chunk.end * MICROSECONDS)) if chunk.end else None
    tracks[first:stop].save(_path(chunk, store))
    return None


def _path(chunk: Row, store: Store) -> Path:
    return store.path("tracks", digest(_VERSION, chunk.key), ".npz")


def _frames(chunk: Row) -> int:
    return max(round(chunk.seconds * chunk.stream.fps), 1)


def _name(row: Row) -> str:
    return redact(row.stream.location)
