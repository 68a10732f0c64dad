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
from kinoloom.data.specs import FrameSlice, Pixels, VideoSpec
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.cache.fetch import conditioning_requests
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.chunks import Chunks
from kinoloom.engine.sampling.sampler import EncodedSpec, Sampler, guiding_specs
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families.base import CODEC, TEXT, EncodeRequest, Tensors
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
class VideoOrder:
    spec: VideoSpec
    seed: int
    path: Path
    think: bool = False
    sigma_max: float = 1.0
    start: tuple[FrameSlice, ...] = ()
    """For each view, the video that is noised to `sigma_max` and denoised again."""
    chunks: Chunks | None = None
    """For a long video, which needs a whole copy of the network on each rank."""

    @property
    def first_spec(self) -> VideoSpec:
        """What is sampled first: the whole, or its opening chunk."""
        return self.chunks.spec(self.spec, 0) if self.chunks else self.spec


class SamplingError(KinoloomError):
    """Raised on every rank together, so that a caller may go on."""


def encode_ahead(
    encoders: Encoders,
    orders: Sequence[VideoOrder],
    settings: SamplingSettings,
    world: World,
    result: Callable[[EncodeRequest], Tensors] | None = None,
) -> list[VideoOrder]:
    """Run the prompt encoders for this rank's orders, one at a time, and release them before a network is loaded.

    `encoders` remembers the results, which `result` may fetch from a cache. Returns the orders with any thinking done.
    """
    done, family = list(orders), encoders.family
    places = ([at for at, order in enumerate(orders) if bool(order.chunks) == long] for long in (False, True))
    own = [at for each in places for at in each[world.data_rank :: world.data_size]] or [0][: len(orders)]
    with _Agreement(world):
        requests: dict[str, EncodeRequest] = {}
        for at in own if world.sequence.rank == 0 else []:
            order = done[at] = _thought(encoders, orders[at])
            for spec in guiding_specs(order.first_spec, settings):
                requests |= {
                    repr(request): request
                    for request in conditioning_requests(family, spec)
                    if request.encoder != CODEC
                }
        held = sum(tensor.nbytes for each in encoders.remembered.values() for tensor in each.values())
        for name in sorted({request.encoder for request in requests.values()}):
            for key, request in requests.items():
                if request.encoder == name and key not in encoders.remembered and held < _REMEMBERED_BYTES:
                    encoders.remembered[key] = (result or encoders.encode)(request)
                    held += sum(tensor.nbytes for tensor in encoders.remembered[key].values())
            encoders.release()
    return done


def write_videos(sampler: Sampler, orders: Sequence[VideoOrder], world: World) -> None:
    """Each sequence group takes some orders. Its first rank encodes and decodes, and writes each when it is made."""
    short, most = [order for order in orders if not order.chunks], _ORDERS_AT_ONCE * world.data_size
    for first in range(0, len(short), most):
        _write_short(sampler, short[first : first + most], world)
    for order in [order for order in orders if order.chunks][world.data_rank :: world.data_size]:
        frames = long_video(sampler, order, world)
        if world.sequence.rank == 0:
            save(order.path, frames, order.spec)
        else:
            deque(frames, maxlen=0)
    sampler.encoders.release()


