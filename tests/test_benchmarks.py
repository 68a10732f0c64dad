"""The logic of the benchmarks that take minutes or a GPU, on a CPU and at a small size."""

import subprocess
import sys
from argparse import Namespace
from collections import Counter

import pytest
import torch

from benchmarks import gpu, musubi, timing
from kinoloom.core.machine import GIB

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture
def workload(tmp_path):
    return timing.lora_workload("hunyuan15", tmp_path, (32, 32), 1, num_attention_heads=1, num_layers=1)


def test_the_settings_that_are_chosen_take_a_step_as_does_the_stock_model(workload, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Namespace(total_memory=80 * GIB))
    train = timing.fastest_settings(workload, 24)
    assert train == {"checkpointing": "none", "faster_blocks": 0}
    for step in (timing.our_case(workload, CPU, train), gpu._ablated(workload, CPU, gpu.HUNYUAN["diffusers"])):
        timing.show("case", timing.time_steps(step, CPU, 1), 1e9)
    assert capsys.readouterr().out.count("GFLOP/s") == 2


def test_wan_held_to_16_gib_streams_blocks_and_at_80_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Namespace(total_memory=80 * GIB))
    monkeypatch.setattr(timing, "host_limit", lambda: 128 * GIB)
    small, large = (timing.fastest_settings(timing.full_size("wan", tmp_path), gib) for gib in (16, 80))
    assert small["swap_blocks"] > 0 and "swap_blocks" not in large


def test_the_peer_swaps_no_more_than_it_must_and_offloads_only_if_it_must(tmp_path, monkeypatch):
    def trial(build, name, gib, rounds, checkout, keys):
        return timing.Timing([], 15 * GIB, 0, Counter()) if keys["checkpointing"] == "offload" else None

    monkeypatch.setattr(musubi, "apart", trial)
    options = Namespace(swap=None, offload=False, attention="torch", checkout=tmp_path)
    keys = musubi._their_settings(timing.full_size("wan", tmp_path), 24, options)
    assert (keys["checkpointing"], keys["swap_blocks"]) == ("offload", 37 - 8)  # 6.3 GB hold 8 blocks of 0.7 GB


def test_every_row_of_growth_is_measured():
    command = [sys.executable, "-m", "benchmarks.growth", "--share", "0.002"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout.count("s of CPU") == 9
