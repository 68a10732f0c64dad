"""Files that other programs have quantized: read rightly, kept as they are, or refused."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.engine.memory.quantization import QuantizedLinear, weight_count
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.parallel.world import World
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.building import for_inference
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.families.common.files import read_shapes, read_weights
from kinoloom.io.tensors.quantized import Gguf, Nf4, Quantized
from tests.engine.memory.networks import LORA, errors, gradients, trainer_of, workload_of
from tests.engine.weights import files
from tests.support import write_clips, write_recipe

E4M3, WORLD = torch.float8_e4m3fn, World(torch.device("cpu"), ParallelSettings())
WRITERS = {
    "fp8.safetensors": partial(files.write_scaled, dtype=E4M3, noted=None),
    "bytes.safetensors": partial(files.write_scaled, dtype=E4M3, as_bytes=True),
    "header.safetensors": partial(files.write_scaled, dtype=torch.float8_e5m2, as_bytes=True, noted="header"),
    "int8.safetensors": partial(files.write_scaled, dtype=torch.int8, per_row=True),
    "Q8_0.gguf": partial(files.write_gguf, kind="Q8_0"),
    "Q4_1.gguf": partial(files.write_gguf, kind="Q4_1"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return files.model(tmp_path_factory.mktemp("wan"))


def both(model, folder, name):
    """Workloads on a quantized file, and on a plain one that holds the values which it stands for."""
    table, tensors = model
    save_file(WRITERS[name](folder / name, tensors), folder / "plain.safetensors")
    return [workload_of(table | {"transformer": str(folder / each)}, LORA) for each in (name, "plain.safetensors")]


@pytest.mark.parametrize("name", WRITERS)
def test_a_quantized_file_stays_so_and_trains_as_its_values_would(model, tmp_path, name):
    quantized, plain = both(model, tmp_path, name)
    resident, streamed, wide = trainer_of(quantized), trainer_of(quantized, swap_blocks=3), trainer_of(plain)
    layers = [each for each in resident.network.modules() if isinstance(each, QuantizedLinear)]
    assert len(layers) == 3 * 10 and all(layer.as_stored and layer.weight.itemsize == 1 for layer in layers)
    assert weight_count(resident.network) == weight_count(wide.network)
    ours = gradients(quantized, resident)
    assert max(errors(ours, gradients(plain, wide))) < (1e-3 if name.endswith(".gguf") else 1e-6)  # it decodes in fp16
    assert errors(gradients(quantized, streamed), ours) == [0, 0]


@pytest.mark.parametrize("trained", ["adapter", "weights"])
def test_trained_weights_apply_over_a_quantized_file(model, tmp_path, trained):
    workloads, stem = both(model, tmp_path, "int8.safetensors"), "transformer.blocks.1.attn1.to_v"
    pair = {f"{stem}.lora_A.weight": torch.randn(2, 64), f"{stem}.lora_B.weight": torch.randn(64, 2)}
    delta = WeightDelta(pair if trained == "adapter" else {f"{stem}.weight": torch.randn(64, 64)}, 0.5)
    base, x = dict(workloads[1].family.weights()), torch.randn(3, 64)
    expected = x @ delta.over(f"{stem}.weight", base[f"{stem}.weight"]).T + base[f"{stem}.bias"]
    for workload in workloads:
        network = for_inference(workload.family, [delta], WORLD, torch.float32, TrainSettings())
        torch.testing.assert_close(network.get_submodule(stem)(x), expected, atol=1e-4, rtol=1e-4)


def test_a_lora_goes_from_a_gguf_file_to_an_export(model, tmp_path):
    files.write_gguf(tmp_path / "wan.gguf", model[1], "Q4_0")
    table, train = model[0] | {"transformer": str(tmp_path / "wan.gguf")}, {"steps": 1, "swap_blocks": 2}
    clips = write_clips(tmp_path / "clips", 2)
    run = kinoloom.train(write_recipe(tmp_path, clips, model=table, data={"fps": 24}, train=train, lora={"rank": 2}))
    assert kinoloom.sample(run, prompt="a", out=tmp_path / "a.mp4")[0].exists()
    kinoloom.export_weights(run, out=tmp_path / "lora.safetensors", format="comfyui")
    assert len(load_file(tmp_path / "lora.safetensors")) >= 2 * 30


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS"])
def test_gguf_blocks_decode_as_in_llama_cpp(kind):
    codes = np.random.default_rng(0).integers(0, 60, (4, Gguf(kind).width(512)), np.uint8)  # small, finite scales
    expected = torch.from_numpy(gguf.dequantize(codes, gguf.GGMLQuantizationType[kind]))
    matrix = Quantized(Gguf(kind), torch.from_numpy(codes), None, 512)
    assert errors([matrix[1:3].decode()], [expected[1:3]])[0] < 2e-3


def test_nf4_has_qloras_levels_and_error():
    published = [-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0]
    published += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0]
    levels = torch.tensor(published).repeat(2, 4) * torch.tensor([[1.0], [4.0]])
    torch.testing.assert_close(Nf4().encode(levels, torch.float32).decode(), levels, atol=1e-5, rtol=0)
    matrix = Nf4().encode(values := torch.randn(64, 256), torch.float32)
    assert 0.085 < errors([matrix.decode()], [values])[0] < 0.095 and matrix.codes.nbytes == values.numel() * 4.25 / 8


CODES = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": CODES.to(torch.int8)}, "torch.int8, with nothing to say"),
        ({"weight": CODES.to(torch.uint8), "weight_scale": torch.ones(1)}, "torch.uint8, with nothing to say"),
        ({"weight": CODES.to(torch.uint8), "comfy_quant": files.note(format="nvfp4")}, "as nvfp4"),
        ({"weight": CODES.char(), "comfy_quant": files.note(format="int8_tensorwise", convrot=True)}, "with convrot"),
        ({"weight": CODES.char(), "comfy_quant": files.note(format="float8_e5m2")}, "but notes it as float8_e5m2"),
        ({"weight": CODES.to(E4M3), "comfy_quant": files.note(format="x")[:-1]}, "damaged note"),
        ({"weight": CODES.to(E4M3), "weight_scale": torch.ones(2, 2)}, "several scales"),
        ({"weight": CODES.to(E4M3), "weight_scale": torch.ones(1, 8)}, "several scales"),
        ({"weight": CODES.to(E4M3), "weight_scale_inv": torch.ones(1, 1)}, "by layer.weight_scale_inv"),
        ({"weight": CODES.to(E4M3), "scale": torch.ones(1)}, "by layer.scale,"),
    ],
)
def test_codes_that_nothing_explains_are_refused(tmp_path, tensors, message):
    save_file({f"layer.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=message):
        dict(read_weights(tmp_path / "a.safetensors"))


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_gguf_file_that_is_cut_short_is_refused(model, tmp_path, share):
    files.write_gguf(file := tmp_path / "a.gguf", model[1], "Q8_0")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(InputError, match="not a whole GGUF file"):
        read_shapes(file)
