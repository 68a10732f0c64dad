"""Forecasting the cache's size, and choosing from that whether to fill it before training."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kinoloom.core.settings import is_url
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.refusals import Mask
from kinoloom.data.plan.draws import Draws, DrawSettings
from kinoloom.data.windows.numbering import Windows
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.fill import window_requests
from kinoloom.engine.cache.settings import Mode
from kinoloom.families.base import CODEC, TEXT, EncodeRequest, Family
from kinoloom.io.console import byte_size, say

_ALWAYS_AHEAD = 10_000
"""Up to this many windows are encoded before training, even for a run too short to draw them all."""
_NEVER_AHEAD = 200_000
"""With more windows than this, merely listing their encode requests would delay every restart by minutes."""
_CLIPS_TRIED, _WINDOWS_TRIED = 16, 4


def choose_mode(cache: Cache, draws: Draws, steps: int) -> Mode:
    """Print a forecast of the cache's size, and return `cache.mode` with `auto` resolved by it."""
    counts: dict[int, int] = defaultdict(int)
    for pool in draws.plan.pools:  # the tasks of a source share its windows
        counts[pool.source] = max(counts[pool.source], len(pool.windows) // pool.windows.settings.repeats)
    windows, size = sum(counts.values()), sum(forecast_bytes(cache, draws.settings, draws.sources[n]) for n in counts)
    free, room = math.inf, f"in {cache.settings.path}"
    if not is_url(cache.settings.path):
        free = shutil.disk_usage(next(path for path in Path(cache.settings.path, "_").parents if path.exists())).free
        room = f"with {byte_size(free)} free"

    mode, drawn = cache.settings.mode, steps * draws.settings.batch
    if mode == "auto":
        mode = "lazy" if size * min(drawn / windows, 1) < free / 2 else "off"
        if worth_filling(windows, drawn) and size < free / 2:
            mode = "ahead"
    how = {"ahead": "filling it now", "lazy": "filling it as training goes", "off": "encoding what it lacks live"}[mode]
    say(f"Cache: about {byte_size(size)}, {room}; {how}")
    return mode


def worth_filling(windows: int, drawn: int) -> bool:
    """Whether a run that draws `drawn` samples from so many windows encodes them ahead, given room on the disk."""
    return windows <= min(max(drawn, _ALWAYS_AHEAD), _NEVER_AHEAD)


def forecast_bytes(cache: Cache, settings: DrawSettings, source: Source) -> float:
    """A source's size in the cache."""
    sampled = sampled_encodes(cache.family, settings, source, cache.keys.of)
    return sum(_bytes(cache, request) * count for request, count in sampled.values())


def sampled_encodes(
    family: Family, settings: DrawSettings, source: Source, key_of: Callable[[EncodeRequest], str]
) -> dict[str, tuple[EncodeRequest, float]]:
    """By key, the requests of a few windows of a few clips, including the longest, and how many each stands for.

    Latents grow with the tokens of all the windows, and embeddings with the clips. An entry that clips share counts
    once.
    """
    used = np.flatnonzero(source.used)
    ranked = used[np.argsort(source.checks.available()[used], kind="stable")]
    tried = np.zeros_like(source.used)
    tried[ranked[[*_spread(len(ranked), _CLIPS_TRIED), -1]]] = True
    of_windows: dict[str, tuple[EncodeRequest, float]] = {}
    of_clips: dict[str, EncodeRequest] = {}
    by_tokens = _tokens(source, source.used) / _tokens(source, tried)
    users: dict[str, set[int]] = defaultdict(set)
    for task in source.tasks:
        for windows in source.windows(task, tried).by_clip():
            indices = _spread(len(windows), _WINDOWS_TRIED)
            for window in (windows[index] for index in indices):
                for request, kind in window_requests(family, settings, source, window, task):
                    key = key_of(request)
                    users[key].add(window.row)
                    if kind == "latents" or not all(frame_slice.stream.still for frame_slice in request.slices):
                        of_windows[key] = request, by_tokens * len(windows) / len(indices)
                    else:
                        of_clips[key] = request
    clips = len(used) / int(tried.sum())
    return {key: (request, 1 if len(users[key]) > 1 else clips) for key, request in of_clips.items()} | of_windows


def _tokens(source: Source, among: Mask) -> int:
    """The tokens in all the windows of the clips `among`, for the task that has the most."""

    def of(windows: Windows) -> int:
        counts = np.diff(windows.shape_bounds).tolist()
        return sum(source.geometry.tokens(*shape) * n for shape, n in zip(windows.shapes, counts, strict=True))

    return max(of(source.windows(task, among)) for task in source.tasks)


def _spread(total: int, most: int) -> list[int]:
    """At most `most` indices, at the middles of equal parts of `range(total)`: `_spread(10, 2)` is `[2, 7]`."""
    parts = min(total, most)
    return [(2 * part + 1) * total // (2 * parts) for part in range(parts)]


def _bytes(cache: Cache, request: EncodeRequest) -> int:
    family = cache.family
    if request.sound and (audio := family.geometry.audio):
        values = audio.latent_channels * audio.tokens_per_second * request.sound.seconds
        return round(values) * cache.encoders.dtype(request.encoder).itemsize
    if request.encoder != CODEC:
        return family.prompt_bytes * (request.encoder == TEXT)
    tokens = sum(family.geometry.tokens(frame_slice.size, len(frame_slice.frames)) for frame_slice in request.slices)
    return tokens * 2 * family.channels * family.geometry.patch**2 * cache.encoders.dtype(CODEC).itemsize
