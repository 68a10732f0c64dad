"""Finding the rank that the others wait for.

A step takes equally long on every rank, as its collectives hold them together. So each rank times only work in which it
waits for no other: loading its samples, and its forward passes without FSDP's all-gathers.
"""

import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean, median_low
from typing import Any, NamedTuple

import torch

from kinoloom.engine.parallel.world import World
from kinoloom.families.network import Network
from kinoloom.io.console import warn

_STEPS_IN_A_ROW = 5
_STEPS_BETWEEN_WARNINGS = 1000
_SLOWER = 1.25
"""A slow rank takes this many times as long as the median rank, and the difference is `_SHARE_OF_STEP` of the step."""
_SHARE_OF_STEP = 0.05


class OwnTime(NamedTuple):
    """The seconds of a step that one rank spent on its own."""

    loading: float
    computing: float
    host: str

    @property
    def seconds(self) -> float:
        return self.loading + self.computing


class RankClock:
    """Times a step up to its first backward pass, and each later forward pass. On a GPU it does so with events."""

    def __init__(self, network: Network, world: World) -> None:
        self.network, self.world, self.device = network, world, world.device
        self._stragglers = Stragglers()
        self._marks: list[Any] = []
        """When it started and stopped, in turn."""

    @contextmanager
    def timing(self) -> Iterator[None]:
        if self.world.size == 1:
            yield
            return
        self._marks.clear()
        self._start()
        with ExitStack() as hooks:
            for module in (self.network, *self.network.blocks()):  # FSDP's own hook runs between these two
                hooks.enter_context(module.register_forward_pre_hook(self._stop, prepend=True))
                hooks.enter_context(module.register_forward_pre_hook(self._start))
            hooks.enter_context(self.network.register_forward_hook(self._stop))
            yield

    def compare(self, step: int, seconds: float, loading: float) -> dict[str, Any]:
        """What the log says of the slowest rank in a step that the device has finished. Every rank calls it."""
        if self.world.size == 1:
            return {}
        spans = zip(self._marks[::2], self._marks[1::2], strict=False)
        own = sum(start.elapsed_time(end) / 1000 if self.device.type == "cuda" else end - start for start, end in spans)
        return self._stragglers.note(step, seconds, self.world.gather(OwnTime(loading, own, socket.gethostname())))

    def _start(self, *_: object) -> None:
        if len(self._marks) % 2 == 0:
            self._mark()

    def _stop(self, *_: object) -> None:
        if len(self._marks) % 2:
            self._mark()

    def _mark(self) -> None:
        if self.device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())


class Stragglers:
    """Names each step's slowest rank, and warns of one that is much the slowest for several steps in a row."""

    def __init__(self) -> None:
        self._lags = deque[tuple[int | None, float]](maxlen=_STEPS_IN_A_ROW)
        self._warned: dict[int, int] = {}

    def note(self, step: int, seconds: float, times: Sequence[OwnTime]) -> dict[str, Any]:
        """The step's entries for `metrics.jsonl`, from its `seconds` and each rank's own."""
        rank = max(range(len(times)), key=lambda each: times[each].seconds)
        own, usual = times[rank], median_low(each.seconds for each in times)
        lag = own.seconds - usual
        self._lags.append((rank if own.seconds > _SLOWER * usual and lag > _SHARE_OF_STEP * seconds else None, lag))
        ranks, lags = zip(*self._lags, strict=True)
        if ranks == (rank,) * _STEPS_IN_A_ROW and step >= self._warned.get(rank, 0):
            self._warned[rank] = step + _STEPS_BETWEEN_WARNINGS
            loads = own.loading - median_low(each.loading for each in times) > lag / 2
            cause = (
                "loading data; check its disk, network and CPU" if loads else "computing; check its GPU and its load"
            )
            warn(
                f"The others wait for rank {rank}, on {own.host}: it has been slow for {_STEPS_IN_A_ROW} steps in a "
                f"row, by {fmean(lags):.2g} s a step. It loses the time in {cause}."
            )
        return {"slowest_rank": rank, "slowest_rank_lag_seconds": lag}