def long_video(sampler: Sampler, order: VideoOrder, world: World) -> Iterator[Pixels]:
    """Frames, with the views side by side, as their chunks are made. Only a sequence group's first rank gets any."""
    whole, chunks, leads = order.spec, order.chunks, world.sequence.rank == 0
    assert chunks
    prompts: dict[str, Tensors] = {}
    if leads:
        whole = _thought(sampler.encoders, order).spec
    opening: list[FrameSlice] = []
    starts = chunks.starts(whole.frames)
    with TemporaryDirectory() as folder, progress(f"Sampling {order.path.name}", len(starts)) as advance:
        for first in starts:
            prepared = []
            if leads:
                spec, seed = chunks.spec(whole, first, opening), rng.key(order.seed, first) if first else order.seed
                start = [chunks.part(frame_slice, first) for frame_slice in order.start]
                prepared = [sampler.prepare(spec, seed, start=start, held=opening, prompts=prompts)]
                if set(sampler.encoders.loaded) != {CODEC}:
                    sampler.encoders.release()
            (latents,) = sampler.denoise(world.gather_in_sequence(prepared)[0], order.sigma_max)
            if leads:
                views = sampler.decode(latents)
                yield from np.concatenate(views, axis=2)[chunks.overlap if first else 0 : whole.frames - first]
                opening = [_kept(view[-chunks.overlap :], Path(folder, str(place))) for place, view in enumerate(views)]
            advance()


def save(path: Path, frames: Iterable[Pixels], spec: VideoSpec) -> None:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        (frame,) = frames
        write_image(path, frame)
    else:
        write_video(path, frames, spec.fps)


def write_inputs(spec: VideoSpec, folder: Path, stem: str) -> list[dict[str, str]]:
    """Write a scene's inputs as the model saw them, for reports. Returns each one's `name` and `file`."""
    written = []
    for place, condition in enumerate(spec.conditions):
        file = f"inputs/{stem}-{place}.{'png' if len(condition.slices[0].frames) == 1 else 'mp4'}"
        views = zip(*map(frames_of, condition.slices), strict=True)
        save(folder / file, (np.concatenate(each, axis=1) for each in views), spec)
        written.append({"name": condition.name, "file": file})
    return written


def frames_of(frame_slice: FrameSlice) -> Iterator[Pixels]:
    """A cut's frames, [H, W, 3] each, with only a few in memory at a time."""
    places = range(len(frame_slice.frames))
    for first in places[::_FRAMES_AT_ONCE]:
        yield from decode([frame_slice.pick(*places[first : first + _FRAMES_AT_ONCE])])[0]


def _write_short(sampler: Sampler, orders: Sequence[VideoOrder], world: World) -> None:
    leads = world.sequence.rank == 0
    own = orders[world.data_rank :: world.data_size]
    taken = orders[:1] if sampler.sharded and not own else own
    prompts: dict[str, Tensors] = {}
    prepared: list[EncodedSpec] = []
    with _Agreement(world):
        for order in taken if leads else ():
            spec = _thought(sampler.encoders, order).spec
            prepared.append(sampler.prepare(spec, order.seed, start=order.start, prompts=prompts))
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
                        save(order.path, np.concatenate(sampler.decode(latents), axis=2), order.spec)
            advance()


def _groups(pairs: Iterable[tuple[VideoOrder, EncodedSpec]]) -> Iterator[list[tuple[VideoOrder, EncodedSpec]]]:
    """Neighbours that can share a batch. As in training, a batch has one task."""
    for _, run in groupby(pairs, key=lambda pair: (pair[1].noise.shape, pair[0].spec.task, pair[0].sigma_max)):
        alike = list(run)
        most = max(_TOKENS_AT_ONCE // alike[0][1].noise[:, 0].numel(), 1)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _thought(encoders: Encoders, order: VideoOrder) -> VideoOrder:
    """The order with its prompt expanded, if it asks for that."""
    if not order.think:
        return order
    thought = encoders.family.think(order.first_spec, lambda frame_slice: decode([frame_slice])[0], encoders[TEXT])
    return replace(order, spec=replace(order.spec, captions=(thought,)), think=False)


def _kept(frames: Pixels, folder: Path) -> FrameSlice:
    """Generated frames as lossless files, which a family can then cut and size like any other input."""
    for number, frame in enumerate(frames):
        write_image(folder / f"{number:06d}.png", frame)
    stream = loose_stream(folder, "opening")
    return FrameSlice(stream, (stream.width, stream.height), range(len(frames)), stream.fps or Fraction(1))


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
