"""Generating many videos, with the work shared among ranks. `sample`, `eval` and validation all come here."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kinoloom.core import rng
from kinoloom.core.errors import KinoloomError
from kinoloom.core.tasks import AUDIO, TASKS, VIDEO
from kinoloom.data.decode import decode, decode_sound
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import FrameSlice, Pixels, VideoSpec
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.cache.fetch import conditioning_requests
from kinoloom.engine.parallel.world import World
from kinoloom.engine.sampling.chunks import Chunks
from kinoloom.engine.sampling.sampler import EncodedSpec, Sampler, guiding_specs
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families.base import CODEC, CODECS, TEXT, EncodeRequest, Tensors
from kinoloom.io.console import progress
from kinoloom.io.media import IMAGE_SUFFIXES, write_image, write_video

_TOKENS_AT_ONCE = 2048
"""Small samples are denoised in batches of up to this many latent positions."""
_VIDEOS_AT_ONCE = 64
"""How many videos' inputs a rank encodes while it has the encoders loaded."""
_FRAMES_AT_ONCE = 32
_GIVEN_RATE = 48_000
_REMEMBERED_BYTES = 2 << 30
"""The most bytes of embeddings to encode ahead. The rest are encoded in turn, beside the network."""


@dataclass(frozen=True)
class Generation:
    """One video to generate, and where to write it."""

    spec: VideoSpec
    seed: int
    path: Path
    think: bool = False
    """Whether the family's language model first expands the prompt."""
    sigma_max: float = 1.0
    start: tuple[FrameSlice, ...] = ()
    """For each view, the video that is noised to `sigma_max` and denoised again."""
    chunks: Chunks | None = None
    """How a long video is split."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The sampling settings in which it differs from the others."""

    @property
    def first_spec(self) -> VideoSpec:
        """The video spec that is sampled first: the whole video's, or its first chunk's."""
        return self.chunks.spec(self.spec, 0) if self.chunks else self.spec


class SamplingError(KinoloomError):
    """A failure in sampling that every rank raises together, so that the caller may go on."""


def encode_ahead(
    encoders: Encoders,
    generations: Sequence[Generation],
    settings: SamplingSettings,
    world: World,
    result: Callable[[EncodeRequest], Tensors] | None = None,
) -> list[Generation]:
    """Encode the prompts of this rank's videos, one encoder at a time, before a network is loaded.

    The embeddings are kept in `encoders.remembered`. `result` may fetch them from a cache. Returns `generations`, with
    this rank's prompts expanded where `think` is set.
    """
    done, family = list(generations), encoders.family
    by_length = (
        [at for at, generation in enumerate(generations) if bool(generation.chunks) == long] for long in (False, True)
    )
    own = [at for each in by_length for at in each[world.data_rank :: world.data_size]] or [0][: len(generations)]
    if world.sequence.rank != 0:  # a sequence group's first rank encodes for it
        own = []
    with _FailTogether(world):
        requests: dict[str, EncodeRequest] = {}
        for at in own:
            generation = done[at] = _expand_prompt(encoders, generations[at])
            for spec in guiding_specs(family, generation.first_spec, settings.replace(**generation.sampling)):
                requests |= {repr(each): each for each in conditioning_requests(family, spec) if each.encoder != CODEC}
        held = sum(tensor.nbytes for each in encoders.remembered.values() for tensor in each.values())
        for name in sorted({request.encoder for request in requests.values()}):
            for key, request in requests.items():
                if request.encoder == name and key not in encoders.remembered and held < _REMEMBERED_BYTES:
                    encoders.remembered[key] = (result or encoders.encode)(request)
                    held += sum(tensor.nbytes for tensor in encoders.remembered[key].values())
            encoders.release()
    return done


def write_videos(sampler: Sampler, generations: Sequence[Generation], world: World) -> None:
    """Generate videos and write each as it is made. Data-parallel ranks take turns.

    All the ranks of a Ulysses sequence group denoise together, and its first rank does the encoding and decoding.
    """
    for own, alike in groupby(generations, key=lambda generation: generation.sampling):
        in_step: dict[object, list[Generation]] = {}
        for generation in alike:
            in_step.setdefault(sampler.sharded and _forward_passes(generation), []).append(generation)
        for group in in_step.values():
            _write_alike(replace(sampler, settings=sampler.settings.replace(**own)) if own else sampler, group, world)
    sampler.encoders.release()


def _forward_passes(generation: Generation) -> tuple[object, ...]:
    """What decides, besides the settings, how often the network runs and with which expert. FSDP needs ranks alike."""
    spec, chunks = generation.spec, generation.chunks
    streams = spec.audio, spec.frames > 1, TASKS[spec.task].given  # each that is generated has its own guidance
    return generation.sigma_max, streams, chunks and len(chunks.starts(spec.frames))


