"""How fast training goes, and how much memory it takes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean

import torch

from kinoloom.core.gpus import peak_flops
from kinoloom.core.machine import polling, process_bytes
from kinoloom.engine.cache.cache import Sample
from kinoloom.engine.parallel.world import World
from kinoloom.io.console import byte_size, say

_STEPS_AVERAGED = 20
"""The time of a step is shown as a mean, since a step of clips can take a hundred times as long as one of stills."""


class Meter:
    """Measures each step's throughput, peak memory and model FLOPs utilisation (MFU), and profiles step `profile`.

    `flops` counts the FLOPs of training on some samples. It is called only on rank 0, and only on a known GPU.
    """

    def __init__(
        self, world: World, profile: int | None, folder: Path, flops: Callable[[Sequence[Sample]], float]
    ) -> None:
        self.world, self.device, self.profile, self.folder, self.flops = world, world.device, profile, folder, flops
        measured = world.rank == 0 and self.device.type == "cuda"
        self.ceiling = peak_flops(torch.cuda.get_device_name(self.device)) if measured else None
        self._latest: dict[str, float] = {}
        self._seconds = deque[float](maxlen=_STEPS_AVERAGED)
        self._host_peak = 0

    def read(self, seconds: float, waited: float, tokens: int, samples: Sequence[Sample]) -> dict[str, float]:
        """A step's figures, as `metrics.jsonl` names them. `samples` are this rank's own."""
        self._seconds.append(seconds)
        self._latest = {
            "seconds": seconds,
            "data_wait_seconds": waited,
            "tokens_per_second": tokens / seconds,
            "peak_memory_bytes": float(self._peak()),
        }
        if self.ceiling:
            self._latest["mfu"] = self.flops(samples) / self.world.sequence.size / seconds / self.ceiling
        return self._latest

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        """Wrap a step: on a CPU, follow its memory, and if it is the step to profile, write a trace of it."""
        memory = nullcontext() if self.device.type == "cuda" else polling(self._note_host_peak)
        with memory, self._profiling(step) if step == self.profile else nullcontext():
            yield

    @contextmanager
    def _profiling(self, step: int) -> Iterator[None]:
        """Write this rank's trace of the block, which Perfetto opens."""
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            yield
        path = self.folder / "profile" / f"step-{step}-rank-{self.world.rank}.json.gz"
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
        say(f"Wrote a trace of step {step} to {path}")

    def __str__(self) -> str:
        latest = self._latest
        mfu = f"  MFU {latest['mfu']:.0%}" if "mfu" in latest else ""
        seconds, memory = fmean(self._seconds), byte_size(latest["peak_memory_bytes"])
        pace = f"{seconds:,.{2 if seconds < 10 else 0}f} s/step"
        return f"{pace}  {memory}  {latest['tokens_per_second']:,.0f} tokens/s{mfu}"

    def _peak(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return self._host_peak

    def _note_host_peak(self) -> None:
        self._host_peak = max(self._host_peak, process_bytes())
