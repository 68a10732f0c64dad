"""`train.attention`: an attention kernel by its name, or the one that is fastest on a run's own shape."""

import json
import math
import time
from contextlib import suppress
from typing import Literal

import torch

from kinoloom.core.errors import InputError
from kinoloom.core.files import digest, user_cache, write_text
from kinoloom.families import kernels
from kinoloom.io.console import say

Named = Literal["flash3", "cudnn", "flash2", "efficient"]
Shape = tuple[int, int, int, int]
"""The queries, keys, heads and width of an attention call."""

KERNELS = {"flash3": kernels.FLASH_3, "cudnn": kernels.CUDNN, "flash2": kernels.FLASH_2, "efficient": kernels.EFFICIENT}
_ROUNDS = 3


def use_named(name: Named, device: torch.device, dtype: torch.dtype) -> None:
    present = kernels.present(device, dtype)
    if KERNELS[name] not in present:
        choices = ['"auto"', *(f'"{key}"' for key, kernel in KERNELS.items() if kernel in present)]
        raise InputError(
            f'train.attention is "{name}", but {KERNELS[name]} cannot run on {device} in '
            f"{str(dtype).removeprefix('torch.')}; use {' or '.join(choices)}."
        )
    kernels.use(KERNELS[name])


def use_fastest(shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
    """Time the kernels that are present, unless this GPU and software have been timed on this shape before."""
    if len(present := kernels.present(device, dtype)) < 2:
        return
    file = user_cache("attention") / f"{digest(_hardware(device), torch.__version__, str(dtype), shape, present)}.json"
    try:
        kept = json.loads(file.read_bytes())
        seconds = {kernel: float(kept[kernel]) for kernel in present}
    except (OSError, ValueError, LookupError, TypeError):
        seconds = {kernel: _seconds(kernel, shape, device, dtype) for kernel in present}
        with suppress(OSError):  # then it is timed again next time
            file.parent.mkdir(parents=True, exist_ok=True)
            write_text(file, json.dumps(seconds))
    ranked = sorted(present, key=seconds.__getitem__)
    say(f"Attention over {shape[0]:,} tokens: {', '.join(f'{each} {1000 * seconds[each]:.1f} ms' for each in ranked)}")
    kernels.use(ranked[0])


def _hardware(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} {torch.backends.cudnn.version()}" if device.type == "cuda" else "cpu"


@torch.enable_grad()
def _seconds(kernel: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> float:
    """The best time of a forward and backward pass. The first is not counted, as cuDNN plans in it."""
    kernels.use(kernel)
    queries, keys, *rest = shape
    generator = torch.Generator(device).manual_seed(0)
    query, key, value = inputs = [
        torch.randn(1, tokens, *rest, generator=generator, device=device, dtype=dtype, requires_grad=True)
        for tokens in (queries, keys, keys)
    ]
    best = math.inf
    for number in range(1 + _ROUNDS):
        start = time.perf_counter()
        output = kernels.attend_by(kernel, query, key, value, None)
        torch.autograd.grad(output, inputs, output)[0].sum().item()  # which waits for the GPU
        best = min(best, time.perf_counter() - start) if number else best
    return best
