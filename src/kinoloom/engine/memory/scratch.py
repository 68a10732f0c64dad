"""A temporary file for swapped weights that were cast or quantized on loading, and do not fit in host memory."""

import mmap
import shutil
import weakref
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.io.console import byte_size
from kinoloom.io.tensors.mapped import view

_SLACK_BYTES = 1 << 20
"""For the gaps that align each tensor."""


class Scratch:
    """A memory-mapped temporary file of tensors. It has no name, so the system frees it however the process ends."""

    def __init__(self, folder: Path | None, size: int) -> None:
        folder = folder or Path(gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(folder).free) < size:
            raise InputError(
                f"The swapped weights need {byte_size(size)} under {folder}, which has {byte_size(free)} free; "
                "set cache.path to a larger disk, or use a file that is already quantized."
            )
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size + _SLACK_BYTES)
        self._mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._end = 0

    def keep(self, tensor: Tensor) -> Tensor:
        """Write a tensor, and return a read-only view of it."""
        start = self._file.seek(self._end + -self._end % tensor.itemsize)
        self._end = start + self._file.write(tensor.contiguous().view(torch.uint8).numpy().data)
        self._file.flush()
        return view(self._mapped, start, tensor.shape, tensor.dtype)
