"""A run's largest samples, made up without reading a clip or loading an encoder."""

import math
from dataclasses import dataclass, replace

import torch

from kinoloom.core.geometry import Size
from kinoloom.core.tasks import TASKS
from kinoloom.data.plan.draws import Draws
from kinoloom.data.settings.rigs import views
from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.training.objectives import open_objective
from kinoloom.engine.training.objectives.base import Objective
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.engine.training.preservation import Preservation
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.base import TEXT, Family
from kinoloom.families.network import Network

ONE_FORWARD = open_objective(FlowMatching.name)
"""An objective that runs the network once, and so stands for a denoising step of sampling."""
_PRESERVATION = Preservation()
_MOST_TEXT_TOKENS = 512


@dataclass(frozen=True)
class Workload:
    """A model, how it is trained, and the shape of one sample."""

    family: Family
    lora: LoraSettings | None
    tasks: frozenset[str]
    size: Size
    frames: int
    views: int = 1
    objective: Objective = ONE_FORWARD
    preserves: bool = False
    """Whether each micro-batch has a second pass, for output preservation."""

    @classmethod
    def of(cls, draws: Draws, family: Family, lora: LoraSettings | None, objective: Objective) -> "Workload":
        tasks = frozenset(pool.task for pool in draws.plan.pools)
        each = (
            cls(family, lora, tasks, *pool.windows.shapes[-1], views(draws.sources[pool.source].settings), objective)
            for pool in draws.plan.pools
        )
        return replace(max(each, key=lambda workload: workload.tokens), preserves=draws.preserves)

    @property
    def preservation(self) -> "Workload":
        """The workload of output preservation's pass alone."""
        return replace(self, objective=_PRESERVATION, preserves=False)

    @property
    def tokens(self) -> int:
        return self.views * self.family.geometry.tokens(self.size, self.frames)

    @property
    def pixel_bytes(self) -> int:
        return 3 * self.views * self.frames * self.size[0] * self.size[1]

    def __str__(self) -> str:
        cameras = f" in {self.views} views" if self.views > 1 else ""
        return f"{self.size[0]}×{self.size[1]}×{self.frames}{cameras}, {self.tokens:,} tokens"

    def sample(self, network: Network) -> Sample:
        """A random sample of this shape, from a generator of its own. Its prompt has the family's usual length."""
        family, geometry, generator = self.family, self.family.geometry, torch.Generator().manual_seed(0)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator)

        width, height = geometry.latent_size(self.size)
        latents = noise(self.views, family.channels, geometry.latent_frames(self.frames), height, width)
        conditioning = family.probe(network, latents, noise)
        embeddings = dict(conditioning.embeddings[0])
        if TEXT in embeddings:
            width = embeddings[TEXT].shape[-1]
            embeddings[TEXT] = noise(min(math.ceil(family.prompt_bytes / 2 / width), _MOST_TEXT_TOKENS), width)
        conditioning = replace(
            conditioning,
            embeddings=(embeddings,) * self.views,
            conditions=conditioning.conditions if any(TASKS[task].conditions for task in self.tasks) else (),
            view_ids=tuple(range(self.views)),
        )
        sigma, untriggered = sum(family.experts[0]) / 2, conditioning if self.preserves else None
        return Sample("", latents, noise(*latents.shape), sigma, conditioning, None, untriggered=untriggered)
