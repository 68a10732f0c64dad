"""The trainable part of a family."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.core.routing import Routing
from kinoloom.core.tasks import VIDEO
from kinoloom.families.attention import SequenceGroup
from kinoloom.families.batch import Conditioning, move
from kinoloom.families.route import Inputs, Route, Selection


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
    sparse_attention = False
    """Whether its blocks use a `Kernel` that is compiled by itself, and so divides their graphs."""
    routes_tokens = False
    """Whether its block loop follows `route`, so that it can train with token routing."""
    experts: Sequence[str] = ()
    """The names of modules of one architecture, of which a forward pass runs one."""
    blocks_take_every_sample = True
    """Whether the input of each linear layer in a block has all of a batch's samples, in order, on its first axis."""
    shared_layers: Sequence[Sequence[str]] = ()
    """Groups of the experts' linear layers, by name, that have one LoRA between them. Adding a LoRA sets them."""
    exported_together: Sequence[Sequence[str]] = ()
    """Groups of linear layers, by name, that ComfyUI has as one. Their LoKrs share a factor, and so make one LoKr."""

    def __init__(self) -> None:
        super().__init__()
        self.sequence = SequenceGroup()
        self.routing: Routing | None = None

    @abstractmethod
    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """Predict noise − clean from `noisy` [B, V, C, F, H, W] at the float32 noise levels `sigma` [B].

        Training and sampling both call this, under autocast. Every rank of `sequence` passes the same
        arguments and gets the whole result.
        """

    def velocities(
        self, noisy: Mapping[str, Tensor], sigma: Mapping[str, Tensor], conditionings: Sequence[Conditioning]
    ) -> dict[str, Tensor]:
        """The network's prediction for each latent stream, by name. Only a `JointNetwork` has more than video."""
        return {VIDEO: self(noisy[VIDEO], sigma[VIDEO], conditionings)}

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated modules, each called once in a forward pass. They are checkpointed, compiled and sharded."""

    def use_routing(self, routing: Routing | None) -> None:
        """Route tokens so in the training passes that follow."""
        if routing and not self.routes_tokens:
            raise InputError("This model cannot route tokens; leave out train.token_routing.")
        self.routing = routing

    def route(
        self,
        inputs_for: Callable[[Selection], Inputs],
        depth: int,
        grid: tuple[int, ...],
        device: torch.device,
        *,
        together: int = 1,
        spared: int = 0,
    ) -> Route[Inputs]:
        """The route of a `grid` of tokens through `depth` blocks. `Routing.kept` explains the options."""
        every = Selection(self.sequence, grid)
        if not (self.routing and self.training):
            return Route(inputs_for, every, every, range(0))
        rows, length = math.prod(grid[:-1]), grid[-1]
        places = torch.from_numpy(self.routing.kept(rows, length, together=together, spared=spared))
        kept = move((places + length * torch.arange(rows)[:, None]).flatten(), device)
        return Route(inputs_for, every, Selection(self.sequence, grid, kept), self.routing.blocks(depth))

    def keep_less(self, lean: bool) -> None:
        """If `lean`, have each block keep less for its backward pass, and recompute more. It is so when offloading."""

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


class JointNetwork(Network):
    """A network that denoises several latent streams together, such as video and its sound."""

    @abstractmethod
    def forward_streams(
        self,
        noisy: Mapping[str, Tensor],
        sigma: Mapping[str, Tensor],
        conditionings: Sequence[Conditioning],
        **options: Any,
    ) -> dict[str, Tensor]:
        """Predict noise − clean for each of `noisy`: video [B, V, C, F, H, W] and audio [B, C, T], each at its `sigma`.

        A stream that is given is clean, at a sigma of 0. Audio may be missing, or have no tokens where the clips have
        no track; every trainable weight must still reach the video's prediction. `options` come from `Family.guide`.
        """

    def forward(self, noisy: Any, sigma: Any, conditionings: Sequence[Conditioning], **options: Any) -> Any:
        """`forward_streams`, behind the hooks that FSDP puts on a module's call. A lone tensor is video."""
        if isinstance(noisy, Tensor):
            return self.forward_streams({VIDEO: noisy}, {VIDEO: sigma}, conditionings, **options)[VIDEO]
        return self.forward_streams(noisy, sigma, conditionings, **options)

    def velocities(
        self,
        noisy: Mapping[str, Tensor],
        sigma: Mapping[str, Tensor],
        conditionings: Sequence[Conditioning],
        **options: Any,
    ) -> dict[str, Tensor]:
        return self(dict(noisy), dict(sigma), conditionings, **options)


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
