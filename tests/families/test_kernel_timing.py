"""`train.attention`, with a CPU standing in for a GPU that has three kernels."""

import time

import pytest
import torch

from kinoloom.core.errors import InputError
from kinoloom.engine.forecast.attention import choose_attention
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.families import kernels
from tests.engine.memory.networks import workload_of

GPU, HALF = torch.device("cuda"), torch.bfloat16
DELAYS = {kernels.CUDNN: 0.06, kernels.FLASH_2: 0.03, kernels.EFFICIENT: 0}


@pytest.fixture
def calls(monkeypatch, tmp_path):
    def attend_by(backend, query, key, value, valid):
        if backend in DELAYS:
            seen.append((backend, tuple(query.shape)))
            time.sleep(DELAYS[backend])
        return attend(kernels.DEFAULT, query, key, value, valid)

    seen, attend = [], kernels.attend_by
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    present = kernels.present(GPU, HALF)
    monkeypatch.setattr(kernels, "present", lambda device, dtype: present)
    monkeypatch.setattr(kernels, "attend_by", attend_by)
    yield seen
    kernels.use(None)


def choose(attention, size=(32, 32)):
    world, workload = World(torch.device("cpu"), ParallelSettings()), workload_of(size=size)
    choose_attention(TrainSettings(attention=attention), workload, world, torch.float32)
    return kernels.choose_backend(GPU, HALF), workload


def test_kernels_are_timed_once_on_the_runs_own_shape(calls):
    chosen, workload = choose("timed")
    assert chosen == kernels.EFFICIENT
    assert {backend for backend, _ in calls} == set(DELAYS)
    ((samples, tokens, heads, width),) = {shape for _, shape in calls}
    assert (samples, heads, width) == (1, 2, 32) and tokens > workload.tokens

    calls.clear()
    assert choose("auto")[0] == kernels.CUDNN
    assert (choose("timed")[0], calls) == (kernels.EFFICIENT, [])
    choose("timed", (64, 32))
    assert calls


def test_a_named_kernel_is_used_or_refused(calls):
    assert choose("flash2")[0] == kernels.FLASH_2
    with pytest.raises(InputError, match=r'FlashAttention 3 cannot run .* use "auto" or "cudnn" or "flash2"'):
        choose("flash3")


@pytest.mark.parametrize(("attention", "kernel"), [("auto", kernels.FLASH_2), ("cudnn", kernels.CUDNN)])
def test_cudnn_serves_a_short_sequence_only_if_it_is_asked_for(calls, monkeypatch, attention, kernel):
    chosen, _ = choose(attention)
    monkeypatch.setattr(kernels, "_chosen", lambda device, dtype: chosen)
    calls.clear()
    kernels.run_attention(*torch.randn(3, 1, 16, 2, 8), None)
    assert calls == [(kernel, (1, 16, 2, 8))]


def test_timing_on_a_cpu_says_that_it_has_no_effect(capsys):
    world = World(torch.device("cpu"), ParallelSettings())
    choose_attention(TrainSettings(attention="timed"), workload_of(), world, torch.float32)
    assert "train.attention has no effect" in capsys.readouterr().err
