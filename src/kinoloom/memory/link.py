"""Copies between the host and a device that overlap with its arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor


class Link:
    """On a GPU, copies have a stream of their own. On a CPU they are plain copies, so the same logic runs in tests."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def host_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=self.stream is not None)

    def copy(self, targets: list[Tensor], sources: list[Tensor]) -> Callable[[], object]:
        """Begin once the work queued so far is done. Work queued after the returned call waits for the copies."""
        if self.stream is None:
            torch._foreach_copy_(targets, sources)
            return lambda: None
        self.stream.wait_stream(torch.cuda.current_stream())
        with self.stream:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self.stream.record_event().wait
