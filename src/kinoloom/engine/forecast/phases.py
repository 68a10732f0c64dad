"""A rank's peak memory in each phase of a job, on the GPU and on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple, get_args

import torch

from kinoloom.core.machine import Machine
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.peak import CONVERTING_BYTES, Forecaster
from kinoloom.engine.forecast.stacks import stack_bytes
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.memory.transfer import pinned_bytes
from kinoloom.engine.weights.building import compute_dtype
from kinoloom.engine.weights.settings import StackedLoras
from kinoloom.engine.weights.stacking import read_stack
from kinoloom.families.base import AUDIO_CODEC, CODEC, CODECS
from kinoloom.families.tiling import codec_bytes

Phase = Literal["cache", "train", "validation", "sample", "export"]
PHASES: tuple[Phase, ...] = get_args(Phase)

PROCESS_BYTES = 550_000_000
"""The host memory of Python with torch, diffusers and transformers loaded."""
_CUDA_HOST_BYTES = 1_500_000_000
"""An allowance for the host's side of CUDA and its libraries."""
_WORKER_BYTES = 100_000_000
"""The memory that a worker does not share with its parent, with its decoder's buffers."""
_ENCODER_WORKSPACE = 0.012
"""A prompt's activations, as a share of the encoder's weights."""
_STREAMED_SHARE = 0.01
"""The share of its weights that a streamed encoder holds: the matrix in use."""
_EXPORT_COPIES = 0.9
"""The memory that renaming and writing a LoRA takes, as a share of its float32 weights."""
_PADDING_COPIES = 0.25
"""The share that fused layers add to that, as their LoRAs are padded with zeros."""


@dataclass(frozen=True)
class Usage:
    gpu_bytes: int
    """The peak of tensors on the GPU, or 0 without one."""
    host_bytes: int
    """The peak on the host, without mapped pages, which the system may drop."""


class _Moment(NamedTuple):
    device: float
    host: float = 0


