"""Encoded samples, as a network takes them. B is samples, V views, C channels and F, H, W the latent grid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kinoloom.core import flow
from kinoloom.core.geometry import Size
from kinoloom.core.tasks import TASKS, VIDEO, Kind


@dataclass(frozen=True)
class Condition:
    """A `ConditionInput`, encoded."""

    kind: Kind
    name: str
    latents: Tensor
    """The mode of the VAE's posterior, [V, C, f, H, W], where f is the condition's own number of latent frames."""
    at: int = 0
    weight: float = 1.0


@dataclass(frozen=True)
class Conditioning:
    """All that one sample is conditioned on. Samples differ in their lengths, so it has no batch axis."""

    task: str
    embeddings: tuple[dict[str, Tensor], ...]
    """For each view, the results of the family's `prompt_requests`."""
    conditions: tuple[Condition, ...] = ()
    view_ids: tuple[int, ...] = (0,)
    fps: float = 24.0
    pictures: tuple[Size, ...] = ()
    """As in `VideoSpec`: each view's size in pixels within its padding, or none."""

    def to(self, device: torch.device) -> "Conditioning":
        return replace(
            self,
            embeddings=tuple({name: move(each, device) for name, each in view.items()} for view in self.embeddings),
            conditions=tuple(replace(each, latents=move(each.latents, device)) for each in self.conditions),
        )


@dataclass(frozen=True)
class LatentStream:
    """One modality of a batch: video [B, V, C, F, H, W], or audio [B, C, T]. Clips with no track have T = 0."""

    latents: Tensor
    noise: Tensor
    sigma: Tensor
    """Each sample's noise level in this stream, [B] in float32."""
    loss_mask: Tensor | None = None
    """Each latent's weight in the loss, with one channel. None counts everything."""
    given: bool = False
    """Whether the task gives this stream whole, so that it is clean and has no loss."""

    @property
    def noisy(self) -> Tensor:
        return flow.add_noise(self.latents, self.noise, self.sigma.view(-1, *[1] * (self.latents.ndim - 1)))

    @property
    def velocity(self) -> Tensor:
        return flow.velocity(self.latents, self.noise)

    @classmethod
    def join(cls, parts: Sequence["LatentStream"]) -> "LatentStream":
        """Batches of one shape as one batch. Either all have a loss mask, or none has."""
        latents, noise, sigma = map(torch.cat, zip(*((x.latents, x.noise, x.sigma) for x in parts), strict=True))
        masks = [part.loss_mask for part in parts if part.loss_mask is not None]
        return cls(latents, noise, sigma, torch.cat(masks) if masks else None)

    def as_given(self) -> "LatentStream":
        return replace(self, sigma=torch.zeros_like(self.sigma), given=True)

    def map(self, change: Callable[[Tensor], Tensor]) -> "LatentStream":
        """A copy with `change` applied to each tensor."""
        mask = None if self.loss_mask is None else change(self.loss_mask)
        return LatentStream(change(self.latents), change(self.noise), change(self.sigma), mask, self.given)


@dataclass(frozen=True)
class Batch:
    """Samples of one shape and task. Its first fields are the video's, and `streams` has every modality by name."""

    latents: Tensor
    """The clean latents, [B, V, C, F, H, W]. `noise` has the same shape."""
    noise: Tensor
    sigma: Tensor
    """Each sample's noise level, [B] in float32, from 0 (clean) to 1 (pure noise)."""
    conditionings: Sequence[Conditioning]
    loss_mask: Tensor | None = None
    """Each latent's weight in the loss, [B, V, 1, F, H, W], from 0 to 1. None counts everything."""
    timestep_offset: float = 0.0
    """How far the timestep that the network is told lies above 1000·sigma."""
    averages_all: bool = False
    """Whether a sample's loss is divided by all its latents, and not only by those that it counts."""
    others: Mapping[str, LatentStream] = field(default_factory=dict)
    """The latent streams beside the video."""

    @property
    def streams(self) -> dict[str, LatentStream]:
        """Every latent stream, the video first. One that the task gives is at a noise level of 0."""
        streams = {VIDEO: LatentStream(self.latents, self.noise, self.sigma, self.loss_mask), **self.others}
        given = given_stream(self.conditionings)
        return {name: stream.as_given() if name == given else stream for name, stream in streams.items()}

    def told(self, stream: LatentStream) -> Tensor:
        """The noise levels that the network is told of a stream, [B]."""
        return stream.sigma if stream.given else stream.sigma + self.timestep_offset / 1000

    def at_sigma(self, sigma: float) -> "Batch":
        """The batch with every sample of every stream at one noise level."""
        level = torch.full_like(self.sigma, sigma)
        return replace(self, sigma=level, others={name: replace(x, sigma=level) for name, x in self.others.items()})

    @property
    def told_sigma(self) -> Tensor:
        """The video's noise levels as the network is told them, [B]."""
        return self.sigma + self.timestep_offset / 1000

    def __post_init__(self) -> None:
        samples = len(self.conditionings)
        if self.latents.ndim != 6 or self.noise.shape != self.latents.shape or self.sigma.shape != (samples,):
            raise ValueError(f"latents {self.latents.shape} and sigma {self.sigma.shape} are not {samples} samples")

    def to(self, device: torch.device) -> "Batch":
        return Batch(
            move(self.latents, device),
            move(self.noise, device),
            move(self.sigma, device),
            [conditioning.to(device) for conditioning in self.conditionings],
            None if self.loss_mask is None else move(self.loss_mask, device),
            self.timestep_offset,
            self.averages_all,
            {name: stream.map(lambda tensor: move(tensor, device)) for name, stream in self.others.items()},
        )


def given_stream(conditionings: Sequence[Conditioning]) -> str | None:
    """The latent stream that the samples' task gives whole, if there is one."""
    task = TASKS.get(conditionings[0].task)
    return task.given if task else None


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a tensor to a device without making the host wait."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")
