"""Trying bfloat16 and the attention kernel on the GPU, against the CPU's float32, before any work relies on them."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kinoloom.core.errors import InputError
from kinoloom.core.exhaustion import exhausted
from kinoloom.families import kernels
from kinoloom.io.console import warn

TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
"""The largest relative error allowed.

Rounding gives under a quarter of each, TF32 included; a broken kernel about 1.
"""

_ATTENTION = (2, 320, 2, 128)
"""The shape of the attention trial, [B, tokens, heads, width]. The tokens fill no whole number of a kernel's tiles."""
_VALID = (320, 173)
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def try_device(device: torch.device, dtype: torch.dtype) -> None:
    """On a GPU, refuse a `dtype` that it cannot compute in, and settle on an attention kernel that works."""
    if device.type == "cuda":
        _try_once(device, dtype)


@cache
def _try_once(device: torch.device, dtype: torch.dtype) -> None:
    try_products(device, dtype)
    try_kernels(device, dtype)


def try_products(device: torch.device, dtype: torch.dtype) -> None:
    """Raise `InputError` unless matrix products and convolutions come out right."""
    if not (fault := _fault(partial(product_error, device), dtype)):
        return
    if dtype != torch.float32 and not _fault(partial(product_error, device), torch.float32):
        remedy = 'set train.precision = "float32" and cache.dtype = "float32"'
    else:
        remedy = "install a build of torch that supports this GPU, from https://pytorch.org/get-started/locally/"
    raise InputError(f"The GPU {device} cannot compute in {_name(dtype)} ({fault}); {remedy}.")


def try_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Pass over each attention kernel that fails, and say which takes its place."""
    while fault := _fault(partial(attention_error, device), dtype):
        failed = kernels.choose_backend(device, dtype)
        if not kernels.pass_over(failed):
            raise InputError(
                f"No attention kernel works on the GPU {device} in {_name(dtype)} ({fault}); update the driver, and "
                "install a build of torch that suits it."
            )
        slower = kernels.choose_backend(device, dtype)
        warn(f"Warning: attention by {failed} failed its trial ({fault}), so {slower} is used.", any_rank=True)
    if not _has_fused_kernel(device, dtype):
        remedy = "use few frames" if dtype == torch.float32 else 'train.precision = "float32" may have one'
        warn(
            f"Warning: this GPU has no fused attention kernel in {_name(dtype)}, so plain attention is used, whose "
            f"memory grows with the square of a video's length; {remedy}."
        )


def product_error(device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of a matrix product and a 3D convolution, and of their gradients."""
    product = _error(F.linear, F.linear, [(64, 256), (128, 256)], device, dtype)
    return max(product, _error(F.conv3d, F.conv3d, [(1, 8, 3, 8, 8), (8, 8, 3, 3, 3)], device, dtype))


def attention_error(device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of the attention kernels in use, on samples of equal and of unequal lengths."""
    chosen = kernels.choose_backend(device, dtype)
    return max(
        _error(
            partial(kernels.attend_by, backend, valid=valid),
            partial(_plain_attention, valid=valid),
            [_ATTENTION] * 3,
            device,
            dtype,
        )
        for backend in {chosen, kernels.for_length(chosen, 1)}
        for valid in (None, _VALID)
    )


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, valid: Sequence[int] | None) -> Tensor:
    """softmax(QKᵀ / √width) V, written out."""
    scores = torch.einsum("bqhw,bkhw->bhqk", query, key) / query.shape[3] ** 0.5
    if valid:
        padding = torch.arange(key.shape[1]) >= torch.tensor(valid)[:, None]
        scores = scores.masked_fill(padding[:, None, None], -torch.inf)
    return torch.einsum("bhqk,bkhw->bqhw", scores.softmax(3), value)


@torch.enable_grad()
def _error(
    call: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    shapes: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """The relative error of `call` on the device against `reference` on the CPU. It is infinite if a value is NaN."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def results(function: Callable[..., Tensor], place: torch.device, kind: torch.dtype) -> list[Tensor]:
        own = [each.to(place, kind, copy=True).requires_grad_() for each in inputs]
        output = function(*own)
        gradients = torch.autograd.grad(output.float().square().sum(), own)
        return [each.detach().float().cpu() for each in (output, *gradients)]

    pairs = zip(results(call, device, dtype), results(reference, torch.device("cpu"), torch.float32), strict=True)
    return max(
        float(((found - exact).norm() / exact.norm()).nan_to_num(torch.inf, torch.inf)) for found, exact in pairs
    )


def _fault(measure: Callable[[torch.dtype], float], dtype: torch.dtype) -> str | None:
    try:
        error = measure(dtype)
    except Exception as failure:  # the exception's type depends on the kernel's library
        if exhausted(failure):
            raise
        return str(failure).partition("\n")[0][:160] or type(failure).__name__
    return None if error <= TOLERANCES[dtype] else f"its results are off by {error:.1e} of their size"


def _has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    heads = torch.zeros(_ATTENTION, device=device, dtype=dtype).transpose(1, 2)
    try:
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(_FUSED):  # torch warns of each that it passes over
            F.scaled_dot_product_attention(heads, heads, heads)
    except RuntimeError:
        return False
    return True


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
