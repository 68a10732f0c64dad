"""What is said and done about a GPU that is idle or faulty. The CPU stands in for it; tests/gpu has the real one."""

import pytest
import torch

from kinoloom.core.errors import InputError
from kinoloom.engine.parallel import unused_gpu
from kinoloom.engine.parallel.world import default_device
from kinoloom.families import kernels, trials

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """A CPU build of torch, with `tmp_path` for both the PATH and the device files."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(unused_gpu, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    unused_gpu.warn_of_unused_gpu.cache_clear()
    return tmp_path


def install_driver(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


def test_a_cpu_build_beside_a_gpu_is_warned_of_once(bare_machine, capsys):
    install_driver(bare_machine, "echo NVIDIA GeForce RTX 4090")
    assert [default_device(), default_device()] == [CPU, CPU]
    said = capsys.readouterr().err
    assert said.count("is a CPU build") == 1
    assert "RTX 4090" in said and "pip install --force-reinstall torch" in said


def test_a_gpu_build_that_cannot_reach_the_gpu_is_sent_to_the_driver(bare_machine, monkeypatch):
    (bare_machine / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "built for CUDA 13.0" in unused_gpu.unused_gpu()
    assert "Update the driver" in unused_gpu.unused_gpu()


def test_nothing_is_said_with_no_gpu_or_a_hidden_one(bare_machine, monkeypatch):
    install_driver(bare_machine, "echo No devices were found; exit 6")
    assert unused_gpu.unused_gpu() is None
    (bare_machine / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_gpu.unused_gpu() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_arithmetic_is_far_inside_the_tolerance(dtype):
    assert max(trials.product_error(CPU, dtype), trials.attention_error(CPU, dtype)) < trials.TOLERANCES[dtype] / 4


@pytest.mark.parametrize(
    ("working", "remedy"), [({torch.float32}, 'train.precision = "float32"'), (set(), "install a build of torch")]
)
def test_a_type_that_the_gpu_lacks_is_refused_with_what_would_work(working, remedy, monkeypatch):
    def product_error(device, dtype):
        if dtype not in working:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nand more")
        return 0.0

    monkeypatch.setattr(trials, "product_error", product_error)
    with pytest.raises(InputError, match=rf"cannot compute in bfloat16 \(CUDA error: no kernel .*device\); .*{remedy}"):
        trials.try_device(GPU, torch.bfloat16)


@pytest.fixture
def break_kernels(monkeypatch):
    """Makes a GPU of generation 9, whose kernels run on the CPU and give `faults[kernel](result)`."""
    attend, error = kernels.attend_by, trials._error

    def break_(faults):
        def attend_by(backend, *inputs, valid):
            return faults.get(backend, torch.clone)(attend(kernels.DEFAULT, *inputs, valid))

        monkeypatch.setattr(kernels, "attend_by", attend_by)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(kernels, "_use_flash_3", lambda: False)
    monkeypatch.setattr(kernels, "_failed", set())
    monkeypatch.setattr(trials, "_error", lambda *first: error(*first[:3], CPU, first[4]))
    monkeypatch.setattr(trials, "_has_fused_kernel", lambda device, dtype: True)
    kernels.choose_backend.cache_clear()
    yield break_
    kernels.choose_backend.cache_clear()


def crash(result):
    raise RuntimeError("No execution plans support the graph.")


def wrong_gradient(result):
    return result.detach() + 2 * (result - result.detach())


@pytest.mark.parametrize(
    ("faults", "left"),
    [
        ({}, kernels.CUDNN),
        ({kernels.CUDNN: crash}, kernels.FLASH_2),
        ({kernels.CUDNN: wrong_gradient}, kernels.FLASH_2),
        ({kernels.FLASH_2: lambda result: result * torch.nan}, kernels.EFFICIENT),  # it serves cuDNN's short sequences
    ],
)
def test_a_kernel_that_fails_its_trial_gives_way_to_the_next(faults, left, break_kernels, capsys):
    break_kernels(faults)
    trials.try_kernels(GPU, torch.bfloat16)
    assert kernels.choose_backend(GPU, torch.bfloat16) == left
    assert (f"so {left} is used" in capsys.readouterr().err) == bool(faults)


def test_a_gpu_with_no_working_kernel_is_refused(break_kernels):
    break_kernels(dict.fromkeys([kernels.CUDNN, kernels.FLASH_2, kernels.EFFICIENT], crash))
    with pytest.raises(InputError, match=r"No attention kernel works .*No execution plans"):
        trials.try_kernels(GPU, torch.bfloat16)


def test_falling_back_to_plain_attention_is_stated(monkeypatch, capsys):
    monkeypatch.setattr(trials, "_FUSED", [trials.SDPBackend.EFFICIENT_ATTENTION])  # which a CPU lacks
    trials.try_kernels(CPU, torch.bfloat16)
    assert "no fused attention kernel in bfloat16" in capsys.readouterr().err
