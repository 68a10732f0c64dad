"""What the benchmarks share: one thread, CPU time, and ratios taken within a round."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate


def arguments(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def spread(values: Sequence[float]) -> str:
    """The median and the range, as text."""
    return f"{statistics.median(values):5.2f} ({min(values):.2f}–{max(values):.2f})"


def compare(
    title: str, cases: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.process_time
) -> None:
    """Time the cases in turn, so that a busy machine widens the spread without favouring one. The first is ours."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            start = clock()
            case()
            seconds[name].append(clock() - start)
    first = next(iter(cases))
    print(f"\n{title:48}{'Seconds':22}÷ {first}")
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, seconds[first], strict=True)]
        print(f"{name:48}{spread(times):22}{spread(ratios)}", flush=True)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that torch's CPU allocator holds during `work`, beyond what it held before."""
    import torch

    gc.collect()  # earlier garbage, freed on the way, would be taken off the count
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
