"""Attention on one rank, by the fastest kernel present, with no dense mask. Tensors are [B, tokens, heads, width]."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from kinoloom.families.batch import move
from kinoloom.io.console import warn

CUDNN, FLASH_2, FLASH_3, DEFAULT = "cuDNN", "FlashAttention 2", "FlashAttention 3", "torch's default"
EFFICIENT = "torch's memory-efficient kernel"

around_attention: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar("around", default=nullcontext)
"""A context that is entered around each attention call, through which activation checkpointing keeps results."""

_MASK_UP_TO = 1024
"""The most tokens for which, on a CPU, one call that masks keys is faster than a call for each sample."""
_CUDNN_FROM = 8192
"""The fewest tokens for which cuDNN is used, unless it is asked for.

It builds a plan for each new length, which short sequences do not repay.
"""
_FALLBACKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDERS = {CUDNN: [SDPBackend.CUDNN_ATTENTION, *_FALLBACKS], EFFICIENT: _FALLBACKS[1:]}
_SLOWER = {FLASH_3: FLASH_2, CUDNN: FLASH_2, FLASH_2: EFFICIENT, DEFAULT: EFFICIENT}
_failed: set[str] = set()
"""The kernels that failed their trial on this rank's GPU."""
_preferred: list[str] = []
"""The kernel that `use` put in place of the usual one, if any."""


def fastest(generation: int, *, cudnn: bool, flash_3: bool) -> str:
    """The fastest kernel for half precision on a GPU of this major compute capability."""
    if generation == 9 and flash_3:
        return FLASH_3
    if generation in (9, 10) and cudnn:
        return CUDNN
    return FLASH_2 if generation >= 8 else DEFAULT


@cache
def choose_backend(device: torch.device, dtype: torch.dtype) -> str:
    """The fastest kernel that has not been passed over."""
    if device.type != "cuda":
        return DEFAULT
    backend = DEFAULT
    if _preferred and _preferred[0] not in _failed and dtype != torch.float32:
        backend = _preferred[0]
    elif dtype != torch.float32 and not torch.version.hip:
        generation, _ = torch.cuda.get_device_capability(device)
        flash_3 = generation == 9 and FLASH_3 not in _failed and _use_flash_3()
        backend = fastest(generation, cudnn=torch.backends.cudnn.is_available(), flash_3=flash_3)
    while backend in _failed:
        backend = _SLOWER[backend]
    return backend


def present(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The kernels that a GPU has for half precision, and that have not been passed over."""
    if device.type != "cuda" or dtype == torch.float32 or torch.version.hip:
        return []
    generation, _ = torch.cuda.get_device_capability(device)
    found = {
        FLASH_3: generation == 9 and FLASH_3 not in _failed and _use_flash_3(),
        CUDNN: generation >= 8 and torch.backends.cudnn.is_available(),
        FLASH_2: generation >= 8,
        EFFICIENT: True,
    }
    return [backend for backend, there in found.items() if there and backend not in _failed]


def use(backend: str | None) -> None:
    """Use one of the kernels that are `present` from now on, or with None the usual one."""
    if backend == FLASH_3:
        _use_flash_3()
    elif torch.nn.attention.current_flash_attention_impl():
        torch.nn.attention.restore_flash_attention_impl()
    _preferred[:] = [backend] if backend else []
    choose_backend.cache_clear()


def pass_over(backend: str) -> bool:
    """Stop using a kernel that does not work on the GPU. False if there is none slower to turn to."""
    if backend not in _SLOWER:
        return False
    if backend == FLASH_3:
        torch.nn.attention.restore_flash_attention_impl()
    _failed.add(backend)
    choose_backend.cache_clear()
    return True


def _use_flash_3() -> bool:
    """Have FlashAttention 3 take the place of torch's own flash kernel, if a build that torch accepts is installed."""
    if not find_spec("flash_attn_interface"):
        return False
    try:
        torch.nn.attention.activate_flash_attention_impl("FA3")
    except (ImportError, RuntimeError) as error:
        warn(f"FlashAttention 3 is installed but not used ({error}); build a newer one against this torch.")
        return False
    return True


def for_length(backend: str, tokens: int) -> str:
    """The kernel that serves so many queries, where `backend` was chosen."""
    return FLASH_2 if backend == CUDNN and CUDNN not in _preferred and tokens < _CUDNN_FROM else backend


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _chosen(device: torch.device, dtype: torch.dtype) -> str:
    return choose_backend(device, dtype)


def run_attention(query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int] | None) -> Tensor:
    query, key = query.to(value.dtype), key.to(value.dtype)
    backend = _chosen(value.device, value.dtype)
    if torch.compiler.is_compiling():  # one way for all lengths, as each branch would be compiled anew
        return _dense(backend, query, key, value) if valid is None else _each_alone(backend, query, key, value, valid)
    with around_attention.get()():
        return attend_by(for_length(backend, query.shape[1]), query, key, value, valid)


def attend_by(backend: str, query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int] | None) -> Tensor:
    """Attention by one kernel. Sample b has `valid[b]` keys, and padding after them."""
    if valid is None or min(valid) == key.shape[1]:
        return _dense(backend, query, key, value)
    if backend in (FLASH_2, FLASH_3) and query.shape[3] % 8 == 0:
        return packed(varlen_attn, query, key, value, valid)
    if key.is_cpu and key.shape[1] <= _MASK_UP_TO:
        keep = torch.arange(key.shape[1]) < torch.tensor(valid)[:, None]
        return _dense(backend, query, key, value, keep[:, None, None])
    return _each_alone(backend, query, key, value, valid)


def _each_alone(backend: str, query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int]) -> Tensor:
    samples = zip(query.split(1), key.split(1), value.split(1), valid, strict=True)
    return torch.cat([_dense(backend, q, k[:, :n], v[:, :n]) for q, k, v, n in samples])


def packed(kernel: Callable[..., object], query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int]) -> Tensor:
    """Attend for all samples in one call of a variable-length kernel, with their keys end to end and unpadded."""
    samples, tokens = query.shape[:2]
    starts = [list(accumulate(lengths, initial=0)) for lengths in ([tokens] * samples, valid)]
    query_starts, key_starts = (move(torch.tensor(each, dtype=torch.int32), query.device) for each in starts)
    key, value = (torch.cat([row[:n] for row, n in zip(x.unbind(), valid, strict=True)]) for x in (key, value))
    result = kernel(query.flatten(0, 1), key, value, query_starts, key_starts, tokens, max(valid))
    assert isinstance(result, Tensor)
    return result.unflatten(0, (samples, tokens))


def _dense(backend: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    order = _ORDERS.get(backend, _FALLBACKS)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    with nullcontext() if backend == DEFAULT else sdpa_kernel(order, set_priority=True):
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
