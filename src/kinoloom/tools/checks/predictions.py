"""Checks that a network's weights loaded correctly, by its training loss on the user's clips.

Weights that are misnamed, misplaced or misscaled load without an error, and show only here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from kinoloom.data.plan.draws import Draw
from kinoloom.engine.cache.cache import Cache, collate
from kinoloom.engine.cache.fetch import fetch
from kinoloom.engine.training.objectives.base import Objective, total_loss
from kinoloom.families.batch import Conditioning
from kinoloom.families.network import JointNetwork, Network
from kinoloom.tools.checks.examples import Case
from kinoloom.tools.checks.findings import Verdict

MOST_LOSS_SHARE = 0.4
"""The highest loss that passes, as a share of an untrained network's."""
LEAST_GAIN, LEAST_GAIN_WITH_INPUTS = 0.005, 0.001
"""The share by which a wrong caption must raise the loss. Conditions leave a caption little to add."""

_SIGMA_FRACTIONS = (0.6, 0.95)
"""The noise levels to measure at, as fractions of each expert's range."""
_CAPTION_SIGMA_FRACTION = 0.99
"""Captions are compared at this fraction of the highest noise level, where little of the clip is left to see."""


class _Untrained(JointNetwork):
    """Predicts zero, as a diffusion transformer does before its first step. Random weights do worse."""

    def __init__(self, like: Network) -> None:
        super().__init__()
        self.like = like

    def forward_streams(self, noisy: Mapping[str, Tensor], *inputs: Any, **options: Any) -> dict[str, Tensor]:
        return {name: torch.zeros_like(each) for name, each in noisy.items()}

    def blocks(self) -> list[nn.Module]:
        return []

    def inject_clean_frames(
        self, latents: Tensor, conditionings: Sequence[Conditioning]
    ) -> tuple[Tensor, Tensor | None]:
        return self.like.inject_clean_frames(latents, conditionings)


@dataclass(frozen=True)
class Predictions:
    """The checks of a loaded network, on cases whose inputs are all in the cache."""

    network: Network
    objective: Objective
    cache: Cache
    cases: Sequence[Case]
    device: torch.device
    dtype: torch.dtype

    def check_loss(self) -> Verdict:
        """Check that at each noise level, and so in each expert, the loss is far below an untrained network's."""
        sigmas = sorted(
            low + (high - low) * fraction for low, high in self.cache.family.experts for fraction in _SIGMA_FRACTIONS
        )
        draws, untrained = [case.right for case in self.cases], _Untrained(self.network)
        shares = {
            sigma: self._loss(self.network, draws, sigma) / self._loss(untrained, draws, sigma) for sigma in sigmas
        }
        levels = ", ".join(f"{share:.0%} at σ {sigma:.2f}" for sigma, share in shares.items())
        detail = f"the loss is {levels} of an untrained network's (at most {MOST_LOSS_SHARE:.0%})"
        figures = {f"{sigma:.3f}": share for sigma, share in shares.items()}
        if all(share <= MOST_LOSS_SHARE for share in shares.values()):
            return Verdict("passed", detail, figures)
        remedy = "check that the transformer's file is whole and for this model, and that the VAE is its own"
        return Verdict("failed", f"{detail}; {remedy}.", figures)

    def check_caption(self) -> Verdict:
        """Check that with the same clip and noise, a wrong caption gives a higher loss than the right one."""
        if not (cases := [case for case in self.cases if case.wrong]):
            return Verdict("skipped", "the clips have no captions")
        sigma = _CAPTION_SIGMA_FRACTION * max(high for _, high in self.cache.family.experts)
        least = LEAST_GAIN_WITH_INPUTS if any(case.whole.spec.conditions for case in cases) else LEAST_GAIN
        right = self._loss(self.network, [case.right for case in cases], sigma)
        gain = fmean(self._loss(self.network, case.wrong, sigma) for case in cases) / right - 1
        detail = f"a wrong caption changes the loss by {gain:+.1%} (at least {least:+.1%})"
        if gain >= least:
            return Verdict("passed", detail, {"gain": gain})
        remedy = "check that model.text_encoder is this model's own, and that the captions describe their clips"
        return Verdict("failed", f"{detail}; {remedy}.", {"gain": gain})

    @torch.no_grad()
    def _loss(self, network: Network, draws: Sequence[Draw], sigma: float) -> float:
        cache = self.cache
        samples = (cache.sample(replace(draw, sigma=sigma), fetch(draw, cache.keys, cache.store)) for draw in draws)
        batches = (collate([each]).to(self.device) for each in samples)
        return fmean(float(total_loss(self.objective(network, batch, self.dtype))) for batch in batches)
