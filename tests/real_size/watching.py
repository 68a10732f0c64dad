"""Running a command while watching its own memory: anonymous and shared pages, but not those of mapped files."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support import command_line

_INTERVAL_SECONDS = 0.02
_OWN = re.compile(r"^Rss(?:Anon|Shmem):\s+(\d+) kB", re.MULTILINE)
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
"""For torch. Each streamed block is allocated anew, and small pages would double the time."""


@dataclass
class Usage:
    peak_bytes: int = 0
    seconds: float = 0


def own_bytes(pid: int | str) -> int:
    """The memory of a process and its descendants, as Linux tells it. One that has just ended has none."""
    try:
        own = 1024 * sum(map(int, _OWN.findall(Path(f"/proc/{pid}/status").read_text())))
        return own + sum(map(own_bytes, _children(pid)))
    except OSError:
        return 0


def _children(pid: int | str) -> list[str]:
    return [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def watch(arguments: list, phases: Callable[[], list[str]], log: Path, limit_bytes: float) -> dict[str, Usage]:
    """What `kinoloom` used in each phase, where `phases` names those under way. It is killed past `limit_bytes`."""
    usages: dict[str, Usage] = {}
    options = {"stderr": subprocess.STDOUT, "env": os.environ | _HUGE_PAGES}
    with log.open("w") as output, subprocess.Popen(command_line(*arguments), stdout=output, **options) as run:
        try:
            before = time.monotonic()
            while run.poll() is None:
                held, now = own_bytes(run.pid), time.monotonic()
                assert held <= limit_bytes, f"{phases()} took {held:,} bytes:\n{log.read_text()}"
                for phase in phases():
                    usage = usages.setdefault(phase, Usage())
                    usage.peak_bytes, usage.seconds = max(usage.peak_bytes, held), usage.seconds + now - before
                before = now
                time.sleep(_INTERVAL_SECONDS)
        finally:
            if run.poll() is None:
                run.kill()
    assert run.returncode == 0, f"It ended with status {run.returncode}:\n{log.read_text()}"
    return usages
