"""The ranks that torchrun started: NCCL on GPUs where torch has it, and else gloo. With no torchrun, a world of one."""

import os
import re
import secrets
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.core.workers import Item, Ranks, Result, world_size
from kinoloom.engine.parallel.agreement import Facts, check_agreement, versions
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.unused_gpu import warn_of_unused_gpu
from kinoloom.families.attention import SequenceGroup
from kinoloom.io.console import count, say_error

warnings.filterwarnings("ignore", "FSDP2.* returned a view tensor")  # nothing changes a prediction in place

_HUNG_UP = re.compile("Connection (closed|reset) by peer|Broken pipe")
_RANK_LOST = (
    "Another rank has ended, perhaps killed or out of memory; its own output or torchrun's says which. "
    "What was stored is intact, and the same command carries on, on any number of ranks."
)


class World(Ranks):
    """This process's device and process groups. Python objects travel over gloo, so they never touch the GPU."""

    def __init__(self, device: torch.device, settings: ParallelSettings) -> None:
        self.device, self.settings = device, settings
        self.sequence = SequenceGroup()
        self.mesh: DeviceMesh | None = None
        """The HSDP mesh, [replicate, shard], or None with one process. It spans Ulysses groups like any other ranks."""
        self.background: dist.ProcessGroup | None = None
        """The process group of the thread that writes checkpoints."""
        self.on_failure: Callable[[str], None] = lambda message: None
        """Told why the process is about to exit, once any rank has failed. It may be called from another thread."""
        if not dist.is_initialized():
            return
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timedelta(minutes=settings.timeout_minutes)
        groups = (dist.new_group(backend="gloo", timeout=self._timeout) for _ in range(3))
        self._host, self.background, self._waiting = groups
        self.lay_out(settings)

    def lay_out(self, settings: ParallelSettings) -> None:
        """Arrange several ranks to share weights and samples. Every rank calls it, before a network is built."""
        timeout, self.settings, self.sequence = self._timeout, settings, SequenceGroup()
        grid = torch.arange(self.size).view(-1, settings.shard or self.size)
        axes = [dist.new_subgroups_by_enumeration(each.tolist(), timeout)[0] for each in (grid.T, grid)]
        self.mesh = DeviceMesh.from_group(axes, self.device.type, grid, mesh_dim_names=("replicate", "shard"))
        if settings.sequence > 1:
            group, _ = dist.new_subgroups(settings.sequence, timeout=timeout)
            self._sequence_host, _ = dist.new_subgroups(settings.sequence, timeout=timeout, backend="gloo")
            self.sequence = SequenceGroup(group, self.rank % settings.sequence, settings.sequence, settings.head_groups)

    @property
    def data_rank(self) -> int:
        """The data-parallel rank. The ranks of a Ulysses sequence group share one, as they share their samples."""
        return self.rank // self.sequence.size

    @property
    def data_size(self) -> int:
        return self.size // self.sequence.size

    @property
    def shard_size(self) -> int:
        """How many ranks share one copy of the weights."""
        return self.mesh.size(1) if self.mesh else 1

    def gather(self, value: Item) -> list[Item]:
        return [value] if self.mesh is None else _gather(value, self._host)

    def on_rank0(self, work: Callable[[], Result]) -> Result:
        with self.patience():
            box: list[Any] = [work() if self.rank == 0 else None]
        if self.mesh is not None:
            dist.broadcast_object_list(box, 0, group=self._host)
        return box[0]

    @contextmanager
    def patience(self) -> Iterator[None]:
        """A thread on each rank says, well within the timeout, whether its block is done. A frozen rank says nothing.

        The block must not call `on_rank0`, or be patient itself.
        """
        if self.mesh is None:
            yield
            return
        done = threading.Event()

        def report() -> None:
            busy = torch.ones(1)
            while busy:
                busy = torch.tensor([float(not done.wait(self._timeout.total_seconds() / 4))])
                dist.all_reduce(busy, group=self._waiting)

        thread = ThreadPoolExecutor(1)
        reporting = thread.submit(report)
        try:
            yield
        finally:
            done.set()
            thread.shutdown(wait=False)
        reporting.result()

    def agree(self, facts: Callable[[], Facts]) -> None:
        if self.mesh is not None:
            check_agreement(self.gather, facts())

    def gather_in_sequence(self, value: Item) -> list[Item]:
        """All-gather an object within this rank's Ulysses sequence group."""
        return [value] if self.sequence.size == 1 else _gather(value, self._sequence_host)

    def gather_in_background(self, value: Item) -> list[Item]:
        """All-gather an object from the checkpoint thread, on a process group that training does not use."""
        return [value] if self.background is None else _gather(value, self.background)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce a tensor in place."""
        if self.mesh is not None:
            dist.all_reduce(tensor)
        return tensor


def _gather(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def default_device() -> torch.device:
    """This rank's GPU, or else the CPU."""
    warn_of_unused_gpu()
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu")


