"""How LTX-2 is sampled: its two schedules of noise levels, and its guidance."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kinoloom.core.flow import Euler, shifted
from kinoloom.families.base import GuidanceStep, Tensors
from kinoloom.families.common.literals import diffusers_constant
from kinoloom.families.ltx2.configs import Version

if TYPE_CHECKING:
    from torch import Tensor

_CONSTANTS = "ltx2/utils.py"
_LOG_SHIFTS = {1024: 0.95, 4096: 2.05}
"""log(shift) at two numbers of tokens. It is linear in that number, beyond them too."""
_LAST_SIGMA = 0.1


def owner_defaults(version: Version, *, distilled: bool) -> dict[str, Any]:
    """The `[sampling]` table of a released model."""
    if distilled:
        return {"steps": len(diffusers_constant(_CONSTANTS, "DISTILLED_SIGMA_VALUES")), "guidance": 1.0}
    values = (
        {"steps": 40, "guidance": 4.0} if version == "2.0" else {"steps": 30, "guidance": 3.0, "audio_guidance": 7.0}
    )
    return values | {"negative_prompt": diffusers_constant(_CONSTANTS, "DEFAULT_NEGATIVE_PROMPT")}


def schedule(tokens: int, steps: int, shift: float, start: float) -> Euler:
    """Even steps under a shift that grows with the tokens, times `shift`, stretched to end at a tenth of `start`."""
    (few, low), (many, high) = _LOG_SHIFTS.items()
    log_shift = min(low + (high - low) * (tokens - few) / (many - few), 20)  # beyond which the levels round to one
    sigmas = Euler.spaced(steps, shift * math.exp(log_shift), start).sigmas
    if steps == 1:
        return Euler(sigmas)
    stretch = (1 - _LAST_SIGMA) * start / (sigmas[0] - sigmas[-1])
    return Euler([start - (sigmas[0] - sigma) * stretch for sigma in sigmas])


def distilled_schedule(steps: int, shift: float, start: float) -> Euler:
    """The levels that the distilled models learned. Another number of steps is spread along the same curve."""
    learned = [*diffusers_constant(_CONSTANTS, "DISTILLED_SIGMA_VALUES"), 0.0]
    levels = np.interp(np.arange(steps) * (len(learned) - 1) / steps, range(len(learned)), learned)
    return Euler([start * shifted(level, shift) for level in levels.tolist()])


@dataclass(frozen=True)
class Guidance:
    """The guidance beside classifier-free guidance. Each kind pushes away from one more pass of the network."""

    stg: float
    stg_blocks: tuple[int, ...]
    modality: float
    rescale: float

    def velocities(self, step: GuidanceStep) -> Tensors:
        plain = step.predict(denoised=True)
        guided = {name: plain[name] for name in step.scales}

        def push(weights: dict[str, float], **weakening: Any) -> None:
            if any(weights.values()):
                weak = step.predict(denoised=True, **weakening)
                for name, weight in weights.items():
                    guided[name] = guided[name] + weight * (plain[name] - weak[name])

        push({name: scale - 1 for name, scale in step.scales.items()}, negative=True)
        push(dict.fromkeys(guided, self.stg), skipped=self.stg_blocks)
        if len(step.noisy) > 1:
            push(dict.fromkeys(guided, self.modality - 1), isolated=True)
        return {name: (step.noisy[name] - self._rescaled(x, plain[name])) / step.sigma for name, x in guided.items()}

    def _rescaled(self, guided: "Tensor", plain: "Tensor") -> "Tensor":
        """Guided clean latents, moved toward the standard deviation of the unguided ones."""
        if not self.rescale:
            return guided
        axes = tuple(range(1, guided.ndim))
        return guided.lerp(guided * plain.std(axes, keepdim=True) / guided.std(axes, keepdim=True), self.rescale)
