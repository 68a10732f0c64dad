"""Generating many videos, with the work shared among ranks. `sample` and validation both come here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from kinoloom.console import progress
from kinoloom.data.decode import decode
from kinoloom.data.scene import Pixels, Scene
from kinoloom.errors import KinoloomError
from kinoloom.families.base import TEXT
from kinoloom.media import IMAGE_SUFFIXES, write_image, write_video
from kinoloom.parallel.world import World
from kinoloom.sampling.sampler import Prepared, Sampler

_TOKENS_AT_ONCE = 2048
"""Samples this small are denoised together."""


@dataclass(frozen=True)
class Order:
    scene: Scene
    seed: int
    path: Path
    think: bool = False


class SamplingError(KinoloomError):
    """Raised on every rank together, so that a caller may go on."""


def write_videos(sampler: Sampler, orders: Sequence[Order], world: World) -> None:
    """Each sequence group takes some orders. Its first rank encodes, decodes and writes them."""
    leads = world.sequence.rank == 0
    own = orders[world.data_rank :: world.data_size]
    prepared: list[Prepared] = []
    with _Agreement(world):
        prepared = [_prepare(sampler, order) for order in own or orders[:1]] if leads else []
        sampler.encoders.release()
    prepared = world.gather_in_sequence(prepared)[0]
    groups = list(_groups(prepared, sampler))
    # Sharded weights need every rank in every pass, so a rank that has run out repeats its last.
    rounds = max(world.gather(len(groups))) if sampler.sharded else len(groups)
    results = []
    with progress("Sampling", rounds) as advance:
        for place in range(rounds):
            results += list(sampler.denoise(groups[min(place, len(groups) - 1)]).cpu())
            advance()
    with _Agreement(world):
        for order, latents in zip(own if leads else (), results, strict=False):
            save(order.path, np.concatenate(sampler.decode(latents), axis=2), order.scene)
        sampler.encoders.release()


def save(path: Path, pixels: Pixels, scene: Scene) -> None:
    if path.suffix.lower() in IMAGE_SUFFIXES and len(pixels) == 1:
        write_image(path, pixels[0])
    else:
        write_video(path, pixels, scene.fps)


def write_inputs(scene: Scene, folder: Path, stem: str) -> list[dict[str, str]]:
    """Write a scene's inputs as the model saw them, for reports. Returns each one's `name` and `file`."""
    written = []
    for place, given in enumerate(scene.givens):
        pixels = np.concatenate(decode(given.cuts), axis=2)
        file = f"inputs/{stem}-{place}.{'png' if len(pixels) == 1 else 'mp4'}"
        save(folder / file, pixels, scene)
        written.append({"name": given.name, "file": file})
    return written


def _prepare(sampler: Sampler, order: Order) -> Prepared:
    scene = order.scene
    if order.think:
        thought = sampler.family.think(scene, lambda cut: decode([cut])[0], sampler.encoders[TEXT])
        scene = replace(scene, captions=(thought,))
    return sampler.prepare(scene, order.seed)


def _groups(prepared: list[Prepared], sampler: Sampler) -> Iterator[list[Prepared]]:
    for _, run in groupby(prepared, key=lambda each: each.noise.shape):
        alike = list(run)
        most = max(_TOKENS_AT_ONCE // alike[0].noise[:, 0].numel(), 1)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


@dataclass
class _Agreement:
    """Work that ranks do apart. If it fails on one, it fails on all, and none is left waiting."""

    world: World

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.world.size > 1 and (error is None or isinstance(error, Exception)):
            faults = [fault for fault in self.world.gather(error and str(error)) if fault is not None]
            if faults:
                raise SamplingError(faults[0]) from error
