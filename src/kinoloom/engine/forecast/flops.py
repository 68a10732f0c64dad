"""The FLOPs that a step needs, with no recomputation, which is what MFU counts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload


class FlopCounter:
    """Counts samples' FLOPs. They are a quadratic in a sample's tokens, so three traces serve every bucket."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def of(self, samples: Sequence[Sample]) -> float:
        patch = self.workload.family.geometry.patch
        return sum(float(self._curve(sample.latents[:, 0].numel() / patch**2)) for sample in samples)

    @cached_property
    def _curve(self) -> np.polynomial.Polynomial:
        span = self.workload.family.geometry.temporal
        cases = [replace(self.workload, frames=1 + span * later) for later in (1, 2, 3)]
        flops = [float(trace(case, torch.float32, "none").flops) for case in cases]
        return np.polynomial.Polynomial.fit([case.tokens for case in cases], flops, 2)