class JobForecaster:
    """Forecasts every phase of one job on one machine, under any recipe that differs only in its memory settings."""

    def __init__(self, demands: Demands, precision: str, machine: Machine, ranks: int = 1) -> None:
        self.demands, self.machine, self.ranks, self.family = demands, machine, ranks, demands.step.family
        self.device = torch.device("cuda" if machine.gpu_bytes else "cpu")
        self.step = Forecaster(demands.step, compute_dtype(precision, self.device), ranks, machine, demands.inherits)
        self._stack = cache(partial(read_stack, family=self.family))

    def phases(self, recipe: JobSettings, phases: Iterable[Phase] = PHASES) -> dict[Phase, Usage]:
        return {phase: self.usage(recipe, phase) for phase in phases}

    def usage(self, recipe: JobSettings, phase: Phase) -> Usage:
        """A phase's peak on the GPU and on the host. Without a GPU, the device's memory counts as the host's."""
        moments: list[_Moment] = list(getattr(self, f"_{phase}")(recipe))
        if not self.machine.gpu_bytes:
            return Usage(0, PROCESS_BYTES + round(max(map(sum, moments))))
        gpu, host = (round(max(each)) for each in zip(*moments, strict=True))
        return Usage(gpu, PROCESS_BYTES + bool(gpu) * _CUDA_HOST_BYTES + host)

    def _cache(self, recipe: JobSettings) -> Iterator[_Moment]:
        """The peaks of caching, one for each encoder.

        Decoded pixels are in their worker twice as they are sent, and then wait in a queue.
        """
        demands = self.demands
        workers = min(recipe.cache.worker_count, demands.decodes)
        pixels = min(2 * workers + 2, 3 * demands.decodes) * demands.decode_bytes + workers * _WORKER_BYTES
        for name in demands.encoders:
            yield _Moment(self._encoder(recipe, name), pixels if name == CODEC else 0)

    def _train(self, recipe: JobSettings) -> Iterator[_Moment]:
        train, parallel = recipe.train, recipe.parallel
        held = self._held_in_training(recipe)
        peak = self.step.peak(train, parallel)
        offloaded = sum(map(self._pinned, self.step.offloaded(train, parallel)))
        yield _Moment(held.device + peak.gradients + peak.activations, held.host + offloaded)
        weights = self.step.weights(train, parallel.shard or self.ranks)
        yield _Moment(weights.device + weights.converting, weights.host)
        if recipe.lora and recipe.lora.export:  # between two steps, when pinned memory is still held
            yield from (_Moment(held.device, held.host + offloaded + each.host) for each in self._export(recipe))
        for name in self.demands.live:
            yield _Moment(held.device + self._encoder(recipe, name) - self._encoder_weights(recipe, name), held.host)

    def _validation(self, recipe: JobSettings) -> Iterator[_Moment]:
        """The peaks of validation. Pinned memory is never given back, so that of offloaded activations still counts."""
        held = self._held_in_training(recipe)
        offloaded = self.step.offloaded(recipe.train, recipe.parallel) if self.machine.gpu_bytes else []
        held = _Moment(held.device, held.host + sum(map(self._pinned, offloaded)))
        widened = self.step.weights(recipe.train, recipe.parallel.shard or self.ranks).widened
        loras = recipe.validation.over(recipe.sampling).loras
        denoising, decoding = self._generating(recipe, self.demands.validation, held, widened, loras)
        # The VAE loads after the first video is denoised. A CPU has written the step's checkpoint by then.
        yield _Moment(denoising.device - self._encoder_weights(recipe, CODEC), denoising.host)
        written = 0 if self.machine.gpu_bytes else self._checkpoint_copy(recipe)
        yield from (_Moment(each.device, each.host - written) for each in (denoising, decoding))

    def _sample(self, recipe: JobSettings) -> Iterator[_Moment]:
        yield from (_Moment(self._encoder(recipe, name)) for name in self.demands.encoders - {CODEC})
        weights = self.step.frozen_weights(recipe.train, min(recipe.parallel.shard or self.ranks, self.ranks))
        held = _Moment(weights.device, weights.host)
        yield _Moment(held.device + weights.converting, held.host)
        yield from self._generating(
            recipe, self.demands.sample, held, weights.widened + self._dense(recipe), recipe.sampling.loras
        )

    def _export(self, recipe: JobSettings) -> Iterator[_Moment]:
        """The peak of an export, which writes a LoRA one expert at a time, and whole weights one tensor at a time."""
        if recipe.lora:
            copies = _EXPORT_COPIES + _PADDING_COPIES * self.family.export_formats().fuses
            adapter = self.step.trained(recipe.train, 1).weights / len(self.family.experts)
            yield _Moment(0, copies * adapter + self._dense(recipe))
        else:
            parameters, largest = sum(self.step.sizes), max(self.step.sizes)
            yield _Moment(0, CONVERTING_BYTES * largest + 4 * parameters * self.machine.holds_network(parameters))

    def _dense(self, recipe: JobSettings) -> int:
        """The memory for multiplying out one layer's update, which every method but LoRA needs."""
        return CONVERTING_BYTES * max(self.step.sizes) if recipe.lora and recipe.lora.method != "lora" else 0

    def _held_in_training(self, recipe: JobSettings) -> _Moment:
        """The memory that is held between steps.

        On the device it is weights, optimizer and live encoders; on the host, workers, their samples and a checkpoint's
        copy.
        """
        train, demands, shards = recipe.train, self.demands, recipe.parallel.shard or self.ranks
        weights, trained = self.step.weights(train, shards), self.step.trained(train, shards)
        taken = weights.device + trained.optimizer
        encoders = sum(self._encoder_weights(recipe, name, taken) for name in demands.live)
        workers, (samples, micro_batches) = (
            recipe.cache.worker_count,
            train.micro_batches(self.ranks // recipe.parallel.sequence),
        )
        latents = 4 * demands.step.tokens * self.family.channels * self.family.geometry.patch**2
        each = 3 * latents + self.family.prompt_bytes + (CODEC in demands.live) * demands.step.pixel_bytes
        prefetched = workers * _WORKER_BYTES + 2 * (workers + micro_batches) * samples * each
        return _Moment(taken + encoders, weights.host + prefetched + self._checkpoint_copy(recipe))

    def _checkpoint_copy(self, recipe: JobSettings) -> int:
        """The host's copy of the trained state, which a checkpoint is written from."""
        trained = self.step.trained(recipe.train, recipe.parallel.shard or self.ranks)
        return trained.weights + trained.optimizer

    def _generating(
        self, recipe: JobSettings, video: Workload, held: _Moment, widened: int, loras: StackedLoras
    ) -> Iterator[_Moment]:
        denoising = self.step.generating(video, recipe.parallel.sequence) + widened
        if loras:
            denoising += stack_bytes(
                self._stack(loras), self.step.network, video, self.step.dtype, recipe.parallel.sequence
            )
        if video.audio_tokens:
            held = held._replace(device=held.device + self._encoder_weights(recipe, AUDIO_CODEC))
        yield _Moment(held.device + denoising + self._encoder_weights(recipe, CODEC), held.host)
        decoding = self._codec(recipe, video, decode=True)
        if video.audio_tokens:
            decoding = max(decoding, round(self._encoder_weights(recipe, CODEC)) + self.family.audio_codec_bytes)
        yield _Moment(held.device + decoding, held.host + 2 * video.pixel_bytes)

    def _encoder(self, recipe: JobSettings, name: str) -> float:
        """An encoder's peak on the device, as it takes its largest input."""
        if name == CODEC:
            return self._codec(recipe, self.demands.step, decode=False)
        if name == AUDIO_CODEC:
            return self._encoder_weights(recipe, name) + self.family.audio_codec_bytes
        return self._encoder_weights(recipe, name) + _ENCODER_WORKSPACE * self._whole_encoder(recipe, name)

    def _encoder_weights(self, recipe: JobSettings, name: str, taken: int = 0) -> float:
        """The bytes that an encoder keeps on a device that holds `taken` bytes already."""
        whole, stream = self._whole_encoder(recipe, name), recipe.cache.stream_encoders
        if stream is None:
            stream = not self.machine.holds_encoder(whole + (taken if self.machine.gpu_bytes else 0))
        return whole * _STREAMED_SHARE if stream and name not in CODECS else whole

    def _whole_encoder(self, recipe: JobSettings, name: str) -> int:
        return self._encoder_sizes.get(name, 0) * self._encoder_dtype(recipe, name).itemsize

    def _encoder_dtype(self, recipe: JobSettings, name: str) -> torch.dtype:
        own = name in CODECS and recipe.cache.vae_dtype != "auto"
        return compute_dtype(recipe.cache.vae_dtype if own else recipe.cache.dtype, self.device)

    def _codec(self, recipe: JobSettings, video: Workload, *, decode: bool) -> int:
        dtype = self._encoder_dtype(recipe, CODEC)
        return codec_bytes(self.family, video.size, video.frames, recipe.model.tile, dtype, decode)

    def _pinned(self, size: int) -> int:
        return pinned_bytes(size) if self.machine.gpu_bytes else size

    @cached_property
    def _encoder_sizes(self) -> dict[str, int]:
        return self.family.encoder_sizes()
