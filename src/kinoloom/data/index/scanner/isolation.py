"""Running work in separate processes, so that a decoder that hangs or crashes costs only one file."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from kinoloom.core.workers import PROCESSES, Item, Result, cores, ignore_stop_signals, interrupt_deferred

_ALARM = getattr(signal, "SIGALRM", None)
_timer = threading.Lock()  # a process has only one


@dataclass(frozen=True)
class Lost:
    """The result of an item whose worker process died."""

    exit_code: int

    @property
    def timed_out(self) -> bool:
        return -self.exit_code == _ALARM


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End this worker if the block takes longer. The kernel does it, so it works inside a decoder's own loop."""
    if not _ALARM:
        yield
        return
    with _timer:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def isolated_map(
    function: Callable[[Item], Result], items: Sequence[Item], done: Callable[[Item, Result | Lost], None] | None = None
) -> list[Result | Lost]:
    """`map` on every core. A worker has one item at a time, so it is known which one ended it.

    `done` is told of each result as it arrives.
    """
    results: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))
    busy: dict[Connection, _Worker] = {}

    def begin(worker: _Worker | None) -> None:
        if (place := next(waiting, None)) is not None:
            with nullcontext() if worker else interrupt_deferred():
                worker = worker or _Worker(function, items)
                busy[worker.pipe] = worker
            worker.begin(place)
        elif worker:
            worker.end()

    try:
        for _ in range(cores()):
            begin(None)
        while busy:
            ready = wait(list(busy))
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


class _Worker:
    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_serve, args=(function, items, theirs, self.pipe), daemon=True)
        self._process.start()
        theirs.close()
        self.place = 0

    def begin(self, place: int) -> None:
        self.place = place
        with suppress(OSError):  # it has ended, which `result` reports
            self.pipe.send(place)

    def result(self) -> Any:
        try:
            result, error = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            self.end()
            return Lost(self._process.exitcode)
        if error:
            raise error
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(function: Callable[[Any], Any], items: Sequence[Any], pipe: Connection, parents: Connection) -> None:
    parents.close()  # so that the pipe ends when the parent does
    ignore_stop_signals()
    if _ALARM:
        signal.signal(_ALARM, signal.SIG_DFL)
    with suppress(EOFError, OSError):
        while True:
            item = items[pipe.recv()]
            try:
                answer: tuple[Any, Exception | None] = function(item), None
            except Exception as error:
                answer = None, error
            pipe.send(answer)
