"""Generating many videos, with the work shared among ranks. `sample`, `eval` and validation all come here."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kinoloom.core import rng
from kinoloom.core.errors import KinoloomError
from kinoloom.data.decode import decode
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import Cut, Pixels, Scene
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.cache.fetch import scene_jobs
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.chunks import Chunks
from kinoloom.engine.sampling.sampler import Prepared, Sampler, guiding_scenes
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families.base import CODEC, TEXT, Job, Tensors
from kinoloom.io.console import progress
from kinoloom.io.media import IMAGE_SUFFIXES, write_image, write_video

_TOKENS_AT_ONCE = 2048
"""Samples this small are denoised together."""
_ORDERS_AT_ONCE = 64
"""How many orders a rank encodes while it has the encoders loaded."""
_FRAMES_AT_ONCE = 32
_REMEMBERED_BYTES = 2 << 30
"""Of prompts encoded ahead. Any more are encoded in their turn, by an encoder that is streamed if it must be."""


@dataclass(frozen=True)
class Order:
    scene: Scene
    seed: int
    path: Path
    think: bool = False
    sigma_max: float = 1.0
    start: tuple[Cut, ...] = ()
    """For each view, the video that is noised to `sigma_max` and denoised again."""
    chunks: Chunks | None = None
    """For a long video, which needs a whole copy of the network on each rank."""

    @property
    def first_scene(self) -> Scene:
        """What is sampled first: the whole, or its opening chunk."""
        return self.chunks.scene(self.scene, 0) if self.chunks else self.scene


class SamplingError(KinoloomError):
    """Raised on every rank together, so that a caller may go on."""


def encode_ahead(
    encoders: Encoders,
    orders: Sequence[Order],
    settings: SamplingSettings,
    world: World,
    result: Callable[[Job], Tensors] | None = None,
) -> list[Order]:
    """Run the prompt encoders for this rank's orders, one at a time, and release them before a network is loaded.

    `encoders` remembers the results, which `result` may fetch from a cache. Returns the orders with any thinking done.
    """
    done, family = list(orders), encoders.family
    places = ([at for at, order in enumerate(orders) if bool(order.chunks) == long] for long in (False, True))
    own = [at for each in places for at in each[world.data_rank :: world.data_size]] or [0][: len(orders)]
    with _Agreement(world):
        jobs: dict[str, Job] = {}
        for at in own if world.sequence.rank == 0 else []:
            order = done[at] = _thought(encoders, orders[at])
            for scene in guiding_scenes(order.first_scene, settings):
                jobs |= {repr(job): job for job in scene_jobs(family, scene) if job.encoder != CODEC}
        held = sum(tensor.nbytes for each in encoders.remembered.values() for tensor in each.values())
        for name in sorted({job.encoder for job in jobs.values()}):
            for key, job in jobs.items():
                if job.encoder == name and key not in encoders.remembered and held < _REMEMBERED_BYTES:
                    encoders.remembered[key] = (result or encoders.encode)(job)
                    held += sum(tensor.nbytes for tensor in encoders.remembered[key].values())
            encoders.release()
    return done


def write_videos(sampler: Sampler, orders: Sequence[Order], world: World) -> None:
    """Each sequence group takes some orders. Its first rank encodes and decodes, and writes each when it is made."""
    short, most = [order for order in orders if not order.chunks], _ORDERS_AT_ONCE * world.data_size
    for first in range(0, len(short), most):
        _write_short(sampler, short[first : first + most], world)
    for order in [order for order in orders if order.chunks][world.data_rank :: world.data_size]:
        frames = long_video(sampler, order, world)
        if world.sequence.rank == 0:
            save(order.path, frames, order.scene)
        else:
            deque(frames, maxlen=0)
    sampler.encoders.release()


def long_video(sampler: Sampler, order: Order, world: World) -> Iterator[Pixels]:
    """Frames, with the views side by side, as their chunks are made. Only a sequence group's first rank gets any."""
    whole, chunks, leads = order.scene, order.chunks, world.sequence.rank == 0
    assert chunks
    prompts: dict[str, Tensors] = {}
    if leads:
        whole = _thought(sampler.encoders, order).scene
    opening: list[Cut] = []
    starts = chunks.starts(whole.frames)
    with TemporaryDirectory() as folder, progress(f"Sampling {order.path.name}", len(starts)) as advance:
        for first in starts:
            prepared = []
            if leads:
                scene, seed = chunks.scene(whole, first, opening), rng.key(order.seed, first) if first else order.seed
                start = [chunks.part(cut, first) for cut in order.start]
                prepared = [sampler.prepare(scene, seed, start=start, held=opening, prompts=prompts)]
                if set(sampler.encoders.loaded) != {CODEC}:
                    sampler.encoders.release()
            (latents,) = sampler.denoise(world.gather_in_sequence(prepared)[0], order.sigma_max)
            if leads:
                views = sampler.decode(latents)
                yield from np.concatenate(views, axis=2)[chunks.overlap if first else 0 : whole.frames - first]
                opening = [_kept(view[-chunks.overlap :], Path(folder, str(place))) for place, view in enumerate(views)]
            advance()


