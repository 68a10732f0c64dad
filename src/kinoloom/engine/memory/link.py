"""Copies between the host and a GPU that overlap with its arithmetic."""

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


class Arrival(Protocol):
    """The end of a copy."""

    def wait(self) -> object:
        """Hold back the work that is queued on the device from now on."""

    def synchronize(self) -> object:
        """Hold back the host."""


class Link:
    """On a GPU, copies have a stream of their own. On a CPU they are plain copies, so the same logic runs in tests."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def host_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=self.stream is not None)

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> Arrival:
        """Begin once the work queued so far is done."""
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
    read: Any = None
    """The arrival of the last copy from it."""


class Staging:
    """A ring of pinned buffers, through which tensors go from ordinary or mapped memory to the device."""

    def __init__(self, link: Link, size: int) -> None:
        """The host can run `size` bytes ahead of the device."""
        self.link = link
        count, page = self.layout(size)
        empty = torch.empty(page, dtype=torch.uint8, device="meta")
        self._ring = deque(_Buffer(link.host_like(empty)) for _ in range(count))

    @staticmethod
    def layout(size: int) -> tuple[int, int]:
        """How many buffers there are, and the bytes of each."""
        page = min(pinned_bytes(size), PAGE_BYTES)
        return max(math.ceil(size / page), 2), page

    def send(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Arrival:
        """Copy matrices, some rows at a time, converting each to its target's type on the way."""
        for target, source in zip(targets, sources, strict=True):
            rows = len(self._ring[0].data) // target[0].nbytes
            for part, values in zip(target.split(rows), source.split(rows), strict=True):
                staged = self._room(part.nbytes).view(part.dtype).view(part.shape).copy_(values)
                self._ring[0].read = self.link.copy([part], [staged])
        return self._ring[0].read

    def _room(self, size: int) -> Tensor:
        if self._ring[0].used + size > len(self._ring[0].data):
            self._ring.rotate(-1)
            if self._ring[0].read is not None:
                self._ring[0].read.synchronize()
            self._ring[0].used = 0
        buffer = self._ring[0]
        start, buffer.used = buffer.used, buffer.used + math.ceil(size / 64) * 64  # so that any type is aligned
        return buffer.data[start : start + size]
