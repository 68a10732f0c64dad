"""The trials that a command makes of its GPU, and running out of its memory."""

import pytest
import torch

from kinoloom.core.errors import ExhaustedError
from kinoloom.core.exhaustion import naming_exhaustion
from kinoloom.engine.parallel.unused_gpu import unused_gpu
from kinoloom.families import kernels, trials

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_fastest_kernel_passes_its_trial_with_room_to_spare(dtype, capsys):
    fastest = kernels.choose_backend(GPU, dtype)
    trials.try_products(GPU, dtype)
    trials.try_kernels(GPU, dtype)
    assert kernels.choose_backend(GPU, dtype) == fastest
    assert "Warning" not in capsys.readouterr().err
    assert max(trials.product_error(GPU, dtype), trials.attention_error(GPU, dtype)) < trials.TOLERANCES[dtype] / 2


@pytest.mark.parametrize("backend", [kernels.FLASH_2, kernels.EFFICIENT])
def test_each_fallback_agrees_with_plain_attention(backend, monkeypatch):
    monkeypatch.setattr(kernels, "choose_backend", lambda device, dtype: backend)
    assert trials.attention_error(GPU, torch.bfloat16) < trials.TOLERANCES[torch.bfloat16]


def test_a_gpu_that_torch_has_is_not_warned_of():
    assert unused_gpu() is None


def test_running_out_of_gpu_memory_names_the_phase():
    message = r"The GPU ran out of memory while sampling.*swap_blocks"
    with pytest.raises(ExhaustedError, match=message), naming_exhaustion("sample"):
        torch.empty(1 << 45, dtype=torch.uint8, device=GPU)
