"""`Plan.at` on 100 million windows, and how long 1,024 ranks wait for the slowest: `python -m benchmarks.plan`."""

import argparse
import statistics
import time
import tracemalloc

import numpy as np

from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.corpus import Pool
from kinoloom.data.plan.order import Plan
from kinoloom.data.settings import DataSettings
from kinoloom.data.windows.numbering import Windows

GEOMETRY = Geometry()
SIZES = np.array([(1920, 1080), (1080, 1920), (1440, 1080), (1080, 1080), (2048, 858)])


def plan_of(available: np.ndarray, batch: int, frames: list[int]) -> Plan:
    sizes = SIZES[np.random.default_rng(1).integers(len(SIZES), size=len(available))]
    settings = DataSettings.parse({"source": "unused", "frames": frames})
    windows = Windows(settings, GEOMETRY, np.arange(len(available)), available, np.ones_like(available), sizes)
    return Plan([Pool(0, "t2v", 1.0, windows)], batch, seed=0)


def lookup(clips: int) -> None:
    tracemalloc.start()
    plan = plan_of(np.random.default_rng(0).integers(49, 1000, clips), 256, [49])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    times = []
    for step in np.geomspace(1, 10**10, 300).astype(int).tolist():
        began = time.process_time()
        plan.at(step)
        times.append(1000 * (time.process_time() - began))
    print(
        f"{len(plan.pools[0].windows):,} windows of {clips:,} clips, in tables of {held / 1e6:.0f} MB that workers "
        f"share: a batch of 256 takes {statistics.median(times):.2f} ms, and at most {max(times):.2f} ms"
    )


def cost(tokens: int) -> float:
    """The TFLOP of HunyuanVideo-1.5's forward pass: at 49,290 tokens, 279 in linear layers and 1,081 in attention."""
    return 279 * (tokens / 49_290) + 1081 * (tokens / 49_290) ** 2


def waiting(clips: int, ranks: int = 1024) -> None:
    rng = np.random.default_rng(0)
    available = np.where(rng.random(clips) < 0.3, 0, rng.integers(17, 300, clips))  # 0 is an image
    plan = plan_of(available, ranks, [17, 49, 81, 121])
    steps = range(1, len(plan.pools[0].windows) // ranks + 1)
    costs = np.array([[cost(GEOMETRY.tokens(each.size, each.frames)) for each in plan.at(step)[1]] for step in steps])
    shuffled = rng.permutation(costs.ravel()).reshape(costs.shape)
    ours, plain = (1 - each.mean() / each.max(axis=1).mean() for each in (costs, shuffled))
    print(f"{ranks:,} ranks, {len(steps):,} steps of {clips:,} clips: {ours:.1%} waiting; a plain shuffle, {plain:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=10_000_000)
    lookup(parser.parse_args().clips)
    waiting(20_000)
