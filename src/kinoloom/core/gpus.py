"""The GPUs whose speed is known, from their makers' data sheets."""

import re
from typing import NamedTuple

from kinoloom.core.errors import InputError


class Gpu(NamedTuple):
    name: str
    teraflops: float
    """Peak dense bfloat16 TFLOP/s with float32 accumulation."""
    memory_gib: float


GPUS = (
    Gpu("H100 PCIe", 756, 79),
    Gpu("H100 NVL", 835, 93),
    Gpu("H200 NVL", 835, 139),
    Gpu("H100", 989, 79),
    Gpu("H200", 989, 139),
    Gpu("GB200", 2500, 184),
    Gpu("B200", 2250, 178),
    Gpu("A100", 312, 79),
    Gpu("L40S", 362, 44),
    Gpu("RTX 3090", 71, 24),
    Gpu("RTX 4080", 97, 16),
    Gpu("RTX 4090", 165, 24),
    Gpu("RTX 5070 Ti", 88, 16),
    Gpu("RTX 5080", 113, 16),
    Gpu("RTX 5090", 209, 32),
)
"""A device is the first of these whose name its own contains."""


def peak_flops(device_name: str) -> float | None:
    """The peak FLOP/s of a device, if it is known."""
    gpu = _find(device_name)
    return 1e12 * gpu.teraflops if gpu else None


def gpu_named(name: str) -> Gpu:
    """The GPU that a user means, as by `h100`, `4090` or the driver's name for it."""
    if gpu := _find(name) or _find(f"RTX {name}"):
        return gpu
    raise InputError(
        f"--gpu is {name!r}, whose speed is not known; choose from {', '.join(sorted(each.name for each in GPUS))}, "
        "or use --measure on its machine."
    )


def _find(name: str) -> Gpu | None:
    letters = _letters(name)
    return None if "laptop" in letters else next((gpu for gpu in GPUS if _letters(gpu.name) in letters), None)


def _letters(name: str) -> str:
    """A name without case or spacing. A dot ends each number, lest an A1000 be taken for an A100."""
    return "".join(f"{part}." if part.isdigit() else part for part in re.findall(r"[a-z]+|[0-9]+", name.lower()))
