"""The trainable part of a family."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from torch import Tensor, nn

from kinoloom.families.attention import SequenceGroup
from kinoloom.families.batch import Conditioning


class Network(nn.Module, ABC):
    """A denoising network, such as diffusers' modules run by a block loop of our own.

    Modules keep their pipeline's names, such as `transformer`. FSDP needs every rank to call the same blocks and to use
    every trainable weight, whatever its samples hold. So a module whose input is absent is run on an input of length
    zero.
    """

    fused_layers: Sequence[Sequence[str]] = ()
    """Groups of linear layers of one shape, by name, that train as the one matrix that their owner stores them in.

    Muon orthogonalizes a group's updates together, and a LoRA gives its layers the same A.
    """
    experts: Sequence[str] = ()
    """The names of modules of one architecture, of which a forward pass runs one."""
    shared_layers: Sequence[Sequence[str]] = ()
    """Groups of the experts' linear layers, by name, that have one LoRA between them. Adding a LoRA sets them."""
    exported_together: Sequence[Sequence[str]] = ()
    """Groups of linear layers, by name, that ComfyUI has as one. Their LoKrs share a factor, and so make one LoKr."""

    def __init__(self) -> None:
        super().__init__()
        self.sequence = SequenceGroup()

    @abstractmethod
    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """Predict noise − clean from `noisy` [B, V, C, F, H, W] at the float32 noise levels `sigma` [B].

        Training and sampling both call this, under autocast. Every rank of `sequence` passes the same
        arguments and gets the whole result.
        """

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated modules, each called once in a forward pass. They are checkpointed, compiled and sharded."""

    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        """Modules that can get no gradient in a run of these tasks, or should not train. They are frozen."""
        return []

    def inject_clean_frames(
        self, latents: Tensor, conditionings: Sequence[Conditioning]
    ) -> tuple[Tensor, Tensor | None]:
        """Write the conditioning frames into `latents` [B, V, C, F, H, W], if the model takes them there.

        Also returns a mask, [B, V, 1, F, 1, 1], that is 0 on those frames, which the loss leaves out, and 1 on the
        rest. It is None where no frame was written.
        """
        return latents, None

    def finish(self, latents: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """Make sampled latents [B, V, C, F, H, W] ready to decode."""
        return self.inject_clean_frames(latents, conditionings)[0]


def inject_frames(latents: Tensor, conditionings: Sequence[Conditioning]) -> tuple[Tensor, Tensor | None]:
    """`Network.inject_clean_frames`, for a model that takes all its conditioning frames inside its sample."""
    conditions = [
        (sample, each) for sample, conditioning in enumerate(conditionings) for each in conditioning.conditions
    ]
    if not (frames := [(sample, each) for sample, each in conditions if each.kind == "frames"]):
        return latents, None
    injected, free = latents.clone(), all_free(latents)
    for sample, condition in frames:
        span = slice(condition.at, condition.at + condition.latents.shape[2])
        injected[sample, :, :, span], free[sample, :, :, span] = condition.latents, 0
    return injected, free


def all_free(latents: Tensor) -> Tensor:
    """A mask of ones, [B, V, 1, F, 1, 1], for samples that have no conditioning frame."""
    return latents.new_ones(*latents.shape[:2], 1, latents.shape[3], 1, 1)
