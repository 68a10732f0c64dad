"""A rank-32 LoRA step beside musubi-tuner's: `python -m benchmarks.musubi [ROW] --checkout FOLDER`.

Both have the same shapes, caption, precision, AdamW and memory limit, and random weights. The rows are:

cpu: both models at width 256 with 2 blocks and about 16,000 tokens, in float32 on one thread, in CPU seconds.
hunyuan-80, hunyuan-24: HunyuanVideo-1.5 at 848×480×121, on a GPU that is held to so many GiB.
wan-80, wan-24, wan-16: Wan 2.1 14B at 832×480×81, likewise.

The checkout may be given in MUSUBI_TUNER. Its imports need einops, easydict, toml and voluptuous.
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import musubi_steps
from benchmarks.common import arguments
from benchmarks.timing import (
    apart,
    fastest_settings,
    full_size,
    lora_workload,
    our_case,
    our_steps,
    show,
    show_ratio,
    time_steps,
)
from kinoloom.core.machine import GIB
from kinoloom.engine.forecast.advice import CONTEXT_BYTES
from kinoloom.engine.forecast.trace import trace
from kinoloom.engine.forecast.workload import Workload
from kinoloom.engine.weights.loading import empty_network

ROWS = ("cpu", "hunyuan-80", "hunyuan-24", "wan-80", "wan-24", "wan-16")
_RATIO = "musubi-tuner ÷ Kinoloom"
REDUCED = {
    "hunyuan15": ((848, 480), 37, {"num_attention_heads": 2, "num_layers": 2}),
    "wan": ((832, 480), 37, {"num_attention_heads": 2, "num_layers": 2, "ffn_dim": 688}),
}
"""The size, frames and config of each model in the row `cpu`."""


def on_cpu(folder: Path, options: Namespace) -> None:
    """Each with nothing recomputed, which is its fastest, and with the checkpointing that a real size forces on it."""
    torch.set_num_threads(1)
    musubi_steps.use_checkout(options.checkout)
    cpu = torch.device("cpu")
    for name, (size, frames, config) in REDUCED.items():
        workload = lora_workload(name, folder / name, size, options.frames or frames, **config)
        flops = trace(workload, torch.float32, "none").flops
        print(f"\n{name}, {workload}: {flops / 1e12:.2f} TFLOP")
        for levels in (("attention", "full"), ("none", "none")):
            timings = []
            for who, build, level in zip(
                ("Kinoloom", "musubi-tuner"), (our_steps, musubi_steps.stepper), levels, strict=True
            ):
                on = build(workload, cpu, checkpointing=level)
                on(replace(workload, size=(32, 32), frames=1))()  # to warm up
                timings.append(time_steps(on(workload), cpu, options.rounds, profile=options.profile))
                show(f"{who}, checkpointing {level}", timings[-1], flops)
            show_ratio(_RATIO, *reversed(timings))


def on_gpu(folder: Path, options: Namespace) -> None:
    model, _, size = options.row.partition("-")
    name, gib = {"hunyuan": "hunyuan15"}.get(model, model), int(size)
    workload = full_size(name, folder)
    flops = trace(workload, torch.bfloat16, "none").flops
    print(f"{torch.cuda.get_device_name()}, {name}, {workload}: {flops / 1e12:,.0f} TFLOP, in {gib} GiB", flush=True)
    train = fastest_settings(workload, gib) | {"compile": options.compile, "fuse": options.compile}
    ours = apart(our_case, name, gib, options.rounds, train)
    show(f"Kinoloom, {train}", ours, flops)
    keys = _their_settings(workload, gib, options) | {"attention": options.attention, "compile": options.compile}
    theirs = apart(_their_case, name, gib, options.rounds, options.checkout, keys)
    show(f"musubi-tuner, {keys}", theirs, flops)
    show_ratio(_RATIO, theirs, ours)


def _their_settings(workload: Workload, gib: int, options: Namespace) -> dict[str, Any]:
    """The fewest swapped blocks that fit, from the peak of one step with the most. It offloads only if it must."""
    blocks = empty_network(workload.family).blocks()
    if options.swap is not None or gib >= 80:
        return {"checkpointing": "offload" if options.offload else "full", "swap_blocks": options.swap or 0}
    most, block_bytes = len(blocks) - 3, 2 * sum(weight.numel() for weight in blocks[0].parameters())
    for level in ("offload",) if options.offload else ("full", "offload"):
        keys = {"checkpointing": level, "swap_blocks": most, "attention": options.attention}
        if trial := apart(_their_case, workload.family.settings.family, gib, 0, options.checkout, keys):
            spare = 0.9 * gib * GIB - CONTEXT_BYTES - trial.gpu_bytes
            return keys | {"swap_blocks": max(most - max(int(spare / block_bytes), 0), 0)}
    return keys


def _their_case(workload: Workload, device: torch.device, checkout: Path, keys: dict[str, Any]) -> Callable[[], float]:
    musubi_steps.use_checkout(checkout)
    return musubi_steps.stepper(workload, device, **keys)(workload)


def arguments_with_checkout(description: str | None, rows: Collection[str], rounds: int) -> ArgumentParser:
    parser = arguments(description, rounds)
    parser.add_argument("row", nargs="?", choices=rows, default="cpu")
    parser.add_argument("--checkout", type=Path, default=os.environ.get("MUSUBI_TUNER") or None)
    return parser


def parse_with_checkout(parser: ArgumentParser) -> Namespace:
    options = parser.parse_args()
    if not options.checkout or not (options.checkout / "src/musubi_tuner").is_dir():
        parser.error("name a checkout of musubi-tuner, which holds src/musubi_tuner, in --checkout or MUSUBI_TUNER")
    if options.row != "cpu" and not torch.cuda.is_available():
        sys.exit(f"The row {options.row} needs a GPU, and torch finds none.")
    return options


def main() -> None:
    parser = arguments_with_checkout(__doc__, ROWS, rounds=2)
    parser.add_argument("--profile", action="store_true", help="on a CPU, divide each step's time among operators")
    parser.add_argument("--frames", type=int, help="on a CPU, another length than 37")
    parser.add_argument("--compile", action="store_true", help="on a GPU, compile both, and fuse ours")
    parser.add_argument("--attention", default="torch", help="on a GPU, its attention, such as flash or flash3")
    parser.add_argument("--swap", type=int, help="on a GPU, its blocks_to_swap, in place of a trial step")
    parser.add_argument("--offload", action="store_true", help="on a GPU, have it offload activations")
    options = parse_with_checkout(parser)
    with tempfile.TemporaryDirectory() as folder:
        (on_cpu if options.row == "cpu" else on_gpu)(Path(folder), options)


if __name__ == "__main__":
    main()
