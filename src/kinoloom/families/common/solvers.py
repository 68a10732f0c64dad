"""diffusers' schedulers as solvers, for the families whose pipelines do not use plain Euler steps."""

from typing import TYPE_CHECKING, Any

from kinoloom.core.flow import shifted

if TYPE_CHECKING:
    from torch import Tensor


class Scheduled:
    """A `Solver` for one sample, made from a scheduler that takes velocities.

    Below a `start` of 1 it keeps all its steps, which are squeezed as `Euler.spaced` squeezes them under `shift`.
    """

    def __init__(self, scheduler: Any, steps: int, start: float = 1.0, shift: float = 1.0) -> None:
        self.scheduler = scheduler
        scheduler.set_timesteps(steps)
        scheduler.set_begin_index(0)  # or it looks its place up by timestep, and rounded ones can repeat
        if start < 1:
            top = shifted(start, 1 / shift)
            levels = [shifted(top * shifted(sigma, 1 / shift), shift) for sigma in scheduler.sigmas.tolist()]
            scheduler.sigmas = scheduler.sigmas.new_tensor(levels)
            self.sigmas = levels[:-1]
        else:  # pipelines show the network the scheduler's timesteps, which UniPC rounds down
            self.sigmas = [step / scheduler.config.num_train_timesteps for step in scheduler.timesteps.tolist()]

    def step(self, index: int, x: "Tensor", velocity: "Tensor") -> "Tensor":
        return self.scheduler.step(velocity, self.scheduler.timesteps[index], x).prev_sample


def unipc(steps: int, shift: float, start: float = 1.0, **options: Any) -> Scheduled:
    """UniPC for flow matching, with any further `options` of diffusers' class."""
    from diffusers import UniPCMultistepScheduler

    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    return Scheduled(UniPCMultistepScheduler.from_config(flow | options), steps, start, shift)
