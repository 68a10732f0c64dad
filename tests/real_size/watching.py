"""Running a command while watching its own memory: anonymous and shared pages, but not those of mapped files."""

import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import command_line

_INTERVAL_SECONDS = 0.02
_OWN = re.compile(r"^Rss(?:Anon|Shmem):\s+(\d+) kB", re.MULTILINE)


@dataclass
class Usage:
    peak_bytes: int = 0
    seconds: float = 0


def own_bytes(process: psutil.Process) -> int:
    """Of a process and its descendants. Only Linux tells."""
    total = 0
    with suppress(psutil.NoSuchProcess, OSError):
        for each in (process, *process.children(recursive=True)):
            total += 1024 * sum(map(int, _OWN.findall(Path(f"/proc/{each.pid}/status").read_text())))
    return total


def watch(arguments: list, phase: Callable[[], str], log: Path, limit_bytes: float) -> dict[str, Usage]:
    """What `kinoloom` used in each of the phases that `phase` names. It is killed once it passes `limit_bytes`."""
    usages: dict[str, Usage] = {}
    with (
        log.open("w") as output,
        psutil.Popen(command_line(*arguments), stdout=output, stderr=subprocess.STDOUT) as run,
    ):
        try:
            before = time.monotonic()
            while run.poll() is None:
                usage, now = usages.setdefault(phase(), Usage()), time.monotonic()
                usage.peak_bytes = max(usage.peak_bytes, own_bytes(run))
                usage.seconds, before = usage.seconds + now - before, now
                assert usage.peak_bytes <= limit_bytes, f"{phase()} took {usage.peak_bytes:,} bytes:\n{log.read_text()}"
                time.sleep(_INTERVAL_SECONDS)
        finally:
            if run.poll() is None:
                run.kill()
    assert run.returncode == 0, log.read_text()
    return usages
