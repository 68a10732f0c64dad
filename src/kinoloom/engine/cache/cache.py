"""The main process's half of loading: encode what was not cached, and make samples of the results."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from kinoloom.core import rng
from kinoloom.core.tasks import AUDIO
from kinoloom.data.plan.draws import Draw
from kinoloom.data.specs import FrameSlice
from kinoloom.engine.cache.encoding import Encoders, assemble, audio_latents, file_name
from kinoloom.engine.cache.fetch import Fetched, heard_tokens, is_encoded, repeats
from kinoloom.engine.cache.keys import CacheKeys
from kinoloom.engine.cache.settings import CacheSettings
from kinoloom.engine.cache.store import Store, tensors
from kinoloom.families.base import CODECS, EncodeRequest, Family, Tensors
from kinoloom.families.batch import Batch, Conditioning, LatentStream
from kinoloom.io.console import warn
from kinoloom.io.media.amendments import explain
from kinoloom.io.storage import redact
from kinoloom.io.text import legible


@dataclass(frozen=True)
class Sample:
    """One encoded training sample: a row of a `Batch`. `latents` and `noise` are [V, C, F, H, W]."""

    clip: str
    latents: Tensor
    noise: Tensor
    sigma: float
    conditioning: Conditioning
    loss_mask: Tensor | None
    slot: int = 0
    """Its index in its step's global batch."""
    loss_weight: float = 1.0
    untriggered: Conditioning | None = None
    """Its conditioning without the trigger, under output preservation."""
    others: Mapping[str, LatentStream] = field(default_factory=dict)
    """Its latent streams beside the video, each as a batch of one."""

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        """The shape of each latent stream. Samples that share a micro-batch agree in all."""
        return self.latents.shape, *(stream.latents.shape for stream in self.others.values())

    def tokens(self, patch: int) -> int:
        """The tokens of all its streams, where the video's are `patch` latent pixels on a side."""
        return self.latents[:, 0].numel() // patch**2 + sum(x.latents[:, 0].numel() for x in self.others.values())


