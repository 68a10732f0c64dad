"""The software and hardware that a check ran on, and whether they compute correctly."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from kinoloom.core.machine import GIB, Machine
from kinoloom.core.workers import cores
from kinoloom.engine.parallel.unused_gpu import unused_gpu
from kinoloom.families import trials
from kinoloom.families.kernels import choose_backend
from kinoloom.tools.checks.findings import Verdict

_PACKAGES = ("kinoloom", "torch", "diffusers", "transformers", "peft", "av", "bitsandbytes", "gguf", "torchao")


def versions() -> dict[str, str]:
    """The versions of Python, and of the packages that affect results."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | {"torch": str(torch.__version__)}  # only this names its build, such as +cu130


def hardware(device: torch.device) -> str:
    """One line on the platform, memory and GPU. It leaves out the host's name."""
    machine = Machine.of(device)
    host = f"{platform.platform()}, {cores()} cores, {machine.host_bytes / GIB:.1f} GiB"
    if machine.gpu_bytes is None:
        return f"{host}, no GPU in use"
    gpu = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{host}; {gpu.name} (capability {gpu.major}.{gpu.minor}), {machine.gpu_bytes / GIB:.1f} GiB, {runtime}"


def check_device(device: torch.device, dtype: torch.dtype) -> Verdict:
    """Check that torch can use the machine's GPU, if there is one, and computes correctly in `dtype`."""
    if fault := unused_gpu():
        return Verdict("failed", fault)
    trials.try_products(device, dtype)
    error, kind = trials.product_error(device, dtype), str(dtype).removeprefix("torch.")
    return Verdict("passed", f"{device} computes in {kind}, with an error of {error:.1e}", {"error": error})


def check_kernels(device: torch.device, dtype: torch.dtype) -> Verdict:
    """Check that training's attention kernel agrees with plain attention, forward and backward."""
    fastest = choose_backend(device, dtype)
    if device.type == "cuda":
        trials.try_kernels(device, dtype)
    used, error, most = choose_backend(device, dtype), trials.attention_error(device, dtype), trials.TOLERANCES[dtype]
    detail = f"{used} differs from plain attention by {error:.1e} (at most {most:.0e})"
    if used != fastest:
        detail += f"; it stands in for {fastest}, which failed"
    if not error <= most:
        return Verdict("failed", f"{detail}; install another build of torch.", {"error": error})
    return Verdict("passed", detail, {"error": error})