def save(path: Path, frames: Iterable[Pixels], scene: Scene) -> None:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        (frame,) = frames
        write_image(path, frame)
    else:
        write_video(path, frames, scene.fps)


def write_inputs(scene: Scene, folder: Path, stem: str) -> list[dict[str, str]]:
    """Write a scene's inputs as the model saw them, for reports. Returns each one's `name` and `file`."""
    written = []
    for place, given in enumerate(scene.givens):
        file = f"inputs/{stem}-{place}.{'png' if len(given.cuts[0].frames) == 1 else 'mp4'}"
        views = zip(*map(frames_of, given.cuts), strict=True)
        save(folder / file, (np.concatenate(each, axis=1) for each in views), scene)
        written.append({"name": given.name, "file": file})
    return written


def frames_of(cut: Cut) -> Iterator[Pixels]:
    """A cut's frames, [H, W, 3] each, with only a few in memory at a time."""
    places = range(len(cut.frames))
    for first in places[::_FRAMES_AT_ONCE]:
        yield from decode([cut.pick(*places[first : first + _FRAMES_AT_ONCE])])[0]


def _write_short(sampler: Sampler, orders: Sequence[Order], world: World) -> None:
    leads = world.sequence.rank == 0
    own = orders[world.data_rank :: world.data_size]
    taken = orders[:1] if sampler.sharded and not own else own
    prompts: dict[str, Tensors] = {}
    prepared: list[Prepared] = []
    with _Agreement(world):
        for order in taken if leads else ():
            scene = _thought(sampler.encoders, order).scene
            prepared.append(sampler.prepare(scene, order.seed, start=order.start, prompts=prompts))
        sampler.encoders.release()
    groups = list(_groups(zip(taken, world.gather_in_sequence(prepared)[0], strict=True)))
    rounds = max(world.gather(len(groups)))
    with progress("Sampling", rounds) as advance:
        for place in range(rounds):
            # Sharded weights need every rank in every pass, so a rank that has run out repeats its last.
            group = groups[place] if place < len(groups) else groups[-1] if sampler.sharded else []
            results = sampler.denoise([each for _, each in group], group[0][0].sigma_max) if group else ()
            with _Agreement(world):
                for (order, _), latents in zip(group, results, strict=True):
                    if leads and own and place < len(groups):
                        save(order.path, np.concatenate(sampler.decode(latents), axis=2), order.scene)
            advance()


def _groups(pairs: Iterable[tuple[Order, Prepared]]) -> Iterator[list[tuple[Order, Prepared]]]:
    """Neighbours that can share a batch. As in training, a batch has one task."""
    for _, run in groupby(pairs, key=lambda pair: (pair[1].noise.shape, pair[0].scene.task, pair[0].sigma_max)):
        alike = list(run)
        most = max(_TOKENS_AT_ONCE // alike[0][1].noise[:, 0].numel(), 1)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _thought(encoders: Encoders, order: Order) -> Order:
    """The order with its prompt expanded, if it asks for that."""
    if not order.think:
        return order
    thought = encoders.family.think(order.first_scene, lambda cut: decode([cut])[0], encoders[TEXT])
    return replace(order, scene=replace(order.scene, captions=(thought,)), think=False)


def _kept(frames: Pixels, folder: Path) -> Cut:
    """Generated frames as lossless files, which a family can then cut and size like any other input."""
    for number, frame in enumerate(frames):
        write_image(folder / f"{number:06d}.png", frame)
    stream = loose_stream(folder, "opening")
    return Cut(stream, (stream.width, stream.height), range(len(frames)), stream.fps or Fraction(1))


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
