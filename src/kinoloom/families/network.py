"""The trainable part of a family."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from kinoloom.families.attention import SequenceGroup
from kinoloom.families.batch import Context


class Network(nn.Module, ABC):
    """diffusers' modules under their pipeline's names, such as `transformer`, run by a block loop of our own.

    Sharding needs every rank to call the same blocks and to use every trainable weight, whatever its samples hold.
    So a module whose input is absent is run on an input of length zero.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sequence = SequenceGroup()

    @abstractmethod
    def forward(self, noisy: Tensor, sigma: Tensor, contexts: Sequence[Context]) -> Tensor:
        """Predict noise − clean from `noisy` [B, V, C, F, H, W] at the float32 noise levels `sigma` [B].

        Training and sampling both call this, under autocast. Every rank of `sequence` passes the same
        arguments and gets the whole result.
        """

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated modules, each called once in a pass. They are checkpointed, compiled and sharded."""

    def idle(self, tasks: Collection[str]) -> list[nn.Module]:
        """Modules that can get no gradient in a run of these tasks, or should not train. They are frozen."""
        return []

    def pin(self, latents: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor | None]:
        """For a model that takes given frames inside its sample: `latents` with them written in, and a mask.

        The mask, [B, V, 1, F, 1, 1], is 0 on those frames, which the loss leaves out, and 1 on the rest.
        """
        return latents, None

    def finish(self, latents: Tensor, contexts: Sequence[Context]) -> Tensor:
        """Sampled latents, made ready to decode."""
        return self.pin(latents, contexts)[0]


def pin_frames(latents: Tensor, contexts: Sequence[Context]) -> tuple[Tensor, Tensor | None]:
    """`Network.pin`, for a model that takes all its given frames inside its sample."""
    givens = [(sample, each) for sample, context in enumerate(contexts) for each in context.conditions]
    if not (frames := [(sample, each) for sample, each in givens if each.kind == "frames"]):
        return latents, None
    pinned, free = latents.clone(), all_free(latents)
    for sample, given in frames:
        span = slice(given.at, given.at + given.latents.shape[2])
        pinned[sample, :, :, span], free[sample, :, :, span] = given.latents, 0
    return pinned, free


def all_free(latents: Tensor) -> Tensor:
    """The mask of samples in which no frame is given."""
    return latents.new_ones(*latents.shape[:2], 1, latents.shape[3], 1, 1)
