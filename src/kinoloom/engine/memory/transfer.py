"""Copies between pinned host memory and a GPU that overlap with its computation."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

PAGE_BYTES = 128 << 20
"""Host memory is pinned in pieces of at most this size, as torch rounds each piece up to a power of two."""


def pinned_bytes(size: int) -> int:
    """The host memory that pinning `size` bytes takes."""
    pages, rest = divmod(size, PAGE_BYTES)
    return pages * PAGE_BYTES + (rest and 1 << (rest - 1).bit_length())


class CopyEvent(Protocol):
    """Marks the end of a copy, as a CUDA event does."""

    def wait(self) -> object:
        """Make work that is queued on the current stream from now on wait for the copy."""

    def synchronize(self) -> object:
        """Block the host until the copy is done."""


class CopyStream:
    """A side CUDA stream for copies. On a CPU they are plain copies, so the same logic runs in tests."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pinned_like(self, tensor: Tensor) -> Tensor:
        """An empty host tensor like `tensor`, in pinned memory if there is a GPU."""
        return torch.empty_like(tensor, device="cpu", pin_memory=self.stream is not None)

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> CopyEvent:
        """Start asynchronous copies, which wait for the work queued so far on the current stream."""
        if self.stream is None:
            torch._foreach_copy_(targets, sources)
            return torch.cpu.Event()
        self.stream.wait_stream(torch.cuda.current_stream())
        with self.stream:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self.stream.record_event()


def pages_of(tensor: Tensor) -> list[Tensor]:
    """A tensor in pieces that can be pinned with no waste but in the last: views, if it is contiguous."""
    return [tensor] if tensor.nbytes <= PAGE_BYTES else list(tensor.flatten().split(PAGE_BYTES // tensor.itemsize))


@dataclass
class _Buffer:
    data: Tensor
    used: int = 0
    last_copy: Any = None
    """The event of the last copy out of this buffer, which must end before the buffer is reused."""


class PinnedRing:
    """A ring of pinned buffers, through which tensors go from pageable or memory-mapped memory to the GPU."""

    def __init__(self, copier: CopyStream, size: int) -> None:
        """`size` is how many bytes the host may run ahead of the GPU."""
        self.copier = copier
        count, page = self.layout(size)
        empty = torch.empty(page, dtype=torch.uint8, device="meta")
        self._ring = deque(_Buffer(copier.pinned_like(empty)) for _ in range(count))

    @staticmethod
    def layout(size: int) -> tuple[int, int]:
        """How many buffers there are, and the bytes of each."""
        page = min(pinned_bytes(size), PAGE_BYTES)
        return max(math.ceil(size / page), 2), page

    def send(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> CopyEvent:
        """Copy matrices to the GPU, some rows at a time, casting each to its target's dtype on the way."""
        for target, source in zip(targets, sources, strict=True):
            while len(target):
                staged = self._reserve(target)
                rows = len(staged)
                self._ring[0].last_copy = self.copier.copy([target[:rows]], [staged.copy_(source[:rows])])
                target, source = target[rows:], source[rows:]
        return self._ring[0].last_copy

    def _reserve(self, matrix: Tensor) -> Tensor:
        """Room for a matrix's first rows. Buffers are filled to the end, or the host could run less far ahead."""
        row = matrix[0].nbytes
        if self._ring[0].used + row > len(self._ring[0].data):
            self._ring.rotate(-1)
            if self._ring[0].last_copy is not None:
                self._ring[0].last_copy.synchronize()
            self._ring[0].used = 0
        buffer = self._ring[0]
        free = buffer.data[buffer.used :]
        size = min(len(free) // row, len(matrix)) * row
        buffer.used += math.ceil(size / 64) * 64  # so that any type is aligned
        return free[:size].view(matrix.dtype).view(-1, *matrix.shape[1:])
