"""Running a family's encoders, and putting their results together. Training and sampling share this."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, cast, runtime_checkable

import torch

from kinoloom.core.errors import InputError
from kinoloom.data.formats import datasets
from kinoloom.data.formats.datasets import Latents
from kinoloom.data.specs import Cut, Pixels, Scene
from kinoloom.engine.cache.fetch import Input, decode_jobs, is_encoded
from kinoloom.engine.cache.keys import files_in
from kinoloom.families.base import CODEC, Codec, Encoder, Family, Job, Tensors
from kinoloom.families.batch import Condition, Context
from kinoloom.families.common.streaming import streaming
from kinoloom.families.trials import try_arithmetic
from kinoloom.io.media import Fit, resize

_WORTH_COLLECTING = 64 << 20
"""Bytes of weights. A collection takes half a second once torch and diffusers are loaded."""


@runtime_checkable
class Batching(Protocol):
    """What an encoder may have beside its call."""

    def many(self, jobs: Sequence[Job], pixels: Sequence[list[Pixels]]) -> list[Tensors]:
        """Encode items whose pixels have the same shapes, as one batch."""


def batch_kind(job: Job) -> Hashable:
    """Jobs that may share a batch have the same."""
    return job.encoder, is_encoded(job), tuple((cut.size, len(cut.frames)) for cut in job.cuts)


class Encoders:
    """A family's encoders, each loaded when first needed."""

    def __init__(
        self,
        family: Family,
        device: torch.device,
        dtypes: torch.dtype | Mapping[str, torch.dtype],
        stream: bool | None = None,
    ) -> None:
        """`dtypes` is one for all, or one for each encoder's name. `stream` is as `cache.stream_encoders`."""
        self.family, self.device, self._dtypes, self._stream = family, device, dtypes, stream
        self.loaded: dict[str, Encoder] = {}
        self.remembered: dict[str, Tensors] = {}
        """Results by their job's `repr`, kept so that their encoder need not be loaded beside the network."""

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes if isinstance(self._dtypes, torch.dtype) else self._dtypes[name]

    def __getitem__(self, name: str) -> Encoder:
        if name not in self.loaded:
            if self.device.type == "cuda":
                try_arithmetic(self.device, self.dtype(name))
            with streaming(self._stream):
                self.loaded[name] = self.family.encoder(name).load(self.device, self.dtype(name))
        return self.loaded[name]

    def encode(self, job: Job, pixels: Sequence[Input] | None = None) -> Tensors:
        """The job's result, on the CPU. It is encoded alone, so not even its rounding depends on its neighbours."""
        if self.remembered and repr(job) in self.remembered:
            return self.remembered[repr(job)]
        return self.encode_many([job], [decode_jobs({"": job})[""] if pixels is None else pixels])[0]

    @torch.no_grad()
    def encode_many(self, jobs: Sequence[Job], inputs: Sequence[Sequence[Input]]) -> list[Tensors]:
        """The results of jobs of one `batch_kind`, as one batch if their encoder takes batches."""
        pairs = list(zip(jobs, inputs, strict=True))
        if is_encoded(jobs[0]):
            results = [self._adopt(job.cuts[0], cast(Latents, given[0])) for job, given in pairs]
        else:
            encoder, pixels = self[jobs[0].encoder], [self._pixels(job, given) for job, given in pairs]
            batched = len(jobs) > 1 and isinstance(encoder, Batching)
            results = cast(Batching, encoder).many(jobs, pixels) if batched else list(map(encoder, jobs, pixels))
        return [
            {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in result.items()}
            for result in results
        ]

    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> Pixels:
        return cast(Codec, self[CODEC]).decode(latents.to(self.device, torch.float32))

    def _adopt(self, cut: Cut, latents: Latents) -> Tensors:
        frames = self.family.geometry.latent_frames(len(cut.frames))
        mean = torch.from_numpy(latents.checked(self.family.channels)[:, :frames])
        return {"mean": mean, "std": torch.zeros(1, 1, 1, 1)}

    def _pixels(self, job: Job, inputs: Sequence[Input]) -> list[Pixels]:
        return [self._shown(job.cuts[at], x) if isinstance(x, Latents) else x for at, x in enumerate(inputs)]

    def _shown(self, cut: Cut, given: Latents) -> Pixels:
        """Only as much is decoded as the cut needs, as a causal VAE allows."""
        frames = datasets.shown_frames(cut, cut.frames)
        needed = given.checked(self.family.channels)[:, : self.family.geometry.latent_index(max(frames)) + 1]
        if cut.picture != cut.size or cut.mask:
            raise InputError(f"{given.item} cannot be padded or masked; give the item pixel_values too.")
        fit: Fit = "stretch" if cut.fit == "pad" else cut.fit
        pixels = resize(self.decode(torch.from_numpy(needed))[frames], cut.size, fit)
        return cut.effect(pixels) if cut.effect else pixels

    def release(self) -> None:
        files = files_in(path for name in self.loaded for path in self.family.encoder(name).files)
        large = sum(file.stat().st_size for file in files) > _WORTH_COLLECTING
        self.loaded.clear()
        if large:
            gc.collect()
        torch.cuda.empty_cache()


def assemble(family: Family, scene: Scene, result: Callable[[Job], Tensors]) -> Context:
    """A scene's context, given a way to get the result of each of its jobs."""
    states = tuple(
        {name: state for job in family.prompt_jobs(scene, view) for name, state in result(job).items()}
        for view in range(len(scene.captions))
    )
    conditions = tuple(
        Condition(given.kind, given.name, torch.stack([result(job)["mean"] for job in jobs]), given.at, given.weight)
        for given, jobs in family.condition_jobs(scene)
    )
    return Context(scene.task, states, conditions, scene.view_ids, float(scene.fps))
