"""The loss."""

import torch
from torch import Tensor

from kinoloom.core import flow
from kinoloom.families.batch import Batch
from kinoloom.families.network import Network


def sample_losses(network: Network, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Each sample's mean squared error in velocity, [B], over the latents that its masks leave."""
    noisy = flow.add_noise(batch.latents, batch.noise, batch.sigma.view(-1, 1, 1, 1, 1, 1))
    with torch.autocast(noisy.device.type, dtype, enabled=dtype != torch.float32):
        predicted = network(noisy, batch.sigma, batch.conditionings)
    errors = (predicted.float() - flow.velocity(batch.latents, batch.noise)).square()
    masks = [
        mask
        for mask in (batch.loss_mask, network.inject_clean_frames(noisy, batch.conditionings)[1])
        if mask is not None
    ]
    if not masks:
        return errors.flatten(1).mean(1)
    mask = (masks[0] * masks[1] if len(masks) == 2 else masks[0]).expand_as(errors)
    return (errors * mask).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp(min=1e-6)
