"""Running out of GPU or host memory, as an error that names the phase and the remedy."""

import errno
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from kinoloom.core.errors import ExhaustedError, KinoloomError

Phase = Literal["cache", "loading", "step", "validation", "sample", "eval", "export", "other"]
MemoryKind = Literal["GPU", "host"]

_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|paging file is too small")
_GPU = re.compile(r"(CUDA|HIP)( driver)?( error:)? out of memory|CU\w+_STATUS_\w*ALLOC\w*_FAILED")
"""torch raises `OutOfMemoryError` for its own GPU allocator alone. Other allocators' failures differ only in text."""


class _Advice(NamedTuple):
    """How a message names a phase, and the settings that it suggests for each kind of memory."""

    doing: str
    gpu: str
    host: str


_ENCODING = "cache.stream_encoders=true, a smaller model.vae_tile, or fewer frames or pixels"
_SHRINKING = "train.fp8=true or train.nf4=true"
_GENERATING = f"a higher train.swap_blocks, {_SHRINKING}, a smaller model.vae_tile, or fewer frames or pixels"
_STREAMING = "cache.stream_encoders=true, a higher train.swap_blocks, or fewer frames or pixels"
_ADVICE: dict[Phase, _Advice] = {
    "cache": _Advice("while filling the cache", _ENCODING, f"a lower cache.workers, {_ENCODING}"),
    "loading": _Advice(
        "while loading the network",
        f"a higher train.swap_blocks, {_SHRINKING}, or more ranks",
        f"a higher train.swap_blocks, which leaves frozen weights in their file, or {_SHRINKING}",
    ),
    "step": _Advice(
        "in a training step",
        "cache.mode=ahead if encoders share it with the network, train.micro_batch=1, or a higher train.swap_blocks",
        "a lower cache.workers, train.micro_batch=1, or train.checkpointing=full",
    ),
    "validation": _Advice(
        "in validation",
        "a smaller validation.frames, validation.size or model.vae_tile, or a higher train.swap_blocks",
        "a smaller validation.frames, validation.size or model.vae_tile",
    ),
    "sample": _Advice("while sampling", _GENERATING, _STREAMING),
    "eval": _Advice("in evaluation", _GENERATING, _STREAMING),
    "export": _Advice(
        "in the export", "closing other programs", "closing other programs, or for a LoRA, --dtype bfloat16"
    ),
    "other": _Advice("in this command", "closing other programs that use it", "closing other programs"),
}


@contextmanager
def naming_exhaustion(
    phase: Phase, *, detail: str = "", remedy: str = "", error: type[KinoloomError] = ExhaustedError
) -> Iterator[None]:
    """Raise `error` in place of an out-of-memory error. It is also a decorator. If nested, the innermost applies.

    `detail` follows the phase in the message, and `remedy` replaces the phase's usual settings to try.
    """
    try:
        yield
    except Exception as failure:
        if not (memory := exhausted(failure)):
            raise
        traceback.clear_frames(failure.__traceback__)  # they hold the tensors, and a save may yet need room
        advice = _ADVICE[phase]
        raise error(
            f"The {memory} ran out of memory {advice.doing}{f' {detail}' if detail else ''}. "
            f"Try {remedy or (advice.gpu if memory == 'GPU' else advice.host)}. "
            "`kinoloom plan RECIPE --memory GB --host-memory GB` forecasts each phase, and finds settings that fit."
        ) from None


def exhausted(error: BaseException | None) -> MemoryKind | None:
    """Which memory ran out, if `error` or one of its causes is an out-of-memory error."""
    torch = sys.modules.get("torch")
    while error is not None:
        text = str(error) if isinstance(error, RuntimeError | OSError) else ""
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or _HOST.search(text):
            return "host"
        if (torch and isinstance(error, torch.OutOfMemoryError)) or _GPU.search(text):
            return "GPU"
        error = error.__cause__
    return None
