"""Running a family's encoders, and putting their results together. Training and sampling share this."""

import gc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any, Protocol, cast, runtime_checkable

import torch

from kinoloom.core.errors import InputError
from kinoloom.core.files import stamp
from kinoloom.data.decode import flipped
from kinoloom.data.formats.base import Latents, shown_frames
from kinoloom.data.specs import FrameSlice, Pixels, VideoSpec
from kinoloom.engine.cache.fetch import Input, decode_requests, is_encoded
from kinoloom.engine.cache.keys import files_in
from kinoloom.families.base import (
    AUDIO_CODEC,
    CODEC,
    CODECS,
    AudioCodec,
    Codec,
    Encoder,
    EncodeRequest,
    Family,
    Tensors,
)
from kinoloom.families.batch import Condition, Conditioning
from kinoloom.families.common.streaming import streaming
from kinoloom.families.trials import try_products
from kinoloom.io.media import Fit, Samples, resize
from kinoloom.io.storage import redact

_WORTH_COLLECTING = 64 << 20
"""Bytes of weights. A collection takes half a second once torch and diffusers are loaded."""
_MOST_LOADS = 3


@runtime_checkable
class Batching(Protocol):
    """An encoder that can also encode a batch."""

    def many(self, requests: Sequence[EncodeRequest], pixels: Sequence[list[Pixels]]) -> list[Tensors]:
        """Encode items whose pixels have the same shapes, as one batch."""


def batch_kind(request: EncodeRequest) -> Hashable:
    """A value that is equal for encode requests that can share a batch."""
    shapes = tuple((each.size, len(each.frames)) for each in request.slices)
    return request.encoder, is_encoded(request), shapes, request.sound and request.sound.seconds


