"""LoRA steps at real size with random weights, on one GPU: `python -m benchmarks.gpu [CASE...]`.

hunyuan: HunyuanVideo-1.5 at 848×480×121, beside diffusers' stock model with the same adapter, AdamW and bfloat16.
mfu: the same with no setting given, and compiled and fused, on cuDNN's attention and on the fastest kernel present.
wan: Wan 2.1 14B at 832×480×81 in 80 GiB, and held to 16 GiB with the settings that `plan` proposes.
streaming: the same in 24 GiB as `plan` proposes: how much copying is exposed, and how long the GPU waits for the host.
fp8: the same in 80 GiB, compiled, with fp8 weights that are widened or multiplied as they are.
profile: where the GPU's time goes in a compiled step of three of HunyuanVideo-1.5's blocks.
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import arguments
from benchmarks.exposure import exposure_of
from benchmarks.models import StockNetwork, make_trainer, random_model, stepper
from benchmarks.timing import apart, fastest_settings, full_size, our_case, show, show_ratio
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.kernels import choose_backend

KERNELS = {"attention": "sdpa|flash|fmha|cudnn.*fusion", "matrix products": "^nvjet|gemm", "fused": "^triton"}
HUNYUAN: dict[str, dict[str, Any]] = {
    "kinoloom, compiled": {"checkpointing": "attention", "compile": True},
    "not compiled": {"checkpointing": "attention"},
    "and recomputing attention": {"checkpointing": "full"},
    "and keeping the padding, with no mask": {"checkpointing": "full", "pad": True},
    "diffusers": {"checkpointing": "none", "stock": True},
}


def mfu(folder: Path, rounds: int) -> None:
    workload = full_size("hunyuan15", folder)
    flops, chosen = _introduce(workload), fastest_settings(workload, 80)
    tuned = [chosen | {"compile": True, "fuse": True, "attention": kernel} for kernel in ("cudnn", "timed")]
    for train in (chosen, *tuned):
        show(str(train), apart(our_case, "hunyuan15", 80, rounds, train), flops)


def wan(folder: Path, rounds: int) -> None:
    workload = full_size("wan", folder)
    flops, timings = _introduce(workload), []
    for gib in (80, 16):
        train = fastest_settings(workload, gib)
        timings.append(apart(our_case, "wan", gib, rounds, train))
        show(f"In {gib} GiB, {train}", timings[-1], flops)
    show_ratio("16 GiB ÷ 80 GiB", *reversed(timings))


def streaming(folder: Path, rounds: int) -> None:
    workload = full_size("wan", folder)
    flops, train = _introduce(workload), fastest_settings(workload, 24)
    show(f"Not profiled, in 24 GiB, {train}", apart(_profiled_once, "wan", 24, rounds, train), flops)


def _profiled_once(workload: Workload, device: torch.device, train: dict[str, Any]) -> Callable[[], float]:
    step = our_case(workload, device, train)
    step()
    print(exposure_of(step, device), flush=True)
    return step


def fp8(folder: Path, rounds: int) -> None:
    workload = full_size("wan", folder)
    flops, train = _introduce(workload), fastest_settings(workload, 80) | {"fp8": True, "compile": True}
    for products in (False, True):
        show(
            f"fp8_products = {products}", apart(our_case, "wan", 80, rounds, train | {"fp8_products": products}), flops
        )


def hunyuan(folder: Path, rounds: int) -> None:
    flops, timings = _introduce(full_size("hunyuan15", folder)), {}
    for name, case in HUNYUAN.items():
        timings[name] = apart(_ablated, "hunyuan15", 80, rounds, case)
        show(name, timings[name], flops)
    for name, timing in timings.items():
        show_ratio(f"diffusers ÷ {name}", timings["diffusers"], timing)


def _ablated(workload: Workload, device: torch.device, case: dict[str, Any]) -> Callable[[], float]:
    train = dict(case)
    if train.pop("stock", False):
        config = workload.family.transformer_config.values
        workload.family.network = lambda: StockNetwork(config)
    pad = train.pop("pad", False)
    step = stepper(workload, make_trainer(workload, str(device), **train), pad=pad)
    return lambda: step().loss


def _introduce(workload: Workload) -> int:
    """Print a workload, and return its FLOPs."""
    flops = trace(workload, torch.bfloat16, "none").flops
    print(f"\n{workload.family.settings.family}, {workload}: {flops / 1e12:,.0f} TFLOP", flush=True)
    return flops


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
    cases = {"mfu": mfu, "wan": wan, "streaming": streaming, "fp8": fp8, "hunyuan": hunyuan, "profile": profile}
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
