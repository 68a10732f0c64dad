"""An export holds little in memory, and one that cannot be checked is kept."""

import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from kinoloom.app.commands.export import verdict
from kinoloom.core.errors import InputError
from kinoloom.core.machine import Machine
from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.deltas import stack
from kinoloom.tools.export import checking, writing
from kinoloom.tools.export.tensor_files import write_tensor_files
from tests.tools.export.deltas import adapter, exporter, updates


def run_out(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_safetensors_reads_files_that_were_written_in_any_order(tmp_path):
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(2.5),
        "strided": torch.randn(4, 5).half().T,
        "empty": torch.zeros(0, 2),
    }
    layouts = {tmp_path / "a": dict(list(tensors.items())[:2]), tmp_path / "b": dict(list(tensors.items())[2:])}
    write_tensor_files(layouts, reversed(tensors.items()), {"trigger": "猫"})
    torch.testing.assert_close(load_file(tmp_path / "a") | load_file(tmp_path / "b"), tensors, atol=0, rtol=0)
    assert safe_open(tmp_path / "b", "pt").metadata() == {"trigger": "猫"}
    with pytest.raises(ValueError, match="empty did not come"):
        write_tensor_files(layouts, list(tensors.items())[:3], {})


def test_a_lora_is_written_and_checked_with_no_weight_of_the_base(miniature, tmp_path, monkeypatch):
    family = miniature("wan:2.2-t2v")
    delta = adapter(family, "blocks")

    def gone():
        raise InputError("The file is gone.")

    monkeypatch.setattr(family, "weights", gone)
    export = exporter(family, "comfyui", torch.bfloat16).adapter([delta], tmp_path)
    assert export.comparison.of == "updates"
    assert 0 < export.comparison.difference < 1e-2


@pytest.mark.parametrize("format", ["comfyui", "diffusers"])
def test_a_model_that_would_crowd_the_host_is_merged_and_checked_by_the_tensor(
    format, miniature, tmp_path, monkeypatch
):
    family = miniature("hunyuan15")
    deltas, stored = [adapter(family)], dict(family.weights())
    alive, counts = weakref.WeakSet(), []

    def weights():
        for name, tensor in stored.items():
            alive.add(copy := tensor.clone())
            counts.append(len(alive))
            yield name, copy

    monkeypatch.setattr(family, "weights", weights)
    monkeypatch.setattr(Machine, "of", lambda device: Machine(1000))
    monkeypatch.setattr(checking, "allocate", run_out)
    monkeypatch.setattr(writing, "_SHARD_BYTES", 50_000)
    export = exporter(family, format, torch.bfloat16).weights(deltas, tmp_path)
    assert (export.comparison.of, export.warnings) == ("tensors", [])
    assert 0 < export.comparison.difference <= 2**-8
    assert max(counts) <= 10 < len(stored) / 10  # the parts of a fused layer wait for one another
    read = dict(miniature("hunyuan15", transformer=str(export.paths[0])).weights())
    expected = {name: each.bfloat16() for name, each in stack(stored.items(), deltas)}
    torch.testing.assert_close(read, expected, atol=0, rtol=0)


def test_an_export_whose_check_runs_out_of_memory_is_kept_and_called_unchecked(miniature, tmp_path, monkeypatch):
    family = miniature("wan")
    delta = adapter(family)
    monkeypatch.setattr(checking, "AdapterReader", run_out)
    export = exporter(family, "comfyui").adapter([delta], tmp_path)
    assert export.comparison is None
    assert export.warnings == ["The export is unchecked, as it could not be read back (the host ran out of memory)."]
    assert "unchecked" in verdict({"checked": False})
    torch.testing.assert_close(updates(read_adapter(tmp_path, family)), updates(delta))


def test_the_tensors_check_stands_where_predicting_runs_out_of_memory(miniature, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "allocate", run_out)
    export = exporter(miniature("wan"), "comfyui").weights([], tmp_path)
    assert export.comparison.of == "tensors"
    assert export.warnings == ["The predictions were not compared (the host ran out of memory)."]
    assert export.paths[0].exists()
