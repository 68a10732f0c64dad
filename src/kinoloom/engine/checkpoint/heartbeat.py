"""A training job's hold on its run: it keeps others out, says how far it is, and hears what they ask of it."""

import math
import os
import secrets
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.files import write_text
from kinoloom.core.workers import Ranks
from kinoloom.engine.checkpoint import status
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.checkpoint.status import Phase, Request, Status
from kinoloom.io import storage
from kinoloom.io.console import say, warn

_PUBLISH_SECONDS = 60
_STEPS_TIMED = 500
"""The time left is reckoned from this many of the latest steps, with the saves and validations between them."""
_SEEN_SECONDS = 65
"""NFS remembers for up to a minute that a file is absent."""

# A worker that is forked in the middle of a request would inherit the locks of the TLS library and the resolver.
_beating = threading.Lock()
if sys.platform != "win32":
    os.register_at_fork(before=_beating.acquire, after_in_parent=_beating.release, after_in_child=_beating.release)


class Heartbeat:
    """Keeps a run's status, and writes it from a thread. Every rank has one, and only rank 0's is ever `held`."""

    def __init__(self, run: Run, *, can_sample: bool = False) -> None:
        self.run, self.status = run, Status(secrets.token_hex(8), socket.gethostname(), can_sample=can_sample)
        self._requests: deque[Request] = deque()
        self._step_times: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._ending, self._threads = threading.Event(), list[threading.Thread]()
        self._rival: Status | None = None
        self._before: Status | None = None
        self._refused = self._stopping = False
        self._listened = time.monotonic()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take the run for the length of the block, and record how that ends."""
        with self.run.lock():
            self._before = self._await_turn()
            if self.run.mirror:
                write_text(status.job_file(self.run), self.status.job)
            self._write()
            self._threads = [self._repeat(self._beat, status.BEAT_SECONDS)]
            try:
                self.run.fetch_to_train()
                if self.run.mirror:
                    self._threads.append(self._repeat(self._publish, _PUBLISH_SECONDS))
                yield
                self.run.publish()
            except KeyboardInterrupt:
                self._end_at_once(state="stopped")
                raise
            except BaseException as error:
                self._refused = isinstance(error, InputError) and self.status.phase == "starting"
                self.fail(str(error) if isinstance(error, KinoloomError) else f"{type(error).__name__}: {error}")
                raise
            self._end(state="finished" if self.status.step >= (self.status.steps or math.inf) else "stopped")

    def fail(self, message: str) -> None:
        """Record the error that ends the job, which may be another rank's."""
        self._end_at_once(state="failed", error=storage.redact(message))

    def note(self, **values: Any) -> None:
        """Set some of the fields of `Status`."""
        self.status = replace(self.status, **values)

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """Be in `phase` for the length of the block. After an error the job stays in it, as that is where it failed."""
        before = self.status.phase
        self.note(phase=phase)
        yield
        self.note(phase=before)

    def note_step(self, step: int, loss: float) -> None:
        times, left = self._step_times, None
        times.append(time.monotonic())
        if len(times) > 1 and self.status.steps:
            left = round((times[-1] - times[0]) / (len(times) - 1) * (self.status.steps - step), 1)
        self.note(step=step, loss=loss if math.isfinite(loss) else None, seconds_left=left, stepped=time.time())

    def take_requests(self) -> set[Request]:
        """What has been asked since the last call. It raises if another job has taken the run."""
        if self._rival:
            raise KinoloomError(
                f"A job on {self._rival.host} has taken over {self.run.location}, as this one could not be heard for "
                f"{status.SILENCE_SECONDS:g} seconds; let that one go on."
            )
        requests = {self._requests.popleft() for _ in range(len(self._requests))}
        if requests >= {"sample", "stop"}:  # a job that stops makes no videos, so the stop waits for a step
            self._requests.append("stop")
            requests.remove("stop")
        return requests

    def stopping(self) -> bool:
        """Whether the job has been asked to stop, for work that ranks do apart. The others learn it after rank 0."""
        if not self._threads and not self._stopping and time.monotonic() - self._listened > status.BEAT_SECONDS:
            stored, self._listened = Status.read(self.run), time.monotonic()
            self._stopping = bool(stored and stored.stopping)
        return self._stopping

    def check_seen(self, ranks: Ranks) -> None:
        """Refuse a run folder that is on each node's own disk. A network file system may show a new file late."""
        job = ranks.on_rank0(lambda: self.status.job)
        if ranks.rank == 0 or self.run.mirror:
            return
        deadline = time.monotonic() + _SEEN_SECONDS
        while not ((seen := Status.read(self.run)) and seen.job == job):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self.status.host} does not see what rank 0 writes in {self.run.location}; put output and "
                    "cache.path on a file system that all nodes share, or on an object store, as s3://bucket/folder."
                )
            time.sleep(0.2)

    def _await_turn(self) -> Status | None:
        """The last job's status, once that job is known to have ended. A store has no locks, so it is listened for."""
        last = Status.read(self.run)
        if last and last.state == "running" and self.run.mirror and not last.is_from_here(self.run):
            say(f"A job on {last.host} was training {self.run.location}; making sure that it has ended")
            now = status.next_status(self.run, last)
            if now and now.state == "running":
                raise InputError(
                    f"A job on {now.host} is training {self.run.location}; let it finish, stop it with "
                    "`kinoloom ask`, or set another output."
                )
        return last

    def _repeat(self, work: Callable[[], None], seconds: float) -> threading.Thread:
        def repeat() -> None:
            while not self._ending.wait(seconds) and not self._rival:
                with suppress(KinoloomError, OSError):  # the next save meets the same fault, and reports it
                    work()

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        return thread

    def _beat(self) -> None:
        with _beating:
            if self._still_held():
                self._write()
                requests = status.collect_requests(self.run, self.status.job)
                self._stopping |= "stop" in requests
                self._requests += requests

    def _publish(self) -> None:
        if self.status.stepped and self._still_held():
            self.run.publish()

    def _still_held(self) -> bool:
        if self.run.mirror and (stored := Status.read(self.run)) and stored.job != self.status.job:
            self._rival = stored
        return not self._rival

    def _write(self) -> None:
        replace(self.status, stopping=self._stopping, updated=time.time()).write(self.run)

    def _end_at_once(self, **values: Any) -> None:
        with storage.outlasting_outages(0):
            self._end(**values)

    def _end(self, **values: Any) -> None:
        """Write the last status. A command that was refused leaves that of a run which has begun as it found it."""
        if not self._threads:
            return
        self._ending.set()
        self._threads[0].join()
        self.note(seconds_left=None, **values)
        try:
            if not self._still_held():
                return
            if not (self._refused and self.run.record):
                self._write()
            elif self._before:
                self._before.write(self.run)
            else:
                storage.remove(status.status_file(self.run))
        except (KinoloomError, OSError) as error:
            warn(f"The run's status could not be written, so it will look killed: {error}")
