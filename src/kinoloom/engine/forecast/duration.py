"""How long a job takes on a GPU that is not at hand, estimated from its FLOPs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kinoloom.core import rng
from kinoloom.core.gpus import Gpu
from kinoloom.data.plan.draws import Draws
from kinoloom.data.specs import VideoSpec
from kinoloom.engine.forecast.flops import FlopCounter
from kinoloom.engine.forecast.job import JobSettings
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.memory.checkpointing import Level, faster
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.families.base import CODEC, CODECS, EncodeRequest, Family

_MFU: dict[Level, float] = {"none": 0.346, "attention": 0.346, "full": 0.295, "offload": 0.295}
"""Those of HunyuanVideo-1.5 on an H100. `none` has not been timed, and Wan's was the same when it offloaded."""
_COMPILED = 0.406 / 0.346
_ENCODING_MFU = 0.3
"""An assumption, as no encoder has been timed on a GPU."""
_FORWARD_SHARE = 1 / 3
"""The share of a training sample's FLOPs that its forward pass has."""
_PROMPT_TOKENS = 512
_TILE_OVERLAP = 4 / 3
"""How much more work tiles make along each side that they divide."""
_MOST_DRAWS = 500


@dataclass(frozen=True)
class Work:
    """What a job has yet to do, as how many there are of each kind."""

    encodes: Sequence[tuple[EncodeRequest, float]]
    """Some entries of the cache, each with the number that it stands for."""
    steps: Sequence[tuple[TrainSettings, Mapping[Workload, float]]]
    """For each stage, its settings and its steps by the shape of their samples."""
    passes: Mapping[Workload, float]
    """The forward passes of validation videos and the held-out loss."""


@dataclass(frozen=True)
class Durations:
    cache_seconds: float
    train_seconds: float
    validation_seconds: float


def steps_by_shape(largest: Workload, draws: Draws, steps: range) -> Counter[Workload]:
    """How many of `steps` have each shape, from a sample of their draws."""
    if len(steps) * draws.settings.batch <= _MOST_DRAWS:
        slots = [(step, slot) for step in steps for slot in range(draws.settings.batch)]
    else:  # at random, as even spacing could keep time with a mix of sources
        generator = rng.generator(0, "duration")
        chosen = generator.integers((steps.start, 0), (steps.stop, draws.settings.batch), (_MOST_DRAWS, 2))
        slots = [(step, slot) for step, slot in chosen.tolist()]
    found = Counter(shaped(largest, draws.at(step, slot).example.spec) for step, slot in slots)
    return Counter({workload: times * len(steps) / len(slots) for workload, times in found.items()})


def shaped(workload: Workload, spec: VideoSpec) -> Workload:
    return replace(workload, size=spec.size, frames=spec.frames, views=len(spec.captions))


def estimate(work: Work, recipe: JobSettings, largest: Workload, blocks: int, gpu: Gpu, ranks: int) -> Durations:
    """The durations on `ranks` such GPUs, if each reaches the MFU that an H100 did and none waits for another."""
    peak, counter, sequence = 1e12 * gpu.teraflops, FlopCounter(largest), recipe.parallel.sequence

    def per_rank(batch: int) -> float:
        return math.ceil(batch * sequence / ranks) / sequence

    encoding = sum(count * _encoding_flops(each, largest.family, recipe) for each, count in work.encodes)
    training = sum(
        count * per_rank(train.batch) * counter.of_shape(each, train.routing) / _mfu(train, blocks)
        for train, shapes in work.steps
        for each, count in shapes.items()
    )
    forward = sum(count * counter.of_shape(replace(each, preserves=False)) for each, count in work.passes.items())
    generating = forward * _FORWARD_SHARE / _mfu(recipe.train.replace(checkpointing="none"), blocks)
    return Durations(encoding / _ENCODING_MFU / ranks / peak, training / peak, generating / ranks / peak)


def _mfu(train: TrainSettings, blocks: int) -> float:
    share = train.faster_blocks / blocks
    eager = 1 / (share / _MFU[faster(train.level)] + (1 - share) / _MFU[train.level])
    return eager * (_COMPILED if train.compile else 1)


def _encoding_flops(request: EncodeRequest, family: Family, recipe: JobSettings) -> float:
    """The FLOPs of an encode request. Those of a VAE in float32 count twice, as TF32 has half the peak."""
    if request.encoder not in CODECS:
        return 2 * family.encoder_sizes().get(request.encoder, 0) * _PROMPT_TOKENS
    cost, flops = family.codec_cost(), 0.0
    tile, (first, later) = (recipe.model.tile or math.inf) * cost.encoding_tiles, cost.flops
    for each in request.slices if request.encoder == CODEC else ():
        pixels = math.prod(side * (_TILE_OVERLAP if side > tile else 1) for side in each.size)
        flops += pixels * (first + later * (len(each.frames) - 1))
    dtype = recipe.cache.dtype if recipe.cache.vae_dtype == "auto" else recipe.cache.vae_dtype
    return flops * (2 if dtype == "float32" else 1)