class Encoders:
    """A family's encoders, each loaded when first needed."""

    def __init__(
        self,
        family: Family,
        device: torch.device,
        dtypes: torch.dtype | Mapping[str, torch.dtype],
        stream: bool | None = None,
        verify: Callable[[str], None] = lambda name: None,
    ) -> None:
        """`dtypes` is one for all, or one for each encoder's name. `stream` is as `cache.stream_encoders`.

        `verify` is given an encoder's name before it loads, and raises if its files are not the right ones.
        """
        self.family, self.device, self._dtypes, self._stream = family, device, dtypes, stream
        self._verify = verify
        self._stamps: dict[str, dict[Path, str | None]] = {}
        """By encoder, the stamp that each of its files had before it was verified and loaded."""
        self.loaded: dict[str, Encoder] = {}
        self.remembered: dict[str, Tensors] = {}
        """Results by their request's `repr`, kept so that their encoder need not be loaded beside the network."""

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes if isinstance(self._dtypes, torch.dtype) else self._dtypes[name]

    def __getitem__(self, name: str) -> Encoder:
        if name not in self.loaded:
            if self.device.type == "cuda":
                try_products(self.device, self.dtype(name))
            spec = self.family.encoder(name)
            self._stamps[name] = _stamps(files_in(spec.files))
            self._verify(name)
            with streaming(self._stream):
                self.loaded[name] = spec.load(self.device, self.dtype(name))
        return self.loaded[name]

    def encode(self, request: EncodeRequest, pixels: Sequence[Input] | None = None) -> Tensors:
        """One request's result, on the CPU. It is encoded alone, so that no batch affects its rounding."""
        if self.remembered and repr(request) in self.remembered:
            return self.remembered[repr(request)]
        return self.encode_many([request], [decode_requests({"": request})[""] if pixels is None else pixels])[0]

    @torch.no_grad()
    def encode_many(self, requests: Sequence[EncodeRequest], inputs: Sequence[Sequence[Input]]) -> list[Tensors]:
        """The results of requests of one `batch_kind`, as one batch if their encoder takes batches."""
        pairs = list(zip(requests, inputs, strict=True))
        if is_encoded(requests[0]):
            results = [self._stored_result(request.slices[0], cast(Latents, own[0])) for request, own in pairs]
        else:
            results = self._from_steady_files(partial(self._encoded, requests, inputs))
            for request, result in zip(requests, results, strict=True):
                if fault := self.non_finite(request, result):
                    raise InputError(fault)
        return [
            {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in result.items()}
            for result in results
        ]

    def _encoded(self, requests: Sequence[EncodeRequest], inputs: Sequence[Sequence[Input]]) -> list[Tensors]:
        encoder, pixels = self[requests[0].encoder], list(map(self._pixels, requests, inputs))
        if len(requests) > 1 and isinstance(encoder, Batching):
            return encoder.many(requests, pixels)
        return list(map(encoder, requests, pixels))

    def _from_steady_files(self, encode: Callable[[], list[Tensors]]) -> list[Tensors]:
        """The results of `encode`, provided that no encoder's file was touched between its check and their making.

        Weights may be mapped, and so change with their file at any time. A touched encoder is verified and loaded anew.
        """
        for _ in range(_MOST_LOADS):
            results = encode()
            touched = [name for name, then in self._stamps.items() if name in self.loaded and _stamps(then) != then]
            if not touched:
                return results
            for name in touched:
                del self.loaded[name]
        raise InputError(f"The files of the {touched[0]} encoder keep changing; run again once they are written.")

    def non_finite(self, request: EncodeRequest, result: Tensors) -> str | None:
        """A message if a result has a NaN or an infinity. No picture or prompt is to blame for one."""
        if all(tensor.isfinite().all() for tensor in result.values()):
            return None
        name, dtype = request.encoder, self.dtype(request.encoder)
        item = file_name(request) or repr(request.text[:60])
        remedy = 'Check its weights, or set cache.dtype = "float32"'
        if dtype == torch.float16:
            remedy = 'That type overflows at 65,504; set cache.dtype = "bfloat16" or "float32"'
        return (
            f"The {'VAE' if name == CODEC else name} encoder gave values that are not finite for {item}, "
            f"computing in {str(dtype).removeprefix('torch.')}. {remedy}"
            f"{', or cache.vae_dtype for the VAE alone' if name in CODECS else ''}."
        )

    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> Pixels:
        """Latents [C, F, h, w] as frames, uint8 [T, H, W, 3]."""
        return cast(Codec, self[CODEC]).decode(latents.to(self.device, torch.float32))

    @torch.no_grad()
    def decode_sound(self, latents: torch.Tensor) -> Samples:
        """Audio latents [C, T] as samples [channels, n], at `AudioGeometry.decoded_rate`."""
        return cast(AudioCodec, self[AUDIO_CODEC]).decode(latents.to(self.device, torch.float32))

    def _stored_result(self, frame_slice: FrameSlice, latents: Latents) -> Tensors:
        frames = self.family.geometry.latent_frames(len(frame_slice.frames))
        mean = torch.from_numpy(latents.checked(self.family.channels)[:, :frames])
        return {"mean": mean, "std": torch.zeros(1, 1, 1, 1)}

    def _pixels(self, request: EncodeRequest, inputs: Sequence[Input]) -> list[Any]:
        return [
            self._decode_latents(request.slices[at], x) if isinstance(x, Latents) else x for at, x in enumerate(inputs)
        ]

    def _decode_latents(self, frame_slice: FrameSlice, latents: Latents) -> Pixels:
        """A frame slice's pixels, from stored latents. The VAE is causal, so later latent frames are left out."""
        frames = shown_frames(frame_slice, frame_slice.frames)
        needed = latents.checked(self.family.channels)[:, : self.family.geometry.latent_index(max(frames)) + 1]
        if frame_slice.picture != frame_slice.size or frame_slice.mask:
            raise InputError(f"{latents.item} cannot be padded or masked; give the item pixel_values too.")
        fit: Fit = "stretch" if frame_slice.fit == "pad" else frame_slice.fit
        pixels = flipped(
            resize(self.decode(torch.from_numpy(needed))[frames], frame_slice.size, fit, frame_slice.resampling),
            frame_slice,
        )
        return frame_slice.effect(pixels) if frame_slice.effect else pixels

    def release(self) -> None:
        """Unload every encoder, and free its memory."""
        files = files_in(path for name in self.loaded for path in self.family.encoder(name).files)
        large = sum(file.stat().st_size for file in files) > _WORTH_COLLECTING
        self.loaded.clear()
        if large:
            gc.collect()
        torch.cuda.empty_cache()


def file_name(request: EncodeRequest) -> str:
    """The name of the file that a request reads first, or "" if it reads none."""
    first = request.slices[0] if request.slices else request.sound
    return PurePath(redact(first.stream.location)).name if first else ""


def audio_latents(family: Family, spec: VideoSpec, result: Tensors) -> torch.Tensor:
    """The audio codec's result as the latents of a video's sound, [C, T]. A codec may give a token more or fewer."""
    mean = result["mean"].float()
    return mean[:, torch.arange(family.audio_shape(spec)[1]).clamp(max=mean.shape[1] - 1)]


def _stamps(files: Iterable[Path]) -> dict[Path, str | None]:
    return {file: stamp(file) if file.exists() else None for file in files}


def assemble(family: Family, spec: VideoSpec, result: Callable[[EncodeRequest], Tensors]) -> Conditioning:
    """A video spec's `Conditioning`, given a function that returns the result of each encode request."""
    embeddings = tuple(
        {
            name: embedding
            for request in family.prompt_requests(spec, view)
            for name, embedding in result(request).items()
        }
        for view in range(len(spec.captions))
    )
    conditions = tuple(
        Condition(
            condition.kind,
            condition.name,
            torch.stack([result(request)["mean"] for request in requests]),
            condition.at,
            condition.weight,
        )
        for condition, requests in family.condition_requests(spec)
    )
    return Conditioning(spec.task, embeddings, conditions, spec.view_ids, float(spec.fps), spec.pictures)
