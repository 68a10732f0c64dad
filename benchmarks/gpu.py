"""LoRA steps at real size with random weights, on one GPU: `python -m benchmarks.gpu [CASE...]`.

hunyuan: HunyuanVideo-1.5 at 848×480×121, beside diffusers' stock model with the same adapter, AdamW and bfloat16.
wan: Wan 2.1 14B at 832×480×81, with the settings that `plan` proposes for 24 GB and the allocator held to that.
profile: where the GPU's time goes in a compiled step of three of HunyuanVideo-1.5's blocks.
"""

import gc
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import arguments, spread
from benchmarks.models import make_trainer, random_model, recipe_of, stepper
from kinoloom.core.machine import Machine, host_limit
from kinoloom.engine.forecast.advice import CONTEXT_BYTES, Limits, propose
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.meter import peak_flops
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.kernels import choose_backend

GPU_BYTES = 24 * 2**30
KERNELS = {"attention": "sdpa|flash|fmha|cudnn.*fusion", "matrix products": "^nvjet|gemm", "fused": "^triton"}
HUNYUAN: dict[str, dict[str, Any]] = {
    "kinoloom, compiled": {"checkpointing": "attention", "compile": True},
    "not compiled": {"checkpointing": "attention"},
    "and recomputing attention": {"checkpointing": "full"},
    "and keeping the padding, with no mask": {"checkpointing": "full", "pad": True},
    "diffusers": {"checkpointing": "none", "stock": True},
}


def measure(name: str, workload: Workload, rounds: int, flops: int, *, pad: bool = False, **train: Any) -> list[float]:
    """Print the time, peak memory and MFU of a training step. Returns the seconds of each round after the first."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step, times = stepper(workload, make_trainer(workload, "cuda:0", **train), pad=pad), []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        if not step().finite:
            sys.exit(f"{name} gave a loss or gradient that is not finite.")
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    first, *seconds = times
    ceiling = peak_flops(torch.cuda.get_device_name())
    mfu = f"MFU {flops / statistics.median(seconds) / ceiling:.1%}" if ceiling else ""
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"{name:40}{spread(seconds)} s, the first {first:.0f} s  peak {peak:.1f} GB  {mfu}", flush=True)
    return seconds


def hunyuan(folder: Path, rounds: int) -> None:
    ours, stock = (
        Workload(random_model("hunyuan15", folder, stock=stock), LoraSettings(), frozenset({"t2v"}), (848, 480), 121)
        for stock in (False, True)
    )
    flops = trace(ours, torch.bfloat16, "none").flops
    print(f"\nHunyuanVideo-1.5, {ours}: {flops / 1e12:,.0f} TFLOP")
    seconds = {}
    for name, case in HUNYUAN.items():
        options = {key: value for key, value in case.items() if key != "stock"}
        seconds[name] = measure(name, stock if "stock" in case else ours, rounds, flops, **options)
    for name, times in seconds.items():
        print(f"diffusers ÷ {name:40}{spread([a / b for a, b in zip(seconds['diffusers'], times, strict=True)])}")
    forecast = Forecaster(ours, torch.bfloat16, 1).peak(TrainSettings(optimizer="adamw"), ParallelSettings())
    print(f"Forecast when recomputing attention: {forecast.total / 1e9:.1f} GB", flush=True)


def wan(folder: Path, rounds: int) -> None:
    workload = Workload(random_model("wan", folder), LoraSettings(), frozenset({"t2v"}), (832, 480), 81)
    machine = Machine(host_limit(), int(GPU_BYTES))
    request = JobForecaster(Demands(workload, workload, workload), "bfloat16", machine)
    flops = trace(workload, torch.bfloat16, "none").flops
    print(f"\nWan 14B, {workload}: {flops / 1e12:,.0f} TFLOP", flush=True)
    whole = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min((GPU_BYTES - CONTEXT_BYTES) / whole, 1.0))
    for fp8 in (False, True):
        found = propose(request, recipe_of(workload, optimizer="adamw", fp8=fp8), Limits.of(machine), ["train"])
        assert found
        train, peak = found.recipe.train, request.step.peak(found.recipe.train, found.recipe.parallel)
        print(f"Forecast with {' '.join(found.overrides)}: {peak.total / 1e9:.1f} GB", flush=True)
        measure("fp8" if fp8 else "bfloat16", workload, rounds, flops, **train.explicit())
    torch.cuda.set_per_process_memory_fraction(1.0)


def profile(folder: Path, rounds: int) -> None:
    family = random_model("hunyuan15", folder, num_layers=3)
    workload = Workload(family, LoraSettings(), frozenset({"t2v"}), (848, 480), 121)
    step = stepper(workload, make_trainer(workload, "cuda:0", **HUNYUAN["kinoloom, compiled"]))
    step()
    for _ in range(rounds):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
            step()
        spent: Counter[str] = Counter()
        for kernel in profiler.key_averages():
            kind = next((kind for kind, words in KERNELS.items() if re.search(words, kernel.key)), "other")
            spent[kind] += kernel.self_device_time_total
        shares = ", ".join(f"{kind} {each / spent.total():.0%}" for kind, each in spent.most_common())
        print(f"{spent.total() / 1000:.0f} ms: {shares}", flush=True)


def main() -> None:
    cases = {"hunyuan": hunyuan, "wan": wan, "profile": profile}
    parser = arguments(__doc__, rounds=2)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=" or ".join(cases))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case {min(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch finds none.")
    backend = choose_backend(torch.device("cuda:0"), torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, attention by {backend}")
    for name in options.cases or cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
