"""Running work in separate processes, so that a decoder that hangs or crashes costs only one file."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from ctypes import c_double
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from kinoloom.core.errors import KinoloomError
from kinoloom.core.workers import PROCESSES, Item, Result, Worker, cores, interrupt_deferred

_POLL_SECONDS = 0.25
_STARTING = math.nan
_MOST_WORKERS = 60 if sys.platform == "win32" else sys.maxsize
"""Windows cannot wait for more pipes at once."""

_deadline = c_double(math.inf)
"""In a worker, the time by the monotonic clock at which its parent ends it. The two share this memory."""
_timer = threading.Lock()  # a worker has only one deadline


@dataclass(frozen=True)
class Lost:
    """The result of an item whose worker process died."""

    exit_code: int
    timed_out: bool = False


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End this worker if the block takes longer. Its parent does it, so it works inside a decoder's own loop."""
    with _timer:
        _deadline.value = time.monotonic() + seconds
        try:
            yield
        finally:
            _deadline.value = math.inf


def isolated_map(
    function: Callable[[Item], Result], items: Sequence[Item], done: Callable[[Item, Result | Lost], None] | None = None
) -> list[Result | Lost]:
    """`map` on every core. A worker has one item at a time, so it is known which one ended it.

    `done` is told of each result as it arrives.
    """
    results: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))
    busy: dict[Any, _TimedWorker] = {}

    def begin(worker: _TimedWorker | None) -> None:
        if (place := next(waiting, None)) is not None:
            with nullcontext() if worker else interrupt_deferred():
                worker = worker or _TimedWorker(function, items)
                busy[worker.pipe] = worker
            worker.begin(place)
        elif worker:
            worker.end()

    try:
        for _ in range(min(cores(), _MOST_WORKERS)):
            begin(None)
        while busy:
            ready = wait(list(busy), _POLL_SECONDS)
            for worker in busy.values():
                worker.end_if_overdue()
            for worker in [busy[pipe] for pipe in busy if pipe in ready]:
                place = worker.place
                result = results[place] = worker.result()
                del busy[worker.pipe]
                begin(None if isinstance(result, Lost) else worker)
                if done:
                    done(items[place], result)
    finally:
        for worker in busy.values():
            worker.end()
    return results


class _TimedWorker(Worker):
    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._deadline, self._timed_out = PROCESSES.RawValue(c_double, _STARTING), False
        super().__init__(partial(_call_at, function, items), partial(_adopt_deadline, self._deadline))
        self.place = 0

    def begin(self, place: int) -> None:
        self.place = place
        self.send(place)

    def end_if_overdue(self) -> None:
        if self._deadline.value < time.monotonic():
            self._timed_out = True
            self.process.kill()

    def result(self) -> Any:
        try:
            result, error = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            self.end()
            return self._lost()
        if self._timed_out:  # it answered just as it was ended, and must be given no other item
            self.end()
            return self._lost()
        if error:
            raise error
        return result

    def _lost(self) -> Lost:
        code = self.process.exitcode
        if math.isnan(self._deadline.value) and code > 0:  # no fault of the item's, which must not be rejected for it
            raise KinoloomError(f"A worker process could not start (exit code {code}); see its own error above.")
        return Lost(code, self._timed_out)


def _call_at(function: Callable[[Any], Any], items: Sequence[Any], place: int) -> Any:
    return function(items[place])


def _adopt_deadline(deadline: c_double) -> None:
    global _deadline
    _deadline, deadline.value = deadline, math.inf
