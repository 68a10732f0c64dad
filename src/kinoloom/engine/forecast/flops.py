"""The FLOPs that a step needs, with no recomputation, which is what MFU counts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.training.preservation import untriggered


class FlopCounter:
    """Counts samples' FLOPs. They are a quadratic in a sample's tokens, so three traces serve every bucket."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self._curve = workload, cache(_fit_curve)

    def of(self, samples: Sequence[Sample]) -> float:
        patch, preservation = self.workload.family.geometry.patch, self.workload.preservation
        passes = [(self.workload, each) for each in samples] + [(preservation, each) for each in untriggered(samples)]
        return sum(float(self._curve(workload)(sample.latents[:, 0].numel() / patch**2)) for workload, sample in passes)


def _fit_curve(workload: Workload) -> np.polynomial.Polynomial:
    span = workload.family.geometry.temporal
    cases = [replace(workload, frames=1 + span * later) for later in (1, 2, 3)]
    flops = [float(trace(case, torch.float32, "none").flops) for case in cases]
    return np.polynomial.Polynomial.fit([case.tokens for case in cases], flops, 2)
