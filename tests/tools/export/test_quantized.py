"""Exports of a run whose base is a quantized file."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.families.wan import Wan
from kinoloom.families.wan.names import TRANSFORMER
from tests.engine.weights import files
from tests.tools.export.deltas import adapter, exporter, updates

WRITERS = {
    "fp8.safetensors": partial(files.write_scaled, dtype=torch.float8_e4m3fn),
    "Q4_0.gguf": partial(files.write_gguf, kind="Q4_0"),
}


@pytest.fixture(scope="module", params=WRITERS)
def base(request, tmp_path_factory):
    """The family, and the values that its file stands for."""
    folder = tmp_path_factory.mktemp("quantized")
    table, tensors = files.model(folder)
    values = WRITERS[request.param](folder / request.param, tensors)
    return Wan(Wan.settings_type.parse(table | {"transformer": str(folder / request.param)})), values


def test_a_lora_is_as_it_would_be_over_any_base(base, tmp_path):
    family, _ = base
    delta = adapter(family, "blocks")
    export = exporter(family, "comfyui").adapter([delta], tmp_path)
    assert not export.warnings
    torch.testing.assert_close(updates(read_adapter(tmp_path, family)), updates(delta))


def test_merged_weights_are_the_files_values_plus_the_update_with_no_scales(base, tmp_path):
    family, values = base
    delta, expected = adapter(family, ("to_q",)), dict(values)
    for name, update in updates(delta).items():
        stored = TRANSFORMER.native(f"{name.removeprefix('transformer.')}.weight")
        expected[stored] = expected[stored] + update
    export = exporter(family, "comfyui").weights([delta], tmp_path)
    torch.testing.assert_close(load_file(export.paths[0]), expected, atol=1e-4, rtol=1e-3)  # GGUF decodes in float16
    (warning,) = export.warnings
    assert "keep its rounding" in warning