def _write_alike(sampler: Sampler, generations: Sequence[Generation], world: World) -> None:
    short, most = [generation for generation in generations if not generation.chunks], _VIDEOS_AT_ONCE * world.data_size
    for first in range(0, len(short), most):
        _write_short(sampler, short[first : first + most], world)
    long = [generation for generation in generations if generation.chunks]
    for first in range(0, len(long), world.data_size):
        if first + world.data_rank < len(long):
            _write_long(sampler, long[first + world.data_rank], world)
        elif sampler.sharded:  # the others need this rank's shards
            deque(_chunks(sampler, long[first], world), maxlen=0)


def _write_long(sampler: Sampler, generation: Generation, world: World) -> None:
    spec, audio = generation.spec, sampler.family.geometry.audio
    if world.sequence.rank != 0:
        deque(_chunks(sampler, generation, world), maxlen=0)
    elif audio and audio.accompanies(spec.frames, asked=spec.audio):
        # An MP4 interleaves sound and picture, so the sound must be whole first. Until then, only latents are kept.
        made = [
            {name: each.cpu() for name, each in latents.items()} for latents, _ in _chunks(sampler, generation, world)
        ]
        frames = _joined(generation, (sampler.decode(each[VIDEO]) for each in made))
        _save_made(sampler, generation, frames, made[-1][AUDIO])
    else:
        save(generation.path, long_video(sampler, generation, world), spec)


def long_video(sampler: Sampler, generation: Generation, world: World) -> Iterator[Pixels]:
    """A long video's frames, [H, V·W, 3] each, chunk by chunk. Only a sequence group's first rank yields any."""
    return _joined(generation, (views for _, views in _chunks(sampler, generation, world)))


def _joined(generation: Generation, decoded: Iterable[list[Pixels]]) -> Iterator[Pixels]:
    """The frames of a long video, from each view's frames in each of its chunks."""
    frames, chunks = generation.spec.frames, generation.chunks
    assert chunks
    for views, first in zip(decoded, chunks.starts(frames), strict=False):
        yield from np.concatenate(views, axis=2)[chunks.overlap if first else 0 : frames - first]


def _chunks(sampler: Sampler, generation: Generation, world: World) -> Iterator[tuple[Tensors, list[Pixels]]]:
    """Each chunk's latents and decoded views, on a sequence group's first rank. Its sound is all made so far."""
    whole, chunks, is_leader = generation.spec, generation.chunks, world.sequence.rank == 0
    assert chunks
    prompts: dict[str, Tensors] = {}
    if is_leader:
        whole = _expand_prompt(sampler.encoders, generation).spec
    opening: list[FrameSlice] = []
    starts, audio, sound = chunks.starts(whole.frames), sampler.family.geometry.audio, None
    with TemporaryDirectory() as folder, progress(f"Sampling {generation.path.name}", len(starts)) as advance:
        for first in starts:
            prepared, token = [], audio.tokens(first, whole.fps) if audio and first else 0
            if is_leader:
                spec, seed = (
                    chunks.spec(whole, first, opening),
                    rng.key(generation.seed, first) if first else generation.seed,
                )
                start = [chunks.part(frame_slice, first) for frame_slice in generation.start]
                encoded = sampler.prepare(spec, seed, start=start, held=opening, prompts=prompts)
                held: Tensors = {} if sound is None else {AUDIO: sound[:, token:]}
                prepared = [replace(encoded, held={**encoded.held, **held})]
                if not set(sampler.encoders.loaded) <= set(CODECS):
                    sampler.encoders.release()
            (latents,) = _denoised(sampler, world.gather_in_sequence(prepared)[0], generation.sigma_max)
            if is_leader:
                if AUDIO in latents:
                    own = latents[AUDIO].cpu()
                    sound = latents[AUDIO] = own if sound is None else torch.cat([sound[:, :token], own], dim=1)
                views = sampler.decode(latents[VIDEO])
                yield latents, views
                opening = [
                    _as_frame_slice(view[-chunks.overlap :], Path(folder, str(index)))
                    for index, view in enumerate(views)
                ]
            advance()


def _denoised(sampler: Sampler, batch: Sequence[EncodedSpec], sigma_max: float) -> list[Tensors]:
    """Each sample's clean latents, by stream."""
    streams = sampler.denoise_streams(batch, sigma_max)
    return [{name: each[index] for name, each in streams.items()} for index in range(len(batch))]


def _save_made(sampler: Sampler, generation: Generation, frames: Iterable[Pixels], sound: Tensor | None) -> None:
    """Write a generated video with its sound. A stream that was given comes from its file, and not from its codec."""
    spec, audio = generation.spec, sampler.family.geometry.audio
    if spec.given_video:
        frames = _side_by_side(spec.given_video)
    if sound is None or audio is None:
        save(generation.path, frames, spec)
    elif spec.given_sound:
        samples = decode_sound(spec.given_sound.at(_GIVEN_RATE, 2))
        write_video(generation.path, frames, spec.fps, audio=samples, audio_rate=_GIVEN_RATE)
    else:
        samples = sampler.encoders.decode_sound(sound)
        write_video(generation.path, frames, spec.fps, audio=samples, audio_rate=audio.decoded_rate)


