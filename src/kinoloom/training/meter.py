"""How fast training goes, and how much memory it takes."""

import resource
import sys

import torch

from kinoloom.console import byte_size


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._latest: dict[str, float] = {}

    def read(self, seconds: float, waited: float, tokens: int) -> dict[str, float]:
        """A step's figures, as `metrics.jsonl` names them."""
        self._latest = {
            "seconds": seconds,
            "data_wait_seconds": waited,
            "tokens_per_second": tokens / seconds,
            "peak_memory_bytes": float(self._peak()),
        }
        return self._latest

    def __str__(self) -> str:
        return f"{self._latest['tokens_per_second']:,.0f} tokens/s  {byte_size(self._latest['peak_memory_bytes'])}"

    def _peak(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
