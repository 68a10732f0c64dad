"""The mix: what share of a run's steps each source, task and expert gets, and how long an epoch is."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from kinoloom.core import rng
from kinoloom.core.geometry import Size
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.sigmas import expert_name
from kinoloom.io.console import count
from kinoloom.io.storage import redact

_QUANTILES = 1000


def describe_mix(draws: Draws) -> Iterator[str]:
    """The lines in which `scan` and `train` give the mix."""
    windows = draws.corpus.window_count
    yield f"Epoch: {count(draws.epoch_steps, 'step')}, for {count(windows, 'window')} at batch {draws.settings.batch}"
    yield "Share of the steps:"
    sources, tasks, shapes = _shares(draws)
    for number, source in enumerate(draws.sources):
        kind = ", regularisation" * source.settings.regularisation
        name = redact(source.settings.source)
        yield f"  {_percent(sources.get(number, 0)):>4}  {name} ({count(source.window_count, 'window')}{kind})"
    stills = sum(share for (_, frames), share in shapes.items() if frames == 1)
    clips = sum(share for (_, frames), share in shapes.items() if frames > 1)
    yield f"  By length: {_listed({'stills': stills, 'clips': clips})}"
    yield f"  By task: {_listed(tasks)}"
    if experts := _expert_shares(draws, shapes):
        yield f"  By expert: {_listed(experts)}"
    if sum(share for number, share in sources.items() if draws.sources[number].settings.regularisation) > 0.75:
        yield "  Regularisation takes most of the steps; to give it half, set weight = 1 in each of two sources."


def _shares(draws: Draws) -> tuple[dict[int, float], dict[str, float], dict[tuple[Size, int], float]]:
    """The share of the steps by source, by task, and by the size and length of a window."""
    total = sum(pool.weight for pool in draws.plan.pools)
    sources: dict[int, float] = {}
    tasks: dict[str, float] = {}
    shapes: dict[tuple[Size, int], float] = {}
    for pool in draws.plan.pools:
        share = pool.weight / total
        sources[pool.source] = sources.get(pool.source, 0) + share
        tasks[pool.task] = tasks.get(pool.task, 0) + share
        for shape, windows in zip(pool.windows.shapes, np.diff(pool.windows.shape_bounds).tolist(), strict=True):
            shapes[shape] = shapes.get(shape, 0) + share * windows / len(pool.windows)
    return sources, tasks, shapes


def _expert_shares(draws: Draws, shapes: Mapping[tuple[Size, int], float]) -> dict[str, float]:
    """The share of each expert that learns, from evenly spread quantiles of the noise levels. Empty without experts."""
    settings, names = draws.settings, list(map(expert_name, draws.experts))
    if len(names) == 1:
        return dict.fromkeys(filter(None, names), 1.0)
    if settings.high_noise_share is not None:
        return {"high_noise": settings.high_noise_share, "low_noise": 1 - settings.high_noise_share}
    sizes = [draws.sources[0].geometry.latent_size(size) for size, _ in shapes]
    generator = rng.generator("mix")
    steps = Counter(
        draws.expert_at(settings.draw_sigma(generator, sizes[shape], quantile=(place + 0.5) / _QUANTILES))
        for place, shape in enumerate(generator.choice(len(sizes), _QUANTILES, p=list(shapes.values())))
    )
    return {name: steps[name] / _QUANTILES for name in names}


def _listed(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {_percent(share)}" for name, share in shares.items())


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
