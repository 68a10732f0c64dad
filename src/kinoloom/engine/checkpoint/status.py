"""A run's `status.json`, which its job writes every few seconds, and the requests that others leave for that job."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from kinoloom.core.files import check_format
from kinoloom.engine.checkpoint.run import Run
from kinoloom.io import storage

State = Literal["running", "stopped", "finished", "failed"]
Phase = Literal["starting", "cache", "loading", "train", "eval", "validation", "saving"]
Request = Literal["save", "sample", "stop"]

FORMAT = 1
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
"""A job that has written nothing for this long counts as killed."""


@dataclass(frozen=True)
class Status:
    """What the job that last trained a run said of itself. Times are seconds since 1970 on its own clock."""

    job: str
    """A random id."""
    host: str
    state: State = "running"
    phase: Phase = "starting"
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    error: str | None = None
    can_sample: bool = False
    stopping: bool = False
    """Whether it has been asked to stop."""
    stepped: float | None = None
    updated: float = 0

    @classmethod
    def read(cls, run: Run) -> "Status | None":
        """None if there is none, as in a run of the first release, or if a power cut has damaged it."""
        with suppress(storage.MissingError, ValueError, KeyError, TypeError):
            stored = json.loads(storage.read_bytes(status_file(run)))
            check_format(status_file(run), stored["format"], FORMAT)
            return cls(**{each.name: stored[each.name] for each in fields(cls)})
        return None

    def write(self, run: Run) -> None:
        storage.put_text(status_file(run), json.dumps({"format": FORMAT, **asdict(self)}, indent=1))

    def is_from_here(self, run: Run) -> bool:
        """Whether the job ran on this machine and this disk, so that the run's lock tells if it is alive."""
        if self.host != socket.gethostname():
            return False
        with suppress(OSError):
            return not run.mirror or job_file(run).read_text("ascii") == self.job
        return False


def status_file(run: Run) -> str:
    return f"{run.location}/status.json"


def job_file(run: Run) -> Path:
    """The file in a node's copy of a run that names the last job to train from that copy."""
    return run.folder / ".job"


def next_status(run: Run, last: Status) -> Status | None:
    """What is written after `last`, or None if the job stays silent for too long.

    Two machines' clocks may differ, so even a status that looks old is watched for a few beats.
    """
    seconds = min(max(last.updated + SILENCE_SECONDS - time.time(), 3 * BEAT_SECONDS), SILENCE_SECONDS)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        if (now := Status.read(run)) and now != last:
            return now
    return None


def leave_request(run: Run, job: str, request: Request) -> None:
    storage.put_text(f"{run.location}/requests/{request}", job)


def collect_requests(run: Run, job: str) -> set[Request]:
    """Remove the requests that have been left, and return those meant for `job` and not for an earlier one."""
    folder, found = f"{run.location}/requests", set()
    left = storage.names_in(folder)
    for request in (each for each in get_args(Request) if each in left):
        if storage.read_bytes(f"{folder}/{request}") == job.encode():
            found.add(request)
        storage.remove(f"{folder}/{request}")
    return found
