"""Weights that stay in their files, and one large model in memory at a time."""

import subprocess
import sys

import pytest
import torch
from transformers import T5Config, T5EncoderModel

import kinoloom
from kinoloom.core import machine
from kinoloom.core.machine import Machine
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.memory import swapping, transfer
from kinoloom.engine.memory.quantization import QuantizedLinear
from kinoloom.engine.weights import building
from kinoloom.families.common.encoders import load_model
from kinoloom.families.common.files import read_weights
from kinoloom.families.common.streaming import streaming
from kinoloom.io.tensors.mapped import is_mapped
from tests.engine.memory.networks import LORA, errors, gradients, trainer_of, workload_of
from tests.engine.weights import files
from tests.real_size import hollow
from tests.support import write_clips, write_recipe

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return files.model(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def homes(monkeypatch):
    """Where the swapped weights of the last network to load are kept."""
    kept, start = [], swapping.Swapper.start
    monkeypatch.setattr(
        swapping.Swapper,
        "start",
        lambda self: kept.__setitem__(slice(None), self._host_weights.values()) or start(self),
    )
    return kept


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the process with ulimit -d")
@pytest.mark.parametrize("name", ["large.safetensors", "large.pth"])
def test_a_file_larger_than_memory_is_read(tmp_path, name):
    tensors = {f"{number}.weight": torch.empty(2**15, 2**15, device="meta") for number in range(2)}
    (hollow.write_pickle if name.endswith(".pth") else hollow.write_file)(tmp_path / name, tensors)
    script = (
        "import pathlib, resource, sys; from kinoloom.families.common.files import read_weights;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30));"
        "print(sum(each[-1].sum().item() + each.nbytes for _, each in read_weights(pathlib.Path(sys.argv[1]))))"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script, tmp_path / name])) == 8 << 30


def test_a_pickles_views_of_one_storage_are_read_in_place(tmp_path):
    whole = torch.randn(6, 4)
    tensors = {"rows": whole[2:], "turned": whole.T, "half": whole.half(), "none": torch.zeros(0, 3)}
    torch.save({"state_dict": tensors}, tmp_path / "a.pt")
    read = dict(read_weights(tmp_path / "a.pt"))
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)
    assert is_mapped(read["rows"]) and not is_mapped(whole)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_streamed_weights_stay_in_their_file_and_give_the_same_gradients(model, homes, monkeypatch, precision):
    monkeypatch.setattr(transfer, "PAGE_BYTES", 4096)  # so that weights are split, and the ring goes round
    workload = workload_of(model[0], LORA)
    expected = gradients(workload, trainer_of(workload, precision=precision))
    streamed = trainer_of(workload, precision=precision, swap_blocks=3, checkpointing="offload")
    assert len(homes) == 30 and all(map(is_mapped, homes))
    for _ in range(2):
        assert errors(gradients(workload, streamed), expected) == [0, 0]


@pytest.mark.parametrize("setting", ["fp8", "nf4"])
def test_rounded_weights_that_the_host_cannot_hold_go_to_a_scratch_file(model, homes, monkeypatch, setting):
    workload = workload_of(model[0], LORA)
    expected = gradients(workload, trainer_of(workload, **{setting: True}))
    assert 0 < errors(expected, gradients(workload, trainer_of(workload)))[1] < 0.2
    for host_bytes, in_file in [(1 << 40, False), (1, True)]:
        monkeypatch.setattr(machine, "host_limit", lambda size=host_bytes: size)
        assert errors(gradients(workload, trainer_of(workload, swap_blocks=3, **{setting: True})), expected) == [0, 0]
        assert {is_mapped(home) for home in homes} == {in_file}


