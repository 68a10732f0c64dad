"""Dividing work among worker processes, and among ranks."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from queue import SimpleQueue
from types import ModuleType
from typing import Any, TypeVar

from kinoloom.core.errors import KinoloomError

Item = TypeVar("Item")
Result = TypeVar("Result")

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")]
"""Terminals and schedulers send these to a whole process group. Workers ignore them, and their parent decides."""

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

    @contextmanager
    def patience(self) -> Iterator[None]:
        """A block that every rank enters, and that may take one of them any time. All leave it together."""
        yield

    def agree(self, facts: Callable[[], Mapping[str, Any]]) -> None:
        """Raise `InputError`, naming what differs, unless every rank's `facts` are the same."""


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
    waiting = iter(items)
    first = list(islice(waiting, ahead or 2 * workers))
    started: list[Worker] = []
    idle: SimpleQueue[Worker] = SimpleQueue()

    def call(item: Item) -> Result:
        worker = idle.get()
        try:
            worker.send(item)
            result, error = worker.pipe.recv()
        except (EOFError, OSError):
            raise KinoloomError(
                "A worker process was killed, most often for lack of memory; run again, with fewer workers if need be."
            ) from None
        finally:
            idle.put(worker)
        if error:
            raise error
        return result

    def results(pending: deque[Future[Result]]) -> Iterator[Result]:
        while pending:
            while not wait([pending[0]], timeout=0.25).done:
                pass  # on Windows, Ctrl-C cannot break a wait that has no timeout
            result = pending.popleft().result()
            pending.extend(threads.submit(call, item) for item in islice(waiting, 1))
            yield result

    threads = ThreadPoolExecutor(workers)  # each waits on a worker's pipe, so results are read while the caller works
    try:
        for _ in first[:workers]:
            with interrupt_deferred():
                started.append(Worker(function))
            idle.put(started[-1])
        yield results(deque(threads.submit(call, item) for item in first))
    finally:
        for worker in started:
            worker.process.kill()  # it may be deep in a long read, and holds nothing worth waiting for
        threads.shutdown(cancel_futures=True)
        for worker in started:
            worker.end()


class Worker:
    """A process that calls `function` on each item sent to it, and answers on `pipe` with (result, error).

    It first calls `prepare`. It ignores stop signals, and ends when its parent does, however that ends.
    """

    def __init__(self, function: Callable[[Any], Any], prepare: Callable[[], None] | None = None) -> None:
        self.pipe, theirs = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=_serve, args=(function, prepare, theirs))
        self.process.start()
        theirs.close()
        Finalize(self, self.process.kill, exitpriority=0)  # if Ctrl-C skips `end`, Python would wait for it at exit

    def send(self, item: Any) -> None:
        with suppress(OSError):  # it has ended, which reading its answer will show
            self.pipe.send(item)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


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


def _serve(function: Callable[[Any], Any], prepare: Callable[[], None] | None, pipe: Connection) -> None:
    _ignore_stop_signals()
    threading.Thread(target=_exit_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    if prepare:
        prepare()
    with suppress(EOFError, OSError):
        while True:
            pipe.send(_answer(function, pipe.recv()))


def _answer(function: Callable[[Any], Any], item: Any) -> tuple[Any, Exception | None]:
    try:
        return function(item), None
    except Exception as error:
        if not isinstance(error, KinoloomError):  # a traceback does not survive pickling
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return None, error


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _exit_with(parent: multiprocessing.Process) -> None:
    parent.join()
    os._exit(1)
