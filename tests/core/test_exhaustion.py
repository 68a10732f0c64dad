"""Running out of memory is an error that names the phase and the remedy."""

import errno
from importlib import import_module

import numpy as np
import pytest
import torch

import kinoloom
from kinoloom.app.cli import main
from kinoloom.core.errors import ExhaustedError, InputError, KinoloomError
from kinoloom.core.exhaustion import exhausted, naming_exhaustion
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.training.trainer import Trainer
from kinoloom.families.nano import Nano
from kinoloom.families.nano.encoders import CosineCodec
from kinoloom.tools.export.writing import Writer
from tests.support import write_clips, write_recipe


def fill_host(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


def fill_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("allocate", [fill_host, lambda: np.empty(1 << 60, np.uint8), lambda: bytes(1 << 60)])
def test_each_allocators_real_failure_is_known(allocate):
    with pytest.raises(ExhaustedError, match="host ran out of memory while filling"), naming_exhaustion("cache"):
        allocate()


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (RuntimeError("CUDA error: out of memory"), "GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "GPU"),
        (RuntimeError("unable to mmap 28577095592 bytes from file <a>: Cannot allocate memory (12)"), "host"),
        (OSError(errno.ENOMEM, "no room"), "host"),
        (OSError(errno.ENOSPC, "No space left on device"), None),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), None),
        (InputError("CUDA out of memory.mp4 has no caption"), None),
    ],
)
def test_other_failures_are_told_by_their_text_or_their_cause(error, memory):
    wrapped = InputError("The file is damaged.")
    wrapped.__cause__ = error
    assert exhausted(error) == exhausted(wrapped) == memory


def test_the_innermost_phase_speaks():
    with pytest.raises(ExhaustedError, match="loading"), naming_exhaustion("sample"), naming_exhaustion("loading"):
        fill_gpu()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return kinoloom.train(recipe_in(folder))


def recipe_in(folder, **tables):
    small = {"model": {"blocks": 1, "heads": 1}, "train": {"steps": 2, "save_every": 1}, "lora": {"rank": 1}}
    return write_recipe(folder, write_clips(folder / "clips", 2), **small, **tables)


@pytest.mark.parametrize(
    ("command", "where", "memory", "message"),
    [
        ("fill_cache", (CosineCodec, "__call__"), "host", "while filling the cache.*vae_tile"),
        ("train", (CosineCodec, "__call__"), "GPU", "while filling the cache.*vae_tile"),
        ("train", (Nano, "weights"), "host", "while loading the network.*swap_blocks"),
        ("train", (Trainer, "backward"), "GPU", "in a training step on the largest bucket.*fewer frames"),
        ("train", (Trainer, "step"), "host", "in a training step.*micro_batch"),
        ("sample", (Nano, "weights"), "GPU", "while loading the network"),
        ("sample", (CosineCodec, "decode"), "host", "while sampling.*fewer frames"),
        ("evaluate", (CosineCodec, "decode"), "GPU", "in evaluation.*fewer frames"),
        ("export_weights", (Writer, "adapter"), "host", "in the export"),
    ],
)
def test_each_command_names_its_phase(command, where, memory, message, run, tmp_path, monkeypatch):
    target, options = {
        "sample": (run, {"prompt": "a", "out": tmp_path / "a.mp4"}),
        "evaluate": (run, {"videos": 1}),
        "export_weights": (run, {"format": "native", "out": tmp_path}),
    }.get(command) or (recipe_in(tmp_path), {})
    monkeypatch.setattr(*where, fill_host if memory == "host" else fill_gpu)
    with pytest.raises(KinoloomError, match=f"The {memory} ran out of memory {message}.*kinoloom plan"):
        getattr(kinoloom, command)(target, **options)


def test_validation_that_runs_out_says_so_and_training_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(CosineCodec, "decode", fill_gpu)
    run = kinoloom.train(recipe_in(tmp_path, validation={"prompts": ["a"], "every": 1}))
    assert "The GPU ran out of memory in validation. Try a smaller validation.frames" in capsys.readouterr().err
    assert Run(run).checkpoints.steps() == [1, 2]


def test_the_command_line_shows_no_traceback_outside_any_phase(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(import_module("kinoloom.app.commands.scan"), "open_corpus", fill_host)
    with pytest.raises(SystemExit, match="1"):
        main(["scan", str(tmp_path)])
    assert capsys.readouterr().err.startswith("Error: The host ran out of memory")
