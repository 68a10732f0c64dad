"""The memory figure of a step on a CPU."""

import sys
import time

import numpy as np
import pytest
import torch

from kinoloom.core.machine import process_bytes
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.meter import Meter

SIZE = 128 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports mapped pages apart")
def test_the_peak_counts_what_a_step_allocated_and_freed_but_no_mapped_file(tmp_path):
    meter = Meter(World(torch.device("cpu"), ParallelSettings()), None, tmp_path, len)
    mapped, before = np.memmap(tmp_path / "weights", np.uint8, "w+", shape=SIZE), process_bytes()
    with meter.tracing(1):
        mapped.max()
    assert meter.read(1, 0, 1, [])["peak_memory_bytes"] < before + SIZE / 4
    with meter.tracing(2):
        activations = np.ones(SIZE, np.uint8)
        time.sleep(0.5)
        del activations
    assert meter.read(1, 0, 1, [])["peak_memory_bytes"] > before + SIZE * 3 / 4
