"""The workers' half of loading: read what is cached and decode the rest. It uses no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kinoloom.core import rng
from kinoloom.core.geometry import Geometry
from kinoloom.data.decode import decode
from kinoloom.data.formats import datasets
from kinoloom.data.plan.draws import Draw
from kinoloom.data.specs import Cut, Example, Pixels, Scene
from kinoloom.engine.cache.keys import Keys
from kinoloom.engine.cache.store import Store
from kinoloom.families.base import CODEC, Family, Job

Input = Pixels | datasets.Latents


@dataclass(frozen=True)
class Fetched:
    """For each of an example's keys, its entry or else the pixels to encode."""

    entries: dict[str, bytes]
    pixels: dict[str, list[Input]]
    loss_mask: NDArray[np.float32] | None
    """[V, 1, F, H, W]"""
    noise: NDArray[np.float32]


def scene_jobs(family: Family, scene: Scene) -> list[Job]:
    prompts = [job for view in range(len(scene.captions)) for job in family.prompt_jobs(scene, view)]
    return prompts + [job for _, jobs in family.condition_jobs(scene) for job in jobs]


def example_jobs(family: Family, example: Example) -> list[Job]:
    return [*map(family.latent_job, example.targets), *scene_jobs(family, example.scene)]


def repeats(job: Job, example: Example) -> bool:
    """Whether a job will be asked for again. Prompts and pictures will, even beside a random window."""
    return example.repeatable or all(cut.stream.still and cut.effect is None for cut in job.cuts)


def decode_jobs(jobs: Mapping[str, Job]) -> dict[str, list[Input]]:
    """The pixels of several jobs, from one pass over each file. Where a source brings its own latents, those."""
    cuts = [(job, cut) for job in jobs.values() for cut in job.cuts]
    decoded = iter(decode([cut for job, cut in cuts if not _from_latents(job, cut)]))
    inputs = (datasets.read_latents(cut.stream) if _from_latents(job, cut) else next(decoded) for job, cut in cuts)
    return {key: [next(inputs) for _ in job.cuts] for key, job in jobs.items()}


def is_encoded(job: Job) -> bool:
    """Whether the result is latents that the source holds, or if it has no pixels, their first frames."""
    if job.encoder != CODEC or job.options or len(job.cuts) != 1 or not datasets.has_latents(job.cuts[0].stream):
        return False
    cut, stream = job.cuts[0], job.cuts[0].stream
    length = len(cut.frames) if datasets.lacks_pixels(stream) else stream.frames
    untouched = cut.size == (stream.width, stream.height) and not (cut.effect or cut.mask)
    return untouched and datasets.shown_frames(cut, cut.frames) == list(range(length))


def _from_latents(job: Job, cut: Cut) -> bool:
    return datasets.lacks_pixels(cut.stream) or is_encoded(job)


def fetch(draw: Draw, keys: Keys, store: Store | None) -> Fetched:
    example = draw.example
    jobs = {keys.of(job): job for job in example_jobs(keys.family, example)}
    entries = {key: entry for key in jobs if store is not None and (entry := store.read(key))}
    pixels = decode_jobs({key: job for key, job in jobs.items() if key not in entries})
    mask = _pool(decode(example.masks), keys.family.geometry) if example.masks else None
    return Fetched(entries, pixels, mask, rng.normal(keys.family.latent_shape(example.scene), draw.key, "noise"))


def _pool(masks: Iterable[Pixels], geometry: Geometry) -> NDArray[np.float32]:
    """The share of white in each latent's pixels."""
    side, span = geometry.spatial, geometry.temporal
    views = []
    for mask in masks:
        frames, height, width, _ = mask.shape
        grid = mask.reshape(frames, height // side, side, width // side, side * 3).mean((2, 4), dtype=np.float32) / 255
        if (size := geometry.latent_size((width, height))) != grid.shape[:0:-1]:  # the codec stretches the picture
            grid = np.array([Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in grid])
        views.append(np.concatenate([grid[:1], grid[1:].reshape(-1, span, *grid.shape[1:]).mean(1)])[None])
    return np.stack(views)
