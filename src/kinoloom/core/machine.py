"""How much memory this process may use, on the host and on its GPU."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

GIB = 2**30
_ENCODER_SHARE = 0.6
_CONVERTED_SHARE = 0.4
_EXPORT_SHARE = 1 / 3
_POLL_SECONDS = 0.05
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Machine:
    """The memory of one rank: the real one's, or that of a machine which `plan` is asked about.

    Both a real run and the forecast use it to decide where weights go, so the two cannot disagree.
    """

    host_bytes: int
    gpu_bytes: int | None = None
    """None where the work is done on the CPU."""

    @classmethod
    def of(cls, device: "torch.device") -> "Machine":
        """This machine, working on `device`. A node's ranks share its host memory."""
        host = host_limit() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if device.type != "cuda":
            return cls(host)
        import torch

        total = torch.cuda.get_device_properties(device).total_memory
        return cls(host, int(total * torch.cuda.get_per_process_memory_fraction(device)))

    @property
    def device_bytes(self) -> int:
        """The memory of the compute device: the GPU's, or with none the host's."""
        return self.gpu_bytes or self.host_bytes

    def holds_encoder(self, weight_bytes: int) -> bool:
        """Whether an encoder is loaded whole. A larger one streams from its file, a layer at a time."""
        return weight_bytes <= _ENCODER_SHARE * self.device_bytes

    def holds_converted(self, weight_bytes: int) -> bool:
        """Whether swapped weights that were converted on loading stay in host memory. More go to a scratch file."""
        return weight_bytes <= _CONVERTED_SHARE * self.host_bytes

    def holds_network(self, parameters: int) -> bool:
        """Whether an export is also checked by its predictions, which needs the network in float32 on the host."""
        return 4 * parameters <= _EXPORT_SHARE * self.host_bytes


def process_bytes() -> int:
    """This process's resident memory now, without the pages of mapped files, which the system may drop."""
    memory = psutil.Process().memory_info()
    if sys.platform == "win32":
        return min(memory.rss, memory.private)
    return memory.rss - getattr(memory, "shared", 0)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps freed blocks of under 32 MB that lie between live ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def polling(read: Callable[[], None]) -> Iterator[None]:
    """Call `read` from a thread while the block runs, and once at its end, to find a peak that nothing else records."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            read()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        read()


def host_limit() -> int:
    """The host's memory in bytes, or less where a container, a batch scheduler or `ulimit -d` sets a limit."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if hasattr(psutil, "RLIMIT_DATA"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_DATA)[0])
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, in either version of cgroups."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # a container sees only its own group, and "max" is no limit
                    yield int((_CGROUPS / controllers / folder / file).read_text())
