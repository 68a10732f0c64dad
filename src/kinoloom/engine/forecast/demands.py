"""What a job's data asks of memory: its largest sample, the videos that it makes, and the pixels on their way."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from kinoloom.core import rng
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.windows.numbering import Windows
from kinoloom.engine.cache.fetch import example_requests, repeats
from kinoloom.engine.cache.fill import PASS_BYTES
from kinoloom.engine.cache.sizing import worth_filling
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.sampling.prompts import validation_requests
from kinoloom.engine.sampling.shape import Shape, commonest_shape, largest
from kinoloom.engine.training.objectives import open_objective
from kinoloom.families.base import AUDIO_CODEC, CODEC, TEXT, Family

_WINDOWS_TRIED = 2000


@dataclass(frozen=True)
class Demands:
    step: Workload
    """The largest bucket."""
    validation: Workload
    sample: Workload
    encoders: frozenset[str] = frozenset({CODEC, TEXT})
    live: frozenset[str] = frozenset()
    """The encoders that run beside the network, as the cache does not hold their results ahead of training."""
    decode_bytes: int = 0
    """The most bytes of pixels that a worker decodes from a clip at once."""
    decodes: int = 0
    """An upper bound on the number of such decodes."""
    inherits: bool = False
    """Whether training goes on from an earlier run, whose weights are merged into the model's."""

    @classmethod
    def of(cls, recipe: JobSettings, family: Family, data: Draws | Shape) -> "Demands":
        """The demands of a run that draws from `data`, or of generating videos of that shape."""
        if isinstance(data, Shape):
            tasks = frozenset(task for table in recipe.data for task, weight in table.tasks.items() if weight)
            video = Workload(family, recipe.lora, tasks, data.size, data.frames).generating(data)
            return cls(video, video, video)
        step = Workload.of(data, family, recipe.lora, open_objective(recipe.train.objective))
        usual = commonest_shape(data)
        asked = usual.but(size=recipe.validation.size, frames=recipe.validation.frames)
        asked = largest([asked.asked_by(request) for request in validation_requests(recipe.validation)] or [asked])
        encoders, random = _encoders(family, data)
        windows = sum(len(pool.windows) // pool.windows.settings.repeats for pool in data.plan.pools)
        mode, steps = recipe.cache.mode, recipe.train.in_steps(data.epoch_steps).steps
        ahead = mode == "ahead" or (mode == "auto" and worth_filling(windows, steps * recipe.train.batch))
        per_clip = max(_most_of_a_clip(pool.windows) for pool in data.plan.pools)
        forms = 2 if any(source.settings.flip for source in data.sources) else 1
        return cls(
            step,
            step.generating(asked),
            step.generating(usual),
            encoders,
            random if ahead else encoders,
            max(min(forms * per_clip * step.pixel_bytes, PASS_BYTES), step.pixel_bytes),
            windows * forms,
            Run.holding(recipe.model.path) is not None,
        )


def _encoders(family: Family, draws: Draws) -> tuple[frozenset[str], frozenset[str]]:
    """The encoders that training uses, and those among them whose inputs are random, and so never cached."""
    requests = []
    for pool in draws.plan.pools:
        (window,) = pool.windows.at(np.array([len(pool.windows) - 1]))
        example = draw_example(draws.sources[pool.source], window, pool.task, partial(rng.generator, 0))
        requests += [(request.encoder, repeats(request, example)) for request in example_requests(family, example)]
        if example.spec.audio:  # though this clip may have no track
            requests.append((AUDIO_CODEC, example.repeatable))
    return frozenset(name for name, _ in requests), frozenset(name for name, cached in requests if not cached)


def _most_of_a_clip(windows: Windows) -> int:
    """An estimate of the most windows that one clip gives, from a sample of them all."""
    stride = max(len(windows) // _WINDOWS_TRIED, 1)
    tried = set(windows.at(np.arange(0, len(windows), stride)))
    return max(Counter(window.row for window in tried).values()) * stride
