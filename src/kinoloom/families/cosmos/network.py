"""Cosmos's transformer, and the control branches that add to its blocks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import CosmosControlNetModel, CosmosTransformer3DModel
from torch import Tensor, nn

from kinoloom.core.errors import InputError
from kinoloom.families.attention import SelfAttention
from kinoloom.families.batch import Condition, Conditioning, move
from kinoloom.families.cosmos.checkpoints import HINT_BLOCK, view_channels
from kinoloom.families.cosmos.family import TEXT_TOKENS, TOP_NOISE, Cosmos, CosmosSettings
from kinoloom.families.cosmos.names import IMAGE_MATCHING, SHARED, reads_images
from kinoloom.families.cosmos.processors import AcrossViews, Layout, ToOwnCaption
from kinoloom.families.network import Network, all_free, inject_frames
from kinoloom.families.route import Selection

_PREDICT_CLEAN_SIGMA = 0.0001
"""The noise level that post-trained Predict is told clean frames have."""
_DIFFUSERS_CLEAN_SIGMA = 0.1
"""The noise level that diffusers' pipeline tells Transfer they have."""


@dataclass(frozen=True)
class _Common:
    """The inputs that every block takes beside its tokens."""

    text: Tensor
    image: Tensor | None
    time: Tensor
    modulation: Tensor
    angles: tuple[Tensor, Tensor]
    """The rotary embedding's cosines and sines for every token, each [V·F, P, width]."""

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.angles[0].shape[:2])

    def of(self, samples: Tensor) -> "_Common":
        image = self.image if self.image is None or self.image.ndim == 2 else self.image[samples]
        return _Common(self.text[samples], image, self.time[samples], self.modulation[samples], self.angles)

    def arguments(self, seen: Selection) -> tuple[Any, ...]:
        """The arguments of a block that sees these tokens."""
        cos, sin = (seen.take(each, 0).flatten(0, 1) for each in self.angles)
        attention = SelfAttention(seen.sequence, (seen.tokens,) * seen.grid[0])
        return (self.text, self.image), self.time, self.modulation, Layout(attention, (cos, sin))


