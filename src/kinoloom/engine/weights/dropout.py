"""A LoRA's dropout, drawn for each sample so that it does not depend on ranks or micro-batches."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.core import rng
from kinoloom.families.batch import move


class SampleDropout(nn.Module):
    """Drops the same features from all of a sample's tokens, as only a family knows which of those a rank holds.

    A layer that is not `by_sample` may see only some samples, or all joined end to end, so a step's share one mask.
    """

    def __init__(self, share: float, width: int, *, by_sample: bool, rescales: bool = True) -> None:
        super().__init__()
        self.share, self.width, self.by_sample = share, width, by_sample
        self.gain = 1 / (1 - share) if rescales else 1.0
        self.kept: Tensor | None = None
        """[samples, width], from `draw_dropout`. A forecast draws none, and gets torch's own dropout."""

    def forward(self, x: Tensor) -> Tensor:
        if self.kept is None or not self.training:
            return F.dropout(x, self.share, self.training)
        gains = (self.kept * self.gain).to(x.dtype).repeat_interleave(len(x) // len(self.kept), dim=0)
        return x * gains.view(len(x), *[1] * (x.ndim - 2), self.width)


def draw_dropout(network: nn.Module, seed: int, step: int, slots: Sequence[int], device: torch.device) -> None:
    """Draw the masks of a micro-batch. They serve its forward pass, and the recomputation in its backward pass."""
    every = [module for module in network.modules() if isinstance(module, SampleDropout)]
    for by_sample, owners in ((True, slots), (False, [-1])):
        if layers := [layer for layer in every if layer.by_sample == by_sample]:
            widths = [layer.width for layer in layers]
            chances = [rng.generator(seed, step, slot, "dropout").random(sum(widths), np.float32) for slot in owners]
            shares = np.repeat(np.array([layer.share for layer in layers], np.float32), widths)
            kept = move(torch.from_numpy(np.stack(chances) >= shares), device)
            for layer, own in zip(layers, kept.split(widths, dim=1), strict=True):
                layer.kept = own.contiguous()
