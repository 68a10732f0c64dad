"""What a network is trained to minimise."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, ClassVar

from kinoloom.core.errors import InputError
from kinoloom.core.tasks import VIDEO

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kinoloom.families.batch import Batch
    from kinoloom.families.network import Network


class Objective(ABC):
    """Noises a batch and returns named losses. It holds no state, so that a resumed run takes the same steps."""

    name: ClassVar[str]
    """The value of `train.objective` that chooses it."""

    @abstractmethod
    def losses(self, network: "Network", batch: "Batch", dtype: "torch.dtype") -> "dict[str, Tensor]":
        """Each sample's losses by name, each [B] in float32 and already weighted. Their sum is trained.

        Return the same names for all batches that have the same streams, and one from `loss_name` for each stream.
        The memory forecast calls this on tensors that have shapes but no values, so do not branch on latents or
        predictions.
        """

    def __call__(self, network: "Network", batch: "Batch", dtype: "torch.dtype") -> "dict[str, Tensor]":
        """`losses`, checked: a loss that is already a mean over the batch would be weighted wrongly."""
        losses = self.losses(network, batch, dtype)
        shapes = {name: list(loss.shape) for name, loss in losses.items()}
        if not shapes or any(shape != [len(batch.sigma)] for shape in shapes.values()):
            raise InputError(
                f"The objective {self.name} returned losses of the shapes {shapes}; return at least one, each with "
                f"a value for every sample, of shape [{len(batch.sigma)}]."
            )
        if untrained := batch.others.keys() - {stream_of(name, batch.others) for name in losses}:
            raise InputError(
                f"The objective {self.name} has no loss for the {min(untrained)} stream; choose another "
                f"train.objective, or set {min(untrained)} = false in each [[data]] table."
            )
        return losses

    @staticmethod
    def predict(network: "Network", noisy: "Tensor", batch: "Batch", dtype: "torch.dtype") -> "Tensor":
        """The network's float32 output for `noisy` [B, V, C, F, H, W], computed under autocast to `dtype`."""
        import torch

        with torch.autocast(noisy.device.type, dtype, enabled=dtype != torch.float32):
            predicted = network(noisy, batch.told_sigma, batch.conditionings)
        return predicted.float()

    @staticmethod
    def predict_streams(
        network: "Network", noisy: "Mapping[str, Tensor]", batch: "Batch", dtype: "torch.dtype"
    ) -> "dict[str, Tensor]":
        """`predict`, for noisy latents of each of the batch's streams."""
        import torch

        sigma = {name: batch.told(stream) for name, stream in batch.streams.items()}
        with torch.autocast(batch.latents.device.type, dtype, enabled=dtype != torch.float32):
            predicted = network.velocities(noisy, sigma, batch.conditionings)
        return {name: each.float() for name, each in predicted.items()}

    @staticmethod
    def masked_mean(errors: "Tensor", network: "Network", batch: "Batch", stream: str = VIDEO) -> "Tensor":
        """Each sample's mean of a stream's `errors`, under its loss mask and without clean frames: [B].

        It is 0 for a stream that is given or empty, but still has a gradient, as FSDP needs one for every weight.
        """
        own = batch.streams[stream]
        if own.given or not errors.numel():
            return errors.flatten(1)[:, :0].sum(1)
        noised = network.inject_clean_frames(batch.latents, batch.conditionings)[1] if stream == VIDEO else None
        masks = [mask for mask in (own.loss_mask, noised) if mask is not None]
        if not masks:
            return errors.flatten(1).mean(1)
        mask = (masks[0] * masks[1] if len(masks) == 2 else masks[0]).expand_as(errors)
        if batch.averages_all:
            return (errors * mask).flatten(1).mean(1)
        return (errors * mask).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp(min=1e-6)


def loss_name(name: str, stream: str) -> str:
    """The name of a loss on one stream: `velocity` on the video, and `audio_velocity` on the sound."""
    return name if stream == VIDEO else f"{stream}_{name}"


def stream_of(loss: str, streams: "Iterable[str]") -> str:
    """The stream that a loss is named for, which undoes `loss_name`."""
    return next((stream for stream in streams if loss.startswith(f"{stream}_")), VIDEO)


def total_loss(losses: "Mapping[str, Tensor]") -> "Tensor":
    """Each sample's sum of its named losses, [B]."""
    return reduce(add, losses.values())
