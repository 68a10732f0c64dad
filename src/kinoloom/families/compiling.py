"""Whether `torch.compile` can work here. It needs Triton for a GPU, which torch for Windows comes without."""

import os
import shutil
import sys
from functools import cache
from importlib.util import find_spec

from kinoloom.io.console import warn


@cache
def can_compile(device_type: str, otherwise: str) -> bool:
    """Whether kernels can be compiled for `cuda` or `cpu`. If not, warn once of what is done `otherwise`."""
    windows = sys.platform == "win32"
    if device_type == "cuda":
        found, needed = bool(find_spec("triton")), "Triton"
        remedy = f"`pip install {'triton-windows' if windows else 'triton'}`, in the release that suits your torch"
    else:
        program = os.environ.get("CXX", "cl" if windows else "clang++" if sys.platform == "darwin" else "g++")
        found, needed = bool(shutil.which(program)), f"The C++ compiler {program}"
        remedy = "put it on the PATH, or name another in CXX"
    if not found:
        warn(f"Warning: {needed} is not installed, so {otherwise}. To change that, {remedy}.")
    return found
