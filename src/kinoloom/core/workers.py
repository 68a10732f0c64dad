"""Dividing work among worker processes, and among ranks."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import islice
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any, TypeVar

from kinoloom.core.errors import KinoloomError

Item = TypeVar("Item")
Result = TypeVar("Result")

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")]
"""Terminals and schedulers send these to a whole process group. Workers ignore them, and their parent decides."""

MOST_WORKERS = 60 if sys.platform == "win32" else sys.maxsize
"""Windows cannot wait for more processes at once."""

_function: Callable[[Any], Any]
_handed: list[tuple[Callable[[], Any], Callable[[Any], None]]] = []


def hand_to_workers(pack: Callable[[], Item], adopt: Callable[[Item], None]) -> None:
    """Give spawned workers some of a module's state, which forked ones inherit. Each starts with `adopt(pack())`."""
    _handed.append((pack, adopt))


class _SpawnedWorker(SpawnProcess):
    """A fresh interpreter that behaves as a fork does: it has the handed state, and does not run the user's script."""

    def start(self) -> None:
        self._handed = [(adopt, pack()) for pack, adopt in _handed]
        # multiprocessing would run the main module again, and a script with no main guard would train in every worker.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main

    def __getstate__(self) -> bytes:
        return bytes(ForkingPickler.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        """Unpickle in a second stage, since its imports take seconds.

        By then the parent is free to start the next worker, and this one is deaf to Ctrl-C.
        """
        _ignore_stop_signals()
        vars(self).update(ForkingPickler.loads(state))

    def run(self) -> None:
        for adopt, state in self._handed:
            adopt(state)
        super().run()


class Spawning(SpawnContext):
    """How workers start on Windows, which cannot fork, and on macOS, where forking is unsafe."""

    Process = _SpawnedWorker


PROCESSES: Any = multiprocessing.get_context("fork") if sys.platform == "linux" else Spawning()


class Ranks:
    """The ranks that run a command together. This base class is a single process, and `World` is several."""

    rank: int = 0
    size: int = 1

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, on every rank."""
        return [value]

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's share of the items: every `size`-th, starting at `rank`."""
        return items[self.rank :: self.size]

    def collect(self, results: Sequence[Result]) -> list[Result]:
        """The results of every rank's `share`, in the order of the items.

        With two ranks and the items a, b, c, rank 0 passes [f(a), f(c)] and rank 1 [f(b)]. Both get [f(a), f(b), f(c)].
        """
        shares = self.gather(results)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def on_rank0(self, work: Callable[[], Result]) -> Result:
        """Call `work` on rank 0 only, and return its result on every rank."""
        return work()


def world_size() -> int:
    """How many ranks torchrun has started, before they have joined."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def cores() -> int:
    """How many CPU cores this rank may use: an equal share of its node's."""
    total = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(total // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


@contextmanager
def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int | None = None
) -> Iterator[Iterator[Result]]:
    """`map` in worker processes, which start at once and stay `ahead` items in front. With no workers, plain `map`.

    Workers are forked where that is safe, so they share the parent's tables instead of copying them. Elsewhere
    `function` is pickled. They must not use torch.
    """
    if workers == 0:
        yield map(function, items)
        return
    pool = ProcessPoolExecutor(min(workers, MOST_WORKERS), PROCESSES, initializer=_start, initargs=(function,))
    waiting = iter(items)
    pending: deque[Future[Result]] = deque()

    def results() -> Iterator[Result]:
        try:
            while pending:
                while not wait([pending[0]], timeout=1).done:
                    if not all(process.is_alive() for process in pool._processes.values()):
                        raise BrokenProcessPool  # the pool itself never notices a death in mid-message
                result = pending.popleft().result()
                pending.extend(pool.submit(_call, item) for item in islice(waiting, 1))
                yield result
        except BrokenProcessPool:
            raise KinoloomError(
                "A worker process was killed, most often for lack of memory; run again, with fewer workers if need be."
            ) from None

    try:
        first = list(islice(waiting, ahead or 2 * workers))
        with interrupt_deferred():
            pending.extend(pool.submit(_call, item) for item in first)
        yield results()
    finally:
        # A worker may be deep in a long read, and holds nothing worth waiting for. Once no one is left to write
        # results, the pool's thread stops waiting for the rest of one.
        for process in list(pool._processes.values()):
            process.kill()
        pool._result_queue._writer.close()  # type: ignore[attr-defined]
        pool.shutdown(cancel_futures=True)


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Defer Ctrl-C until the block ends. Python discards one that arrives during a fork."""
    arrived: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if arrived:
            signal.raise_signal(signal.SIGINT)


def follow_parent() -> None:
    """Make this worker ignore stop signals, and end when its parent process does, however that ends."""
    _ignore_stop_signals()
    threading.Thread(target=_exit_with, args=(multiprocessing.parent_process(),), daemon=True).start()


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    follow_parent()


def _exit_with(parent: multiprocessing.Process) -> None:
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