def test_the_forecast_counts_what_is_pinned(model, monkeypatch):
    pinned, pinned_like = [], transfer.CopyStream.pinned_like
    monkeypatch.setattr(
        transfer.CopyStream, "pinned_like", lambda self, x: pinned.append(x.nbytes) or pinned_like(self, x)
    )
    trainer = trainer_of(workload_of(model[0], LORA), swap_blocks=3)
    assert swapping.footprint(trainer.network, 3, Machine(1 << 40), converted=False).host_bytes == sum(pinned)
    assert all(size.bit_count() == 1 for size in pinned)
    assert transfer.pinned_bytes(335_462_400) == 2 * transfer.PAGE_BYTES + (64 << 20)  # Wan 14B's tokens at 81 frames


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("stream", [False, True])
def test_an_encoder_gives_what_transformers_gives_streamed_or_not(tmp_path, stream, dtype):
    T5EncoderModel(T5Config(vocab_size=20, d_model=16, d_kv=4, d_ff=8, num_layers=2)).save_pretrained(tmp_path)
    with streaming(stream):
        ours = load_model(T5EncoderModel, tmp_path, CPU, dtype)
    theirs, ids = T5EncoderModel.from_pretrained(tmp_path, dtype=dtype), torch.randint(20, (2, 5))
    with torch.no_grad():
        assert torch.equal(ours(input_ids=ids)[0], theirs(input_ids=ids)[0])
    held = sum(weight.untyped_storage().nbytes() for weight in ours.parameters())
    assert (held < 500) == stream


def test_an_encoder_in_llama_cpps_names_stays_quantized(tmp_path):
    config = T5Config(
        vocab_size=20, d_model=32, d_kv=8, num_heads=4, d_ff=64, num_layers=2, feed_forward_proj="gated-gelu"
    )
    theirs, names = T5EncoderModel(config).eval(), files.gguf.get_tensor_name_map(files.gguf.MODEL_ARCH.T5ENCODER, 2)
    renamed = {name: names.get_name(name, [".weight"]) for name, _ in theirs.named_parameters()}
    tensors = {renamed[name]: weight.data for name, weight in theirs.named_parameters()}
    values = files.write_gguf(tmp_path / "t5.gguf", tensors, "Q8_0", "t5encoder", lambda _, x: x.shape[1:] >= (32,))
    theirs.load_state_dict({name: values[stored] for name, stored in renamed.items()}, strict=False)
    ours, ids = (
        load_model(T5EncoderModel, tmp_path / "t5.gguf", CPU, torch.float32, config.to_dict()),
        torch.randint(20, (2, 5)),
    )
    assert errors([ours(input_ids=ids)[0]], [theirs(input_ids=ids)[0]])[0] < 2e-3
    assert sum(weight.untyped_storage().nbytes() for weight in ours.parameters()) < 2000


def test_no_prompt_encoder_is_loaded_beside_the_network(model, tmp_path, monkeypatch):
    events, networks, encoder, release, load = [], [], Encoders.__getitem__, Encoders.release, building.load

    def note_encoder(self, name):
        events.extend(["text"] * (name == "text" and name not in self.loaded))
        return encoder(self, name)

    def note_network(network, *args, **options):
        events.append("network")
        networks.append(network)
        return load(network, *args, **options)

    monkeypatch.setattr(Encoders, "__getitem__", note_encoder)
    monkeypatch.setattr(
        Encoders, "release", lambda self: events.extend(["release"] * ("text" in self.loaded)) or release(self)
    )
    for module in ("kinoloom.engine.weights.building", "kinoloom.app.runs.training"):
        monkeypatch.setattr(f"{module}.load", note_network)
    tables = {
        "model": model[0],
        "data": {"fps": 24, "held_out": 0.4},
        "lora": {"rank": 2},
        "train": {"steps": 2, "fp8": True, "swap_blocks": 3},
        "validation": {"prompts": ["a cat"], "every": 1},
    }
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 4), **tables)
    run = kinoloom.train(recipe)
    assert events == ["text", "release", "text", "release", "network"]  # the clips' captions, and then validation's
    events.clear()
    kinoloom.train(recipe, "train.steps=3")
    assert events == ["network"] and len(list(run.glob("samples/*/0000.mp4"))) == 4  # steps 0 to 3
    for command in (
        lambda: kinoloom.sample(run, prompt="a dog", out=tmp_path / "a.mp4"),
        lambda: kinoloom.evaluate(run),
    ):
        events.clear()
        command()
        assert events == ["text", "release", "network"]
        layer = networks[-1].blocks()[1].attn1.to_q  # the first is already fetched for another pass
        assert isinstance(layer, QuantizedLinear) and not layer.weight.untyped_storage().nbytes()
