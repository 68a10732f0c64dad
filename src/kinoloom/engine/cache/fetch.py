"""The workers' half of loading: read what is cached and decode the rest. It uses no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kinoloom.core import rng
from kinoloom.core.errors import UnusableError
from kinoloom.core.geometry import AudioGeometry, Geometry
from kinoloom.data.decode import decode, decode_sound
from kinoloom.data.formats.base import Latents, shown_frames
from kinoloom.data.formats.registry import reader_of
from kinoloom.data.plan.draws import Draw
from kinoloom.data.specs import Example, FrameSlice, Pixels, SoundSlice, VideoSpec
from kinoloom.engine.cache.keys import CacheKeys
from kinoloom.engine.cache.store import Store
from kinoloom.families.base import CODEC, EncodeRequest, Family
from kinoloom.io.media import Samples

Input = Pixels | Latents | Samples


@dataclass(frozen=True)
class Fetched:
    """What a worker loads for one draw: by cache key, each entry that is cached, and else the pixels to encode."""

    entries: dict[str, bytes]
    pixels: dict[str, list[Input]]
    loss_mask: NDArray[np.float32] | None
    """[V, 1, F, H, W]"""
    noise: NDArray[np.float32]
    """[V, C, F, H, W]"""


def conditioning_requests(family: Family, spec: VideoSpec) -> list[EncodeRequest]:
    """The encode requests for a video spec's prompts and conditions."""
    prompts = [request for view in range(len(spec.captions)) for request in family.prompt_requests(spec, view)]
    return prompts + [request for _, requests in family.condition_requests(spec) for request in requests]


def target_requests(family: Family, example: Example) -> list[EncodeRequest]:
    """The encode requests for what an example's loss is measured on: each view's frames, and their sound."""
    sounds = [family.sound_request(example.sound)] if example.sound else []
    return [*map(family.latent_request, example.targets), *sounds]


def example_requests(family: Family, example: Example) -> list[EncodeRequest]:
    """The encode requests for an example's targets, prompts and conditions."""
    return target_requests(family, example) + conditioning_requests(family, example.spec)


def repeats(request: EncodeRequest, example: Example) -> bool:
    """Whether an encode request will recur, and so is worth caching. Prompts and images do, even in a random window."""
    timeless = not request.sound and all(each.stream.still and each.effect is None for each in request.slices)
    return example.repeatable or timeless


def decode_requests(requests: Mapping[str, EncodeRequest]) -> dict[str, list[Input]]:
    """The pixels of several encode requests, from one pass over each file, or their sound or stored latents."""
    slices = [(request, frame_slice) for request in requests.values() for frame_slice in request.slices]
    decoded = iter(decode([frame_slice for request, frame_slice in slices if not _from_latents(request, frame_slice)]))
    inputs = (
        reader_of(frame_slice.stream).read_latents(frame_slice.stream)
        if _from_latents(request, frame_slice)
        else next(decoded)
        for request, frame_slice in slices
    )
    return {
        key: [decode_sound(request.sound)] if request.sound else [next(inputs) for _ in request.slices]
        for key, request in requests.items()
    }


def decoded_or_fault(requests: Mapping[str, EncodeRequest]) -> dict[str, list[Input]] | UnusableError:
    """`decode_requests` for a worker, which returns a damaged clip's error and goes on to the next."""
    try:
        return decode_requests(requests)
    except UnusableError as error:
        return error


def is_encoded(request: EncodeRequest) -> bool:
    """Whether a request needs no VAE, as its result is the latents that the source stores.

    For a source with no pixels, their first frames count too.
    """
    if request.encoder != CODEC or request.options or len(request.slices) != 1:
        return False
    frame_slice, stream = request.slices[0], request.slices[0].stream
    if not reader_of(stream).has_latents(stream):
        return False
    length = stream.frames if reader_of(stream).has_pixels(stream) else len(frame_slice.frames)
    changed = frame_slice.effect or frame_slice.mask or frame_slice.flip
    untouched = frame_slice.size == (stream.width, stream.height) and not changed
    return untouched and shown_frames(frame_slice, frame_slice.frames) == list(range(length))


def _from_latents(request: EncodeRequest, frame_slice: FrameSlice) -> bool:
    return not reader_of(frame_slice.stream).has_pixels(frame_slice.stream) or is_encoded(request)


def fetch(draw: Draw, keys: CacheKeys, store: Store | None) -> Fetched:
    """Load one draw: read its cache entries, decode what is not cached, and make its loss mask and noise."""
    example = draw.example
    untriggered = conditioning_requests(keys.family, draw.untriggered) if draw.untriggered else []
    requests = {keys.of(request): request for request in example_requests(keys.family, example) + untriggered}
    entries = {key: entry for key in requests if store is not None and (entry := store.read(key))}
    pixels = decode_requests({key: request for key, request in requests.items() if key not in entries})
    mask = _pool(decode(example.masks), keys.family.geometry) if example.masks else None
    return Fetched(entries, pixels, mask, rng.normal(keys.family.latent_shape(example.spec), draw.key, "noise"))


def heard_tokens(sound: SoundSlice, tokens: int, audio: AudioGeometry) -> NDArray[np.float32]:
    """The loss mask of a sound slice, [tokens]: the share of each token that its track covers."""
    edges = np.minimum(np.arange(tokens + 1) / audio.tokens_per_second, float(sound.seconds))
    return (np.diff(edges.clip(*sound.heard)) / np.diff(edges)).astype(np.float32)


def _pool(masks: Iterable[Pixels], geometry: Geometry) -> NDArray[np.float32]:
    """Average-pool each view's mask, uint8 [T, H, W, 3], to the latent grid: [V, 1, F, h, w], from 0 to 1."""
    side, span = geometry.spatial, geometry.temporal
    views = []
    for mask in masks:
        frames, height, width, _ = mask.shape
        grid = mask.reshape(frames, height // side, side, width // side, side * 3).mean((2, 4), dtype=np.float32) / 255
        if (size := geometry.latent_size((width, height))) != grid.shape[:0:-1]:  # the codec stretches the picture
            grid = np.array([Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in grid])
        views.append(np.concatenate([grid[:1], grid[1:].reshape(-1, span, *grid.shape[1:]).mean(1)])[None])
    return np.stack(views)
