"""A run's largest samples, made up without reading a clip or loading an encoder."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from kinoloom.core.geometry import Size
from kinoloom.core.routing import Routing
from kinoloom.core.tasks import AUDIO, TASKS
from kinoloom.data.corpus.corpus import Pool
from kinoloom.data.plan.draws import Draws
from kinoloom.data.settings.rigs import views
from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.sampling.shape import Shape
from kinoloom.engine.training.objectives import open_objective
from kinoloom.engine.training.objectives.base import Objective
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.engine.training.preservation import Preservation
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.base import TEXT, Family
from kinoloom.families.batch import LatentStream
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
    audio_fps: float | None = None
    """The frame rate, which gives the length of the sample's sound. None if it has no sound."""
    routing: Routing | None = None

    @classmethod
    def of(cls, draws: Draws, family: Family, lora: LoraSettings | None, objective: Objective) -> "Workload":
        tasks = frozenset(pool.task for pool in draws.plan.pools)

        def largest(pool: Pool) -> Workload:
            source = draws.sources[pool.source]
            video = cls(family, lora, tasks, *pool.windows.shapes[-1], views(source.settings), objective)
            if not source.settings.audio:
                return video
            (window,) = pool.windows.at(np.array([len(pool.windows) - 1]))
            return replace(video, audio_fps=float(source.checks.rate(source.index[window.row])))

        step = max(map(largest, draws.plan.pools), key=lambda workload: workload.tokens + workload.audio_tokens)
        return replace(step, preserves=draws.preserves)

    def generating(self, shape: Shape) -> "Workload":
        """The workload of one denoising step of videos of a shape."""
        audio = self.family.geometry.audio
        fps = float(shape.fps) if audio and audio.accompanies(shape.frames, asked=shape.audio) else None
        views = len(shape.view_ids)
        return replace(self, size=shape.size, frames=shape.frames, views=views, objective=ONE_FORWARD, audio_fps=fps)

    @property
    def preservation(self) -> "Workload":
        """The workload of output preservation's pass alone."""
        return replace(self, objective=_PRESERVATION, preserves=False)

    @property
    def tokens(self) -> int:
        return self.views * self.family.geometry.tokens(self.size, self.frames)

    @property
    def audio_tokens(self) -> int:
        audio = self.family.geometry.audio
        return audio.tokens(self.frames, self.audio_fps) if audio and self.audio_fps else 0

    @property
    def pixel_bytes(self) -> int:
        return 3 * self.views * self.frames * self.size[0] * self.size[1]

    def __str__(self) -> str:
        cameras = f" in {self.views} views" if self.views > 1 else ""
        sound = f" and {self.audio_tokens:,} of sound" if self.audio_tokens else ""
        return f"{self.size[0]}×{self.size[1]}×{self.frames}{cameras}, {self.tokens:,} tokens{sound}"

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
        kinds = {condition.kind for task in self.tasks for condition in TASKS[task].conditions}
        conditioning = replace(
            conditioning,
            embeddings=(embeddings,) * self.views,
            conditions=tuple(condition for condition in conditioning.conditions if condition.kind in kinds),
            view_ids=tuple(range(self.views)),
        )
        sigma, untriggered = sum(family.experts[0]) / 2, conditioning if self.preserves else None
        sample = Sample("", latents, noise(*latents.shape), sigma, conditioning, None, untriggered=untriggered)
        if not (geometry.audio and self.audio_tokens):
            return sample
        shape = 1, geometry.audio.latent_channels, self.audio_tokens
        return replace(sample, others={AUDIO: LatentStream(noise(*shape), noise(*shape), torch.tensor([sigma]))})
