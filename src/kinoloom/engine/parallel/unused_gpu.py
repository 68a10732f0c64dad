"""Noticing a GPU that torch cannot use, before days are spent on the CPU."""

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from kinoloom.io.console import warn

_DEVICES = Path("/dev")
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@cache
def warn_of_unused_gpu() -> None:
    """Warn, once in a process, if the machine has a GPU that torch cannot use."""
    if fault := unused_gpu():
        warn(f"Warning: {fault}")


def unused_gpu() -> str | None:
    """Why this machine's GPU is idle, with the remedy. None if torch has it, if there is none, or if it was hidden."""
    hidden = any(os.environ.get(name) in ("", "-1") for name in _HIDING)
    if torch.cuda.is_available() or hidden or not (gpu := _gpu()):
        return None
    if torch.version.cuda or torch.version.hip:
        platform = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        fault = f"is built for {platform} and cannot reach it"
        remedy = "Update the driver, or install a build that suits it"
    else:
        fault, remedy = "is a CPU build", "Install a build for the GPU"
    return (
        f"This machine has {gpu}, but torch {torch.__version__} {fault}, so all work is done on the CPU, far more "
        f"slowly. {remedy}: `pip install --force-reinstall torch --index-url URL`, with the URL that "
        "https://pytorch.org/get-started/locally/ gives for your driver. CUDA_VISIBLE_DEVICES=-1 silences this."
    )


def _gpu() -> str | None:
    """A phrase that names the machine's first GPU, from `nvidia-smi` or else the driver's device files."""
    if tool := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = [tool, "--query-gpu=name", "--format=csv,noheader"]
            if names := subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.strip():
                return f"a GPU ({names.splitlines()[0]})"
    if any(_DEVICES.glob("nvidia[0-9]*")):
        return "an NVIDIA GPU"
    return "an AMD GPU" if (_DEVICES / "kfd").exists() else None
