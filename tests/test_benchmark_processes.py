"""The measuring of whole commands, on programs whose cost is known."""

import sys

import pytest

from benchmarks.processes import gpu_watched, run_all

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")]
PROGRAM = """
import os, time
shared = b"x" * 200_000_000
if child := os.fork():
    os.waitpid(child, 0)
else:
    while time.process_time() < 1:
        pass
    print("done", flush=True)
    time.sleep(1)
"""


def test_a_workers_time_counts_and_the_pages_that_it_shares_count_once(tmp_path):
    def twice_done():
        return (tmp_path / "output.txt").read_text().count("done") == 2

    cost = run_all([[sys.executable, "-c", PROGRAM]] * 2, tmp_path, reached=twice_done)
    assert 200e6 < cost.host_bytes < 300e6
    assert 1.9 < cost.milestone.cpu <= cost.total.cpu
    assert 3 < cost.milestone.wall < cost.total.wall


def test_a_command_that_fails_ends_the_benchmark_with_its_output(tmp_path):
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        run_all([[sys.executable, "-c", "1 / 0"]], tmp_path)


def test_the_gpu_that_is_watched_is_the_first_visible_one(tmp_path, monkeypatch):
    told = tmp_path / "told"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 3; echo 70000; echo $1 > {told}; exec /bin/sleep 60\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    with gpu_watched() as used:
        while not (told.exists() and told.read_text()):
            pass
    assert (used, told.read_text()) == ([3 << 20, 70_000 << 20], "--id=5\n")