def _side_by_side(views: Sequence[FrameSlice]) -> Iterator[Pixels]:
    return (np.concatenate(each, axis=1) for each in zip(*map(frames_of, views), strict=True))


def save(path: Path, frames: Iterable[Pixels], spec: VideoSpec) -> None:
    """Write frames as a video, or as an image if the path has an image's suffix."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        (frame,) = frames
        write_image(path, frame)
    else:
        write_video(path, frames, spec.fps)


def write_inputs(spec: VideoSpec, folder: Path, stem: str) -> list[dict[str, str]]:
    """Write a video spec's conditions as the model saw them, for reports. Returns each one's `name` and `file`."""
    written = []
    for index, condition in enumerate(spec.conditions):
        file = f"inputs/{stem}-{index}.{'png' if len(condition.slices[0].frames) == 1 else 'mp4'}"
        save(folder / file, _side_by_side(condition.slices), spec)
        written.append({"name": condition.name, "file": file})
    return written


def frames_of(frame_slice: FrameSlice) -> Iterator[Pixels]:
    """A frame slice's frames, [H, W, 3] each, with only a few in memory at a time."""
    places = range(len(frame_slice.frames))
    for first in places[::_FRAMES_AT_ONCE]:
        yield from decode([frame_slice.pick(*places[first : first + _FRAMES_AT_ONCE])])[0]


def _write_short(sampler: Sampler, generations: Sequence[Generation], world: World) -> None:
    is_leader = world.sequence.rank == 0
    own = generations[world.data_rank :: world.data_size]
    taken = generations[:1] if sampler.sharded and not own else own
    prompts: dict[str, Tensors] = {}
    prepared: list[EncodedSpec] = []
    with _FailTogether(world):
        if is_leader:
            for generation in taken:
                spec = _expand_prompt(sampler.encoders, generation).spec
                prepared.append(sampler.prepare(spec, generation.seed, start=generation.start, prompts=prompts))
        sampler.encoders.release()
    groups = list(_batches(zip(taken, world.gather_in_sequence(prepared)[0], strict=True)))
    rounds = max(world.gather(len(groups)))
    with progress("Sampling", rounds) as advance:
        for index in range(rounds):
            # FSDP needs every rank in every forward pass, so a rank that has run out repeats its last batch.
            group = groups[index] if index < len(groups) else groups[-1] if sampler.sharded else []
            results = _denoised(sampler, [each for _, each in group], group[0][0].sigma_max) if group else ()
            with _FailTogether(world):
                for (generation, _), latents in zip(group, results, strict=True):
                    if is_leader and own and index < len(groups):
                        frames = np.concatenate(sampler.decode(latents[VIDEO]), axis=2)
                        _save_made(sampler, generation, frames, latents.get(AUDIO))
            advance()


def _batches(pairs: Iterable[tuple[Generation, EncodedSpec]]) -> Iterator[list[tuple[Generation, EncodedSpec]]]:
    """Runs of consecutive videos that can be denoised as one batch. As in training, a batch has one task."""

    def kind(pair: tuple[Generation, EncodedSpec]) -> object:
        return [noise.shape for noise in pair[1].noises.values()], pair[0].spec.task, pair[0].sigma_max

    for _, run in groupby(pairs, key=kind):
        alike = list(run)
        most = max(_TOKENS_AT_ONCE // alike[0][1].noise[:, 0].numel(), 1)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _expand_prompt(encoders: Encoders, generation: Generation) -> Generation:
    """The generation with its prompt expanded, if `think` is set."""
    if not generation.think:
        return generation
    thought = encoders.family.think(generation.first_spec, lambda frame_slice: decode([frame_slice])[0], encoders[TEXT])
    return replace(generation, spec=replace(generation.spec, captions=(thought,)), think=False)


def _as_frame_slice(frames: Pixels, folder: Path) -> FrameSlice:
    """Write generated frames losslessly, so that a family can slice and resize them like any other input."""
    for number, frame in enumerate(frames):
        write_image(folder / f"{number:06d}.png", frame)
    stream = loose_stream(folder, "opening")
    return FrameSlice(stream, (stream.width, stream.height), range(len(frames)), stream.fps or Fraction(1))


@dataclass
class _FailTogether:
    """A block of work that ranks do separately. If it fails on one, it raises on all, so none is left waiting."""

    world: World

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.world.size > 1 and (error is None or isinstance(error, Exception)):
            faults = [fault for fault in self.world.gather(error and str(error)) if fault is not None]
            if faults:
                raise SamplingError(faults[0]) from error
