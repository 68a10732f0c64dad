"""How long a step's transfers take, and how much of that is exposed, which is while nothing is being computed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

COMPUTING, OPTIMIZER = "computing", "optimizer"
"""Transfers that begin after a `record_function(OPTIMIZER)` are listed apart."""
_KINDS = {
    "all-gather": "nccl.*AllGather|^c10d::_?allgather",
    "reduce-scatter": "nccl.*ReduceScatter|^c10d::_?reduce_scatter",
    "all-reduce": "nccl.*AllReduce|^c10d::allreduce",
    "all-to-all": "nccl.*(SendRecv|AllToAll)|^c10d::alltoall",
    "other collectives": "^nccl|^c10d::",
    "copies to the GPU": "^Memcpy HtoD",
    "copies to the host": "^Memcpy DtoH",
}


class Span(NamedTuple):
    start: int
    end: int
    """In nanoseconds, like `start`."""
    kind: str


@dataclass(frozen=True)
class Exposure:
    seconds: float
    idle: float
    """The seconds with neither computation nor a transfer, in which a GPU waits for its host."""
    transfers: dict[str, tuple[int, float, float]]
    """For each kind: how many there were, their seconds, and how many of those were exposed."""

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Exposure":
        spans, by_kind = list(spans), defaultdict(list)
        for span in spans:
            by_kind[span.kind].append(span)
        computing = by_kind.pop(COMPUTING)
        transfers = {
            kind: (len(each), _covered(each), _covered(each + computing) - _covered(computing))
            for kind, each in sorted(by_kind.items())
        }
        seconds = (max(span.end for span in spans) - min(span.start for span in spans)) / 1e9
        return cls(seconds, seconds - _covered(spans), transfers)

    def __str__(self) -> str:
        lines = [f"  {f'A step of {self.seconds:.2f} s':28}{'Count':>7}{'Seconds':>9}{'Exposed':>9}{'Share':>8}"]
        for kind, (count, seconds, exposed) in self.transfers.items():
            lines.append(f"  {kind:28}{count:7}{seconds:9.3f}{exposed:9.3f}{exposed / self.seconds:8.1%}")
        return "\n".join([*lines, f"  {'waiting for the host':44}{self.idle:9.3f}{self.idle / self.seconds:8.1%}"])


def exposure_of(step: Callable[[], object], device: torch.device) -> Exposure:
    """Profile one step: by its kernels on a GPU, and by its operators and gloo's threads on a CPU."""
    on_gpu = device.type == "cuda"
    with torch.autograd.profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return Exposure.of(spans_of(events, on_gpu=on_gpu))


def spans_of(events: list[Any], *, on_gpu: bool) -> Iterator[Span]:
    """The spans of the profiler's events, which are in the order of their starts."""
    owner, called = "", COMPUTING
    for event in events:
        name = event.name()
        kind = next((owner + kind for kind, words in _KINDS.items() if re.search(words, name)), COMPUTING)
        if name == OPTIMIZER:
            owner = "the optimizer's "
        elif on_gpu:
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
                yield Span(event.start_ns(), event.end_ns(), kind)
        elif name.startswith("c10d::"):
            called = kind
        elif name.startswith("gloo:"):  # its own name can mislead, as it makes a reduce-scatter of an all-reduce
            yield Span(event.start_ns(), event.end_ns(), called)
        elif name.startswith("aten::"):
            yield Span(event.start_ns(), event.end_ns(), COMPUTING)


def _covered(spans: list[Span]) -> float:
    """The seconds that lie in at least one span."""
    total = reached = 0
    for start, end, _ in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total / 1e9