class CosmosNetwork(Network):
    """Cosmos's network, which reads the embeddings `text` and `image`. It takes zeros for one that a view lacks.

    A branch such as `controlnet_depth` serves that control, and `controlnet` the rest.
    """

    routes_tokens = True
    blocks_take_every_sample = False  # a control branch runs only on those that have its control

    controlnet: Any

    def __init__(self, base: dict[str, Any], branches: Mapping[str, dict[str, Any]], settings: CosmosSettings) -> None:
        super().__init__()
        self.settings, self.cameras, self.trains = settings, settings.camera_count, settings.trains
        self.transformer: Any = CosmosTransformer3DModel.from_config(base)
        if self.cameras:
            self.transformer.view_embeddings = nn.Embedding(self.cameras, view_channels(base))
        for name, config in branches.items():
            branch: Any = CosmosControlNetModel.from_config({key: config[key] for key in config if key != HINT_BLOCK})
            width = config["model_channels"]
            layers = [layer for _ in range(config.get(HINT_BLOCK, 0)) for layer in (nn.Linear(width, width), nn.SiLU())]
            branch.add_module(HINT_BLOCK, nn.Sequential(*layers))
            for copy in SHARED:
                setattr(branch, copy, None)
            for block in branch.control_blocks:  # a linear layer gives a view, and sharding warns of such outputs
                block.after_proj.register_forward_hook(lambda _, __, hint: hint.clone())
            self.add_module(name, branch)
        for block in self.blocks():
            block.attn1.set_processor(AcrossViews())
            block.attn2.set_processor(ToOwnCaption())
            for attention in (block.attn1, block.attn2):
                attention.norm_q.eps = attention.norm_k.eps = settings.qk_norm_epsilon

    @property
    def branches(self) -> list[Any]:
        return [child for child in self.children() if child is not self.transformer]

    def blocks(self) -> list[Any]:
        controls = [block for branch in self.branches for block in branch.control_blocks]
        return [*controls, *self.transformer.transformer_blocks]

    def frozen_modules(self, tasks: Collection[str]) -> list[nn.Module]:
        if self.trains == "controlnet" and "control" not in tasks:
            raise InputError('model.trains is "controlnet", but no source has the control task; add it to one.')
        frozen, base = [], [self.transformer]
        if self.settings.image_context == "trained":
            base = [
                module
                for name, module in self.transformer.named_modules()
                if not reads_images(name) and not any(module.children())
            ]
        elif self.transformer.config.img_context_dim_in:
            frozen = [getattr(block.attn2, name) for block in self.blocks() for name in IMAGE_MATCHING]
            frozen.append(self.transformer.img_context_proj)
        if self.trains == "base" or "control" not in tasks:
            return frozen + self.branches
        return frozen if self.trains == "both" else frozen + base

    def inject_clean_frames(self, latents: Tensor, conditionings: Sequence[Conditioning]) -> tuple[Tensor, Tensor]:
        injected, free = inject_frames(latents, conditionings)
        return injected, all_free(latents) if free is None else free

    def finish(self, latents: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """Restore the conditioning frames.

        diffusers' pipeline starts just below pure noise, and so leaves a trace of it in them.
        """
        restored = super().finish(latents, conditionings)
        as_diffusers = self.settings.clean_frame_sigma == "diffusers"
        return restored.lerp(latents, 1 / (1 + TOP_NOISE)) if as_diffusers else restored

    def forward(self, noisy: Tensor, sigma: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        model = self.transformer
        noisy, free = self.inject_clean_frames(noisy, conditionings)
        extra_channels = self._extra_channels(free, noisy, conditionings)
        video = self._embed(model.patch_embed, noisy, extra_channels)
        common = self._common(noisy, sigma, free, conditionings)
        route = self.route(common.arguments, len(model.transformer_blocks), common.grid, noisy.device)

        hints: dict[int, list[Tensor]] = {}
        for branch in self.branches:
            every = model.config.controlnet_block_every_n or model.config.num_layers // len(branch.control_blocks)
            for index, hint in enumerate(self._hints(branch, noisy, video, extra_channels, common, conditionings)):
                hints.setdefault(index * every, []).append(hint)
        for index, block in enumerate(model.transformer_blocks):
            video, arguments = route.enter(index, video)
            video = sum((route.narrow(index, hint) for hint in hints.pop(index, ())), block(video, *arguments))
        patches = model.proj_out(model.norm_out(video, common.time, common.modulation))
        return self._unpatch(patches, noisy.shape) * free

    def _extra_channels(self, free: Tensor, noisy: Tensor, conditionings: Sequence[Conditioning]) -> Tensor:
        """The channels after the latents: a mask of the conditioning frames, one of the padding, and the camera."""
        extra_channels = [1 - free, move(_padding_mask(conditionings, noisy.shape), noisy.device)]
        if self.cameras:
            ids = move(torch.tensor([conditioning.view_ids for conditioning in conditionings]), noisy.device)
            extra_channels.append(self.transformer.view_embeddings(ids)[..., None, None, None])
        return torch.cat([each.expand(-1, -1, -1, *noisy.shape[3:]) for each in extra_channels], dim=2)

    def _embed(self, embedder: nn.Module, latents: Tensor, extra_channels: Tensor) -> Tensor:
        """This rank's tokens, [B, V·F, P, width], with the views one after another in time."""
        stacked = torch.cat([latents, extra_channels], dim=2).transpose(1, 2).flatten(2, 3)
        return self.sequence.take(embedder(stacked).flatten(2, 3), 2).contiguous()

    def _common(self, noisy: Tensor, sigma: Tensor, free: Tensor, conditionings: Sequence[Conditioning]) -> _Common:
        model, (samples, views, _, frames, *_) = self.transformer, noisy.shape
        clean = torch.stack([self._clean_sigma(*each) for each in zip(sigma, conditionings, strict=True)])
        levels = torch.where(free.flatten(1) > 0, sigma[:, None], clean[:, None]).flatten()
        modulation, time = (x.unflatten(0, (samples, -1, 1)) for x in model.time_embed(levels, levels))
        blank = sigma.new_zeros(1, model.config.crossattn_proj_in_channels).expand(TEXT_TOKENS, -1)
        text = model.crossattn_proj(_stacked(conditionings, "text", blank)).unflatten(0, (samples, views))
        image = self._image_context(conditionings, sigma.device)
        # The rotary angles start again in each view.
        cos, sin = (x.unflatten(0, (frames, -1)).repeat(views, 1, 1) for x in model.rope(noisy[:, 0]))
        return _Common(text, image, time, modulation, (cos, sin))

    def _clean_sigma(self, sigma: Tensor, conditioning: Conditioning) -> Tensor:
        """The noise level that a sample's clean frames are said to have. Only Transfer's base has an image context."""
        rule = self.settings.clean_frame_sigma
        transfer = self.transformer.config.img_context_dim_in or self.settings.image_context == "off"
        if rule == "sample" or (rule == "auto" and (transfer or self.cameras or conditioning.task == "control")):
            return sigma
        return torch.full_like(sigma, _DIFFUSERS_CLEAN_SIGMA if transfer else _PREDICT_CLEAN_SIGMA)

    def _image_context(self, conditionings: Sequence[Conditioning], device: torch.device) -> Tensor | None:
        """The image tokens, as `ToOwnCaption` takes them. Layers that train are run even where all are blank."""
        if not (width := self.transformer.config.img_context_dim_in):
            return None
        tokens = torch.zeros(1, width, device=device)
        given = any("image" in view for conditioning in conditionings for view in conditioning.embeddings)
        if given or self.settings.image_context == "trained":
            tokens = _stacked(conditionings, "image", tokens).unflatten(0, (len(conditionings), -1))
        return self.transformer.img_context_proj(tokens)

    def _hints(
        self,
        branch: Any,
        noisy: Tensor,
        video: Tensor,
        extra_channels: Tensor,
        common: _Common,
        conditionings: Sequence[Conditioning],
    ) -> list[Tensor]:
        """What each of a branch's blocks adds to the base. All its controls, if any, go through as one batch."""
        rows = [
            (sample, latents, weight)
            for sample, conditioning in enumerate(conditionings)
            for latents, weight in self._passes(branch, conditioning, noisy[sample])
        ]
        samples = move(torch.tensor([sample for sample, _, _ in rows], dtype=torch.long), noisy.device)
        weights = [[weight * (sample == target) for sample, _, weight in rows] for target in range(len(conditionings))]
        shares = move(torch.tensor(weights), noisy.device)
        controls = torch.stack([latents for _, latents, _ in rows]) if rows else noisy[:0]
        if (spare := branch.config.in_channels - controls.shape[2] - extra_channels.shape[2]) < 0:
            raise InputError("model.control_channels names more controls than the branch has channels for; name fewer.")
        tokens = self._embed(branch.patch_embed, F.pad(controls, (0, 0, 0, 0, 0, 0, 0, spare)), extra_channels[samples])
        tokens = branch.input_hint_block(tokens)

        hints, base = [], video[samples]
        arguments = common.of(samples).arguments(Selection(self.sequence, common.grid))
        for block in branch.control_blocks:
            tokens, hint = block(tokens, *arguments, latents=base)
            hints.append(torch.tensordot(shares.to(hint.dtype), hint, dims=1))
        return hints

    def _passes(self, branch: Any, conditioning: Conditioning, like: Tensor) -> list[tuple[Tensor, float]]:
        """The latents and the weight of each pass that a sample makes through a branch."""
        controls = [
            (control, weight)
            for control, weight in _weighted_controls(conditioning)
            if branch is getattr(self, f"controlnet_{control.name}", self.controlnet)
        ]
        if not (names := self.settings.control_channels) or branch is not self.controlnet:
            return [(control.latents, weight) for control, weight in controls]
        given = {control.name: control.latents for control, _ in controls}
        if others := sorted(given.keys() - set(names)):
            raise InputError(f"model.control_channels has no place for the control {others[0]}; add it.")
        weight = max((control.weight for control, _ in controls), default=1.0)
        return [(torch.cat([given.get(name, torch.zeros_like(like)) for name in names], dim=1), weight)]

    def _unpatch(self, patches: Tensor, shape: torch.Size) -> Tensor:
        samples, views, channels, frames, height, width = shape
        _, tall, wide = self.transformer.config.patch_size
        whole = self.sequence.join(patches.flatten(0, 1), height // tall * (width // wide))
        grid = whole.reshape(samples, views, frames, height // tall, width // wide, tall, wide, channels)
        return grid.permute(0, 1, 7, 2, 3, 5, 4, 6).reshape(shape)


def _stacked(conditionings: Sequence[Conditioning], name: str, blank: Tensor) -> Tensor:
    """Every view's embedding `name`, [B·V, tokens, width], with zeros where it lacks one, or `blank` where all do."""
    views = [view for conditioning in conditionings for view in conditioning.embeddings]
    like = next((view[name] for view in views if name in view), blank)
    return torch.stack([view.get(name, like.new_zeros(()).expand_as(like)) for view in views]).float()


def _padding_mask(conditionings: Sequence[Conditioning], shape: torch.Size) -> Tensor:
    """A mask, [B, V, 1, 1, H, W], that is 1 on each latent whose first pixel is padding."""
    samples, views, _, _, height, width = shape
    mask, step = torch.zeros(samples, views, 1, 1, height, width), Cosmos.geometry.spatial

    def inside(latents: int, pixels: int) -> slice:
        gap = (latents * step - pixels) // 2
        return slice(math.ceil(gap / step), math.ceil((gap + pixels) / step))

    for sample, conditioning in enumerate(conditionings):
        for view, (wide, tall) in enumerate(conditioning.pictures):
            mask[sample, view] = 1
            mask[sample, view, :, :, inside(height, tall), inside(width, wide)] = 0
    return mask


def _weighted_controls(conditioning: Conditioning) -> list[tuple[Condition, float]]:
    """The controls with their weights.

    As in NVIDIA's sampler, several weights are scaled down to a sum of at most 1.
    """
    controls = [each for each in conditioning.conditions if each.kind == "aligned" and each.weight]
    total = max(sum(each.weight for each in controls), 1) if len(controls) > 1 else 1
    return [(each, each.weight / total) for each in controls]