class Cache:
    """A family's encoders, with a store of their results. Live encoding is the same code with no `store`."""

    def __init__(self, family: Family, settings: CacheSettings, device: torch.device) -> None:
        self.family, self.settings = family, settings
        self.keys = keys = CacheKeys.under(settings, family, "float32" if device.type == "cpu" else "bfloat16")
        of_codecs = dict.fromkeys(CODECS, getattr(torch, keys.codec_dtype))
        dtypes = defaultdict(partial(getattr, torch, keys.dtype), of_codecs)
        self.encoders = Encoders(family, device, dtypes, settings.stream_encoders, keys.verify)
        self.store = None if settings.mode == "off" else settings.store()
        self.writes = True
        """Turned off where the cache would not fit. What it already holds is still used."""
        self.workers = settings.worker_count
        self._told: set[str] = set()

    def keep(self, key: str, request: EncodeRequest, result: Tensors) -> None:
        """Write a result to the store, if writing is on, with a note of what it was made from."""
        if self.store is not None and self.writes:
            about = {
                "encoder": request.encoder,
                "weights": self.keys.encoder(request.encoder),
                "text": legible(request.text[:200]),
            }
            for frame_slice in request.slices[:1]:
                about |= {
                    "file": legible(file_name(request)),
                    "fps": str(frame_slice.fps),
                    "size": "{}x{}".format(*frame_slice.size),
                }
                about["frames"] = f"{frame_slice.frames[0]}-{frame_slice.frames[-1]}"
            if sound := request.sound:
                about["file"] = legible(file_name(request))
                about["seconds"] = f"{float(sound.start):.2f}-{float(sound.start + sound.seconds):.2f}"
            self._note_amendments(key, request, self.store)
            self.store.write(key, result, about)

    def _note_amendments(self, key: str, request: EncodeRequest, store: Store) -> None:
        """Say why a result is encoded although an earlier release cached it."""
        for each in filter(None, (*request.slices, *(each.mask for each in request.slices))):
            amendment = each.stream.amendment
            if amendment and amendment not in self._told:
                earlier = self.keys.of(replace(request, slices=tuple(map(FrameSlice.unamended, request.slices))))
                if earlier != key and earlier in store:
                    self._warn_once(
                        amendment,
                        f"Earlier releases misread some files, such as {Path(redact(each.stream.location)).name}: "
                        f"{explain(amendment)}. Just their cache entries are encoded again.",
                    )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warn(message, any_rank=True)

    def result(self, request: EncodeRequest) -> Tensors:
        """One encode request's result, from the store or else encoded now. For use outside the training steps."""
        key = self.keys.of(request)
        if entry := self.store is not None and self.store.read(key):
            return tensors(entry)
        self.keep(key, request, result := self.encoders.encode(request))
        return result

    def sample(self, draw: Draw, fetched: Fetched) -> Sample:
        """A draw as a `Sample`: encode what `fetched` lacks, and draw latents from the VAE's posterior."""
        example = draw.example
        results = {key: tensors(entry) for key, entry in fetched.entries.items()}

        def result(request: EncodeRequest) -> Tensors:
            key = self.keys.of(request)
            if key not in results:
                results[key] = self.encoders.encode(request, fetched.pixels[key])
                if repeats(request, example):
                    self.keep(key, request, results[key])
            elif not is_encoded(request) and (fault := self.encoders.non_finite(request, results[key])):
                self._warn_once(request.encoder, f"An earlier release cached what cannot be trained on. {fault}")
            return results[key]

        posteriors = [result(self.family.latent_request(frame_slice)) for frame_slice in example.targets]
        mean, std = (torch.stack([view[part] for view in posteriors]).float() for part in ("mean", "std"))
        varies = self.settings.latents == "sample" and std.any()
        latents = mean + std * torch.from_numpy(rng.normal(mean.shape, draw.key, "latent")) if varies else mean
        mask = None if fetched.loss_mask is None else torch.from_numpy(fetched.loss_mask)
        conditioning = assemble(self.family, example.spec, result)
        sample = Sample(example.clip, latents, torch.from_numpy(fetched.noise), draw.sigma, conditioning, mask)
        untriggered = assemble(self.family, draw.untriggered, result) if draw.untriggered else None
        others = {AUDIO: self._audio(draw, result)} if example.spec.audio else {}
        return replace(sample, loss_weight=draw.loss_weight, untriggered=untriggered, others=others)

    def _audio(self, draw: Draw, result: Callable[[EncodeRequest], Tensors]) -> LatentStream:
        """A draw's sound, as a batch of one. It has no tokens if the clip has no track, which is not silence."""
        family, audio, spec, sound = self.family, self.family.geometry.audio, draw.example.spec, draw.example.sound
        assert audio
        latents, mask = torch.zeros(audio.latent_channels, 0), torch.zeros(0)
        if sound:
            latents = audio_latents(family, spec, result(family.sound_request(sound)))
            mask = torch.from_numpy(heard_tokens(sound, latents.shape[1], audio))
        noise = torch.from_numpy(rng.normal(latents.shape, draw.key, "audio noise"))
        sigma = torch.tensor([draw.sigma if draw.audio_sigma is None else draw.audio_sigma])
        return LatentStream(latents[None], noise[None], sigma, mask[None, None])


def micro_batches(samples: Sequence[Sample], most: int) -> Iterator[list[Sample]]:
    """Samples in micro-batches of one shape, each of at most `most`."""
    ordered = sorted(samples, key=lambda sample: sample.shapes)
    for _, group in groupby(ordered, key=lambda sample: sample.shapes):
        alike = list(group)
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def collate(samples: Sequence[Sample]) -> Batch:
    """Samples of one shape as a `Batch`."""
    masks = None
    if any(sample.loss_mask is not None for sample in samples):
        whole = torch.ones_like(samples[0].latents[:, :1])
        masks = torch.stack([whole if sample.loss_mask is None else sample.loss_mask for sample in samples])
    return Batch(
        torch.stack([sample.latents for sample in samples]),
        torch.stack([sample.noise for sample in samples]),
        torch.tensor([sample.sigma for sample in samples], dtype=torch.float32),
        [sample.conditioning for sample in samples],
        masks,
        others={name: LatentStream.join([sample.others[name] for sample in samples]) for name in samples[0].others},
    )
