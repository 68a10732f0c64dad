"""Real processes on gloo. They fork from a server that has done the slow imports once."""

import multiprocessing
import os
import socket
import time

import torch.distributed as dist

from kinoloom.io import storage

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.engine.parallel.preloaded"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(count, function, *arguments, joined=True):
    """With `joined`, the ranks share one process group for all that `function` does."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    environments = [
        {**os.environ, **place, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
        for rank in range(count)
    ]
    processes = [_CONTEXT.Process(target=_run, args=(each, joined, function, arguments)) for each in environments]
    for process in processes:
        process.start()
    return processes


def finish(processes, seconds=400):
    """The exit codes. Once one rank has failed, the others get a few seconds."""
    deadline = time.monotonic() + seconds
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 15)
        time.sleep(0.05)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    return codes


def on_ranks(count, function, *arguments):
    assert finish(start(count, function, *arguments)) == [0] * count


def run_commands(*commands):
    from kinoloom.app.cli import main

    for command in commands:
        main([str(word) for word in command])


def run_as_nodes(disks, *commands):
    """`run_commands`, with each rank's own disk in `disks/RANK`, and a short wait for a killed job."""
    from kinoloom.engine.checkpoint import status

    os.environ["KINOLOOM_DISK_CACHE"] = str(disks / os.environ["RANK"])
    status.BEAT_SECONDS, status.SILENCE_SECONDS = 0.3, 1
    run_commands(*commands)


def copy_on_rank0(url, disks):
    """The folder in which rank 0 of `run_as_nodes` works on a run."""
    return disks.joinpath("0", *storage.local_folder(url).parts[-2:])


def _run(environment, joined, function, arguments):
    os.environ |= environment
    if joined:
        dist.init_process_group("gloo")
    function(*arguments)
    if joined:
        dist.barrier()
        dist.destroy_process_group()
