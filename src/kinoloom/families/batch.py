"""Encoded samples, as a network takes them. B is samples, V views, C channels and F, H, W the latent grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kinoloom.core.geometry import Size
from kinoloom.core.tasks import Kind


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
class Batch:
    """Samples of one shape."""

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

    @property
    def told_sigma(self) -> Tensor:
        """The noise levels that the network is told, [B]."""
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
        )


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Send a tensor to a device without making the host wait."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")
