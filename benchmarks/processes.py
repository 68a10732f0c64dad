"""What commands cost when they run as a user would run them, with every process that they start. For Linux."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.1
_POLLS_PER_MEMORY = 3
"""Reading a process's shared pages walks them all, so it is done less often than reading its clock."""


class Seconds(NamedTuple):
    wall: float
    cpu: float


@dataclass
class Cost:
    commands: list[Seconds] = field(default_factory=list)
    milestone: Seconds | None = None
    """From the first command's start until the milestone was seen."""
    host_bytes: int = 0
    """The peak of a command's processes together: a page that they share counts once, and a file's not at all."""

    @property
    def total(self) -> Seconds:
        return Seconds(sum(each.wall for each in self.commands), sum(each.cpu for each in self.commands))


def run_all(
    commands: Sequence[Sequence[object]],
    folder: Path,
    environment: Mapping[str, str] | None = None,
    reached: Callable[[], bool] = lambda: False,
) -> Cost:
    """Run each command in turn, in `folder`, whose `output.txt` gets what they print.

    Python may keep its bytecode, as an installed program has it.
    """
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    variables |= {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder / "user"), **(environment or {})}
    cost, output = Cost(), folder / "output.txt"
    for arguments in commands:
        before, began, polls = cost.total, time.perf_counter(), 0
        with output.open("ab") as printed:
            command = list(map(str, arguments))
            process = psutil.Popen(command, cwd=folder, env=variables, stdout=printed, stderr=printed)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if cost.milestone is None and reached():
                cpu = _tree_sum(process, lambda each: sum(each.cpu_times()[:4]))
                cost.milestone = Seconds(before.wall + time.perf_counter() - began, before.cpu + cpu)
            if (polls := polls + 1) % _POLLS_PER_MEMORY == 0:
                cost.host_bytes = max(cost.host_bytes, int(_tree_sum(process, _own_bytes)))
            time.sleep(_POLL_SECONDS)
        _, status, usage = ended
        if status:
            raise SystemExit(f"{output.read_text(errors='replace')[-4000:]}\nFailed: {' '.join(command)}")
        cost.commands.append(Seconds(time.perf_counter() - began, usage.ru_utime + usage.ru_stime))
    return cost


@contextmanager
def gpu_watched() -> Iterator[list[int]]:
    """Gives a list that, after the block, has the bytes in use on the first visible GPU at each tenth of a second."""
    gpu, used = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0], []
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with tempfile.TemporaryFile() as readings:
        with subprocess.Popen(["nvidia-smi", f"--id={gpu}", *query], stdout=readings) as watcher:
            try:
                yield used
            finally:
                watcher.terminate()
        readings.seek(0)
        used += [int(mebibytes) << 20 for mebibytes in readings.read().split() if mebibytes.isdigit()]


def _tree_sum(root: psutil.Process, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error, OSError):  # it has just ended
            total += measure(process)
    return total


def _own_bytes(process: psutil.Process) -> int:
    rows = (line.split() for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
    return sum(int(row[1]) << 10 for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))
