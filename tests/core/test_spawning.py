"""Workers that are spawned, as on Windows and macOS, whatever system runs the tests."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from kinoloom.core import workers
from kinoloom.data.index.scanner import isolation
from kinoloom.io.storage import access

UNGUARDED = """
import os
from kinoloom.core import workers
workers.PROCESSES = workers.Spawning()
with workers.ordered_map(abs, [-1, -2], 1) as results:
    print(list(results), workers.multiprocessing.active_children()[0].pid, flush=True)
    input()
"""


def hanging_or_crashing(item):
    with isolation.time_limit(0.2 if item == "hang" else 60):
        if item == "hang":
            time.sleep(60)
        if item == "crash":
            os._exit(3)
    return item


class Interrupting:
    """Unpickles as a Ctrl-C."""

    def __reduce__(self):
        return workers.signal.raise_signal, (workers.signal.SIGINT,)


@pytest.fixture(autouse=True)
def _spawning(monkeypatch):
    for module in (workers, isolation):
        monkeypatch.setattr(module, "PROCESSES", workers.Spawning())
    monkeypatch.setattr(isolation, "cores", lambda: 1)


def test_a_worker_does_not_run_the_script_again_and_ends_when_its_parent_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **pipes) as parent:
        results, _, worker = parent.stdout.readline().rpartition(" ")
        assert (results, psutil.pid_exists(int(worker))) == ("[1, 2]", True)
        parent.kill()
        assert parent.communicate(timeout=20)[0] == ""  # this returns only when the worker has closed the pipe too


def test_a_hang_or_a_crash_costs_only_its_item():
    hung, crashed, last = isolation.isolated_map(hanging_or_crashing, ["hang", "crash", "last"])
    assert (hung.timed_out, crashed, last) == (True, isolation.Lost(3), "last")


def test_a_worker_knows_how_its_parent_reaches_a_store(monkeypatch):
    monkeypatch.setattr(access, "table", {})
    access.register("s3://bucket/clips", access.Access(retries=3))
    [(found, _)] = isolation.isolated_map(access.lookup, ["s3://bucket/clips/0.tar"])
    assert found.retries == 3


def test_ctrl_c_does_not_end_a_worker_that_is_still_starting():
    assert isolation.isolated_map(repr, [Interrupting()]) == ["None"]
