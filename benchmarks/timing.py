"""Timing a training step, with its peak memory and MFU, whoever's it is."""

import gc
import math
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.common import spread
from benchmarks.models import make_trainer, random_model, recipe_of, stepper
from kinoloom.core.geometry import Size
from kinoloom.core.gpus import peak_flops
from kinoloom.core.machine import GIB, Machine, host_limit, polling, process_bytes, trim_heap
from kinoloom.engine.forecast.advice import CONTEXT_BYTES, Limits, propose
from kinoloom.engine.forecast.attention import choose_attention
from kinoloom.engine.forecast.automatic import choose_checkpointing
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.weights.settings import LoraSettings

_FULL_SIZES = {"hunyuan15": ((848, 480), 121), "wan": ((832, 480), 81)}


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    gpu_bytes: int
    host_bytes: int
    """The process's resident peak on a GPU's host. On a CPU, how far its own memory rose in a step."""
    operators: Counter[str]
    first: float | None = None
    """The seconds of a step before those, which compiled and planned."""


def lora_workload(name: str, folder: Path, size: Size, frames: int, **config: Any) -> Workload:
    return Workload(random_model(name, folder, **config), LoraSettings(), frozenset({"t2v"}), size, frames)


def full_size(name: str, folder: Path) -> Workload:
    return lora_workload(name, folder, *_FULL_SIZES[name])


def fastest_settings(workload: Workload, gib: float) -> dict[str, Any]:
    """The `[train]` values that a run takes on this GPU, held to `gib`: its own, or if it is refused `plan`'s."""
    machine = Machine(host_limit(), _held_to(gib))
    forecaster = JobForecaster(Demands(workload, workload, workload), "bfloat16", machine)
    recipe, limits = recipe_of(workload, optimizer="adamw", batch=1), Limits.of(machine)
    chosen = choose_checkpointing([(forecaster, recipe)], limits)
    if limits.admit(forecaster.usage(recipe.replace(train=recipe.train.replace(**chosen)), "train")):
        return dict(chosen)
    found = propose(forecaster, recipe, limits, ["train"], exact=True)
    if not found:
        raise SystemExit(f"No exact settings fit {gib} GiB and this host.")
    return {key: getattr(found.recipe.train, key) for key in ("checkpointing", "faster_blocks", "swap_blocks")}


def our_steps(workload: Workload, device: torch.device, **train: Any) -> Callable[[Workload], Callable[[], float]]:
    """Build a trainer. Returns a function that gives, for a shape, one that takes a step and returns its loss."""
    trainer = make_trainer(workload, str(device), batch=1, **train)
    choose_attention(trainer.settings, workload, trainer.world, trainer.dtype)

    def on(video: Workload) -> Callable[[], float]:
        step = stepper(video, trainer)
        return lambda: step().loss

    return on


def our_case(workload: Workload, device: torch.device, train: dict[str, Any]) -> Callable[[], float]:
    return our_steps(workload, device, **train)(workload)


def time_steps(step: Callable[[], float], device: torch.device, rounds: int, *, profile: bool = False) -> Timing:
    """Time a function that takes a step and returns its loss: in wall time on a GPU, and in CPU time without."""
    on_gpu, seconds = device.type == "cuda", []
    clock, resident = (time.perf_counter, _resident) if on_gpu else (time.process_time, process_bytes)
    gc.collect()
    trim_heap()
    host = [resident()]
    with polling(lambda: host.append(resident())), torch.profiler.profile() if profile else nullcontext() as profiler:
        for _ in range(rounds):
            began = clock()
            if not math.isfinite(step()):
                raise SystemExit("A loss is not finite.")
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(clock() - began)
    operators = Counter({each.key: each.self_cpu_time_total for each in profiler.key_averages()} if profiler else {})
    if on_gpu:
        return Timing(seconds, torch.cuda.max_memory_allocated(), max(host), operators)
    return Timing(seconds, 0, max(host) - host[0], operators)


def apart(build: Callable[..., Callable[[], float]], name: str, gib: float, rounds: int, *more: Any) -> Timing | None:
    """Time the step that `build(workload, device, *more)` returns, at full size on a GPU that is held to `gib`.

    It has a process of its own, so that no case inherits another's pinned memory. None if it runs out of memory.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_held, build, name, gib, rounds, *more).result()


def _held(build: Callable[..., Callable[[], float]], name: str, gib: float, rounds: int, *more: Any) -> Timing | None:
    device = torch.device("cuda:0")
    torch.cuda.set_per_process_memory_fraction((_held_to(gib) - CONTEXT_BYTES) / _held_to(math.inf))
    try:
        with tempfile.TemporaryDirectory() as folder:
            timing = time_steps(build(full_size(name, Path(folder)), device, *more), device, 1 + rounds)
    except torch.OutOfMemoryError:
        return None
    return replace(timing, first=timing.seconds[0], seconds=timing.seconds[1:])


def show(name: str, timing: Timing | None, flops: float) -> None:
    if not timing:
        print(f"{name}\n  out of memory", flush=True)
        return
    rate, parts = flops / statistics.median(timing.seconds), [f"{spread(timing.seconds)} s"]
    if timing.first:
        parts.append(f"the first {timing.first:.0f} s")
    ceiling = timing.gpu_bytes and peak_flops(torch.cuda.get_device_name())
    parts.append(f"MFU {rate / ceiling:.1%}" if ceiling else f"{rate / 1e9:,.0f} GFLOP/s")
    parts += [f"GPU {timing.gpu_bytes / 1e9:.1f} GB"] * bool(timing.gpu_bytes) + [
        f"host {timing.host_bytes / 1e9:.2f} GB"
    ]
    print(f"{name}\n  {', '.join(parts)}", flush=True)
    for operator, spent in timing.operators.most_common(8):
        print(f"  {spent / timing.operators.total():6.1%}  {operator}")


def show_ratio(name: str, over: Timing | None, under: Timing | None) -> None:
    if over and under:
        print(f"{name}: {statistics.median(over.seconds) / statistics.median(under.seconds):.2f}", flush=True)


def _held_to(gib: float) -> int:
    return int(min(gib * GIB, torch.cuda.get_device_properties(0).total_memory))


def _resident() -> int:
    return psutil.Process().memory_info().rss