@contextmanager
def join(settings: ParallelSettings, ranks: Ranks | None = None, facts: Callable[[], Facts] = dict) -> Iterator[World]:
    """Set up the process groups for the length of a command, unless `ranks` already has them.

    Ranks that differ in versions, layout or `facts` are refused. If one rank fails, all exit with its message.
    """
    if isinstance(ranks, World):
        yield ranks
        return
    device = default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        _compare_ranks(settings, facts)
    if dist.is_initialized() or world_size() == 1:
        yield World(device, settings)
        return
    timeout = timedelta(minutes=settings.timeout_minutes)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store = _fresh_store(store, rank, size)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        _compare_ranks(settings, facts)
    except InputError:
        dist.destroy_process_group()
        raise
    world = World(device, settings)
    monitor = _FailureMonitor(store, world)
    try:
        yield world
        world.gather(None)
    except KinoloomError as error:
        monitor.fail(error.exit_code, str(error))
    except Exception as error:
        monitor.fail(1, _explained(error, settings))
    monitor.stopped.set()
    dist.destroy_process_group()


def _compare_ranks(settings: ParallelSettings, facts: Callable[[], Facts]) -> None:
    """This comes before a `World` makes its groups, which would hang on ranks that are laid out differently."""
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(minutes=settings.timeout_minutes))
    layout = {f"parallel.{key}": value for key, value in settings.to_dict().items()}
    check_agreement(partial(_gather, group=group), {**versions(), **facts(), **layout})


def _explained(error: Exception, settings: ParallelSettings) -> str:
    if "gloo" in str(error) and _HUNG_UP.search(str(error)):
        return _RANK_LOST
    if "gloo" in str(error) and "Timed out" in str(error):
        return (
            f"This rank waited {count(settings.timeout_minutes, 'minute')} for another, which is frozen or has far "
            "more to do. Check the nodes, or raise parallel.timeout_minutes; the same command carries on."
        )
    return traceback.format_exc()


def _fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A prefix of torchrun's store that no earlier attempt has used.

    The store outlives a restart, and ranks that read the old addresses in it fail to connect. Nodes count restarts
    differently, so rank 0 picks a random prefix. Each other rank posts a random ticket and reads the answer to it,
    which cannot be left over from an earlier attempt.
    """
    name = ticket = secrets.token_hex(8)
    if rank == 0:
        while store.add(f"{name}/arrived", 0) < size - 1:
            asked = store.multi_get([f"ticket/{other}" for other in range(1, size)])
            store.multi_set([f"answer/{each.decode()}" for each in asked], [name] * len(asked))  # type: ignore[attr-defined]
            time.sleep(0.02)
    else:
        store.set(f"ticket/{rank}", ticket)
        name = store.get(f"answer/{ticket}").decode()
        store.add(f"{name}/arrived", 1)
    return dist.PrefixStore(name, store)


class _FailureMonitor:
    """Ends every rank when one fails.

    A thread polls a key in torchrun's store, since a rank that is blocked in a collective hears nothing else.
    """

    def __init__(self, store: dist.Store, world: World) -> None:
        self.store, self.world, self.rank = store, world, world.rank
        self.stopped, self._exiting = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def fail(self, code: int, message: str) -> NoReturn:
        """Post a failure and exit.

        Only the first is shown: later ones mostly follow from it, as a closed connection.
        """
        report = f"{self.rank} {code} {message}"
        with suppress(dist.DistError):
            report = self.store.compare_set("alarm", "", report).decode()
        self._exit(report)

    def _watch(self) -> None:
        with suppress(dist.DistError):
            while not self.stopped.wait(0.5):
                if self.store.check(["alarm"]):
                    self._exit(self.store.get("alarm").decode())

    def _exit(self, report: str) -> NoReturn:
        self._exiting.acquire()
        rank, code, message = report.split(" ", 2)
        if self.rank in (0, int(rank)):
            say_error(f"Error on rank {rank}: {message}", any_rank=True)
        self.world.on_failure(f"On rank {rank}: {message}")
        time.sleep(1)  # the store may live in this process, and the others have yet to read it
        os._exit(int(code))
