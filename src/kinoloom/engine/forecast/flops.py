"""The FLOPs that a step needs, with no recomputation, which is what MFU counts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from kinoloom.core.routing import Routing
from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.training.preservation import untriggered


class FlopCounter:
    """Counts samples' FLOPs. They are a quadratic in a sample's tokens, so three traces serve every bucket."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self._curve = workload, cache(_fit_curve)

    def of(self, samples: Sequence[Sample], routing: Routing | None = None) -> float:
        patch, step = self.workload.family.geometry.patch, replace(self.workload, routing=routing)
        passes = [(step, each) for each in samples] + [(step.preservation, each) for each in untriggered(samples)]
        return sum(float(self._curve(workload)(sample.latents[:, 0].numel() / patch**2)) for workload, sample in passes)

    def of_shape(self, video: Workload, routing: Routing | None = None) -> float:
        """The FLOPs of one sample with a workload's shape."""
        step = replace(self.workload, routing=routing)
        passes = [step, step.preservation] if video.preserves else [step]
        return sum(float(self._curve(workload)(video.tokens)) for workload in passes)


def _fit_curve(workload: Workload) -> np.polynomial.Polynomial:
    """Fit over the workload's whole length: routed and audio tokens are rounded, which extrapolation would magnify."""
    span = workload.family.geometry.temporal
    most = max((workload.frames - 1) // span, 3)
    cases = [replace(workload, frames=1 + span * later) for later in (1, (1 + most) // 2, most)]
    flops = [float(trace(case, torch.float32, "none").flops) for case in cases]
    return np.polynomial.Polynomial.fit([case.tokens for case in cases], flops, 2)
