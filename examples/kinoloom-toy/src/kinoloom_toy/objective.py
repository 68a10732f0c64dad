"""The objective: flow matching, with a second loss on what changes from frame to frame."""

import torch

from kinoloom.plugin import Batch, Network, Objective, add_noise, velocity

MOTION_WEIGHT = 0.5


class FlowAndMotion(Objective):
    name = "flow_and_motion"

    def losses(self, network: Network, batch: Batch, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        noisy = add_noise(batch.latents, batch.noise, batch.sigma.view(-1, 1, 1, 1, 1, 1))
        error = self.predict(network, noisy, batch, dtype) - velocity(batch.latents, batch.noise)
        change = error.diff(dim=3, prepend=error[:, :, :, :1])
        return {
            "flow": self.masked_mean(error.square(), network, batch),
            "motion": MOTION_WEIGHT * self.masked_mean(change.square(), network, batch),
        }
