"""The workers' half of loading: read what is cached and decode the rest. It uses no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinoloom.cache.keys import Keys
from kinoloom.cache.store import Store
from kinoloom.data.decode import decode
from kinoloom.data.scene import Example, Pixels, Scene
from kinoloom.families.base import Family, Job
from kinoloom.geometry import Geometry


@dataclass(frozen=True)
class Fetched:
    """For each of an example's keys, its entry or else the pixels to encode."""

    entries: dict[str, bytes]
    pixels: dict[str, list[Pixels]]
    loss_mask: NDArray[np.float32] | None
    """[V, 1, F, H, W]"""


def scene_jobs(family: Family, scene: Scene) -> list[Job]:
    prompts = [job for view in range(len(scene.captions)) for job in family.prompt_jobs(scene, view)]
    return prompts + [job for _, jobs in family.condition_jobs(scene) for job in jobs]


def example_jobs(family: Family, example: Example) -> list[Job]:
    return [*map(family.latent_job, example.targets), *scene_jobs(family, example.scene)]


def repeats(job: Job, example: Example) -> bool:
    """Whether a job will be asked for again. Prompts and pictures will, even beside a random window."""
    return example.repeatable or all(cut.stream.still and cut.effect is None for cut in job.cuts)


def decode_jobs(jobs: Mapping[str, Job]) -> dict[str, list[Pixels]]:
    """The pixels of several jobs, from one pass over each file."""
    decoded = iter(decode([cut for job in jobs.values() for cut in job.cuts]))
    return {key: [next(decoded) for _ in job.cuts] for key, job in jobs.items()}


def fetch(example: Example, keys: Keys, store: Store | None) -> Fetched:
    jobs = {keys.of(job): job for job in example_jobs(keys.family, example)}
    entries = {key: entry for key in jobs if store is not None and (entry := store.read(key))}
    pixels = decode_jobs({key: job for key, job in jobs.items() if key not in entries})
    return Fetched(entries, pixels, _pool(decode(example.masks), keys.family.geometry) if example.masks else None)


def _pool(masks: Iterable[Pixels], geometry: Geometry) -> NDArray[np.float32]:
    """The share of white in each latent's pixels."""
    side, span = geometry.spatial, geometry.temporal
    views = []
    for mask in masks:
        frames, height, width, _ = mask.shape
        grid = mask.reshape(frames, height // side, side, width // side, side * 3).mean((2, 4), dtype=np.float32) / 255
        views.append(np.concatenate([grid[:1], grid[1:].reshape(-1, span, *grid.shape[1:]).mean(1)])[None])
    return np.stack(views)
