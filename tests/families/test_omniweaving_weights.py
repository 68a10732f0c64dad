"""Native checkpoints, against outputs recorded from OmniWeaving's own transformer and VAE."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.fusing import split
from kinoloom.engine.weights.updates import LORA_A, LORA_B, LowRank
from kinoloom.families import FAMILIES
from kinoloom.families.base import CODEC, EncodeRequest
from kinoloom.families.batch import Conditioning
from kinoloom.families.hunyuan15.names import TRANSFORMER, VAE
from kinoloom.families.omniweaving.prompts import deepstack_rows
from tests.families.support import load_network
from tests.miniatures.omniweaving import save_part

CPU = torch.device("cpu")
VECTORS = json.loads((Path(__file__).parents[1] / "vectors/omniweaving.json").read_text())
CONFIG, CASES = VECTORS["transformer"]["config"], VECTORS["transformer"]["cases"]


def normal(name, shape):
    state = np.random.RandomState(zlib.crc32((VECTORS["salt"] + name).encode()))
    return torch.from_numpy(state.standard_normal(shape).astype(np.float32))


def weight(name, shape):
    if name.endswith("bias"):
        return 0.1 * normal(name, shape)
    if len(shape) == 1 or name.endswith("gamma"):
        return 1 + 0.1 * normal(name, shape)
    return normal(name, shape) / math.sqrt(math.prod(shape[1:]))


def open_model(folder, family="omniweaving", **settings):
    kind = FAMILIES[family]
    return kind(kind.settings_type.parse({"family": family, "path": str(folder), **settings}))


def load(folder, family="omniweaving", **settings):
    return load_network(open_model(folder, family, **settings))


def without(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


@torch.no_grad()
def predict(network, *indices):
    conditionings = []
    for index in indices:
        case = CASES[index]
        text, glyphs, vision = case["valid_text_tokens"], case["valid_glyph_tokens"], case["task"] != "t2v"
        rows = deepstack_rows("reference", text, glyphs, vision=vision)
        states = {
            "text": normal(f"{index}.text", (1000, 24))[:text],
            "glyph": normal(f"{index}.glyph", (glyphs, 1472)),
            "vision": normal(f"{index}.vision", (729 * vision, 20)),
            "deepstack": 5 * normal(f"{index}.deepstack", (3, 1000, 24))[:, :rows],
        }
        conditionings.append(Conditioning(case["task"], (states,)))
    latents = torch.stack([normal(f"{index}.latents", (1, 9, 2, 3, 4)) for index in indices])
    network.condition_channels = lambda *_: latents[:, :, 4:]  # the recorded mask is noise, which no task gives
    sigma = torch.tensor([CASES[index]["timestep"] / 1000 for index in indices])
    return network(latents[:, :, :4], sigma, conditionings).flatten(1)


def assert_recorded(found, recorded):
    torch.testing.assert_close(found.flatten(), torch.tensor(recorded).flatten(), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def native():
    parts = ("transformer", "vae")
    return {part: {name: weight(name, shape) for name, shape in VECTORS[part]["tensors"].items()} for part in parts}


@pytest.fixture(scope="module")
def folder(native, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    for part, tensors in native.items():
        save_part(folder / part, VECTORS[part]["config"], tensors.items(), shards=3)
    return folder


def test_the_transformer_reproduces_upstream(folder):
    network = load(folder)
    for index, case in enumerate(CASES):
        assert_recorded(predict(network, index), case["output"])
    assert_recorded(predict(network, 0, 4), [CASES[0]["output"], CASES[4]["output"]])
    assert network.transformer.mm_in in network.frozen_modules(["t2v"])


@torch.no_grad()
def test_the_vae_reproduces_upstream(folder):
    vae = open_model(folder).encoder(CODEC).load(CPU, torch.float32).vae
    assert_recorded(vae.encode(normal("video", (1, 3, 9, 32, 32)).tanh()).latent_dist.mode(), VECTORS["vae"]["encode"])
    assert_recorded(vae.decode(normal("latent", (1, 4, 3, 2, 2))).sample[..., ::8, ::8], VECTORS["vae"]["decode"])


@torch.no_grad()
def test_latents_are_shifted_and_then_scaled(folder, native, tmp_path):
    config = VECTORS["vae"]["config"] | {"shift_factor": 0.5, "scaling_factor": 2.0}
    save_part(tmp_path / "vae", config, native["vae"].items())
    codecs = [open_model(each).encoder(CODEC).load(CPU, torch.float32) for each in (folder, tmp_path)]
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    plain, moved = (codec(EncodeRequest(CODEC), [pixels])["mean"] for codec in codecs)
    torch.testing.assert_close(moved, (plain - 0.5) * 2)
    assert np.abs(codecs[0].decode(plain).astype(int) - codecs[1].decode(moved)).max() <= 1


def test_a_transformer_without_deepstack_loads_and_adds_nothing(folder, native, tmp_path):
    save_part(tmp_path / "transformer", CONFIG | {"deepstack": None}, without(native["transformer"], "mm_in").items())
    off = predict(load(folder, deepstack="off"), 4)
    assert (off - torch.tensor(CASES[4]["output"])).abs().max() > 1e-2
    torch.testing.assert_close(predict(load(tmp_path), 4), off)


def test_hunyuan15_reads_a_single_file_with_fused_attention(folder, native, tmp_path):
    tensors = without(native["transformer"], "mm_in")
    for name in [name for name in tensors if "_attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = torch.cat(parts)
    save_file(tensors, tmp_path / "dit.safetensors")
    network = load(folder, "hunyuan15", transformer=str(tmp_path / "dit.safetensors"))
    assert_recorded(predict(network, 0), CASES[0]["output"])


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("double_blocks.3.txt_mlp.fc2.bias", {}, r"lacks double_blocks\.3\.txt_mlp\.fc2\.bias;"),
        ("mm_in", {}, r"lacks mm_in\.linear_1\.weight, .* and 1 more"),
        ("nothing", {"guidance_in.mlp.0.bias": torch.ones(1)}, r"unexpected tensor guidance_in\.mlp\.0\.bias"),
        ("nothing", {"img_in.proj.bias": torch.ones(1)}, r"img_in\.proj\.bias as \[1\], not \[32\]"),
        ("nothing", {"time_r_in.mlp.0.bias": torch.ones(1)}, "step-distilled"),
    ],
)
def test_a_wrong_tensor_is_named_as_the_checkpoint_has_it(native, tmp_path, dropped, added, message):
    save_part(tmp_path / "transformer", CONFIG, (without(native["transformer"], dropped) | added).items())
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("part", "names"), [("transformer", TRANSFORMER), ("vae", VAE)])
def test_names_go_there_and_back(native, part, names):
    back = dict(names.to_native(sorted(names.from_native(native[part].items()), key=lambda named: named[0])))
    torch.testing.assert_close(back, native[part], atol=0, rtol=0)


def test_lora_pairs_keep_their_effect_in_both_directions():
    def effects(pairs):
        return {name: up @ down for name, (down, up) in pairs.items()}

    refiner = "txt_in.individual_token_refiner.blocks.1.self_attn_qkv"
    outputs = {refiner: 12, "final_layer.adaLN_modulation.1": 8, "double_blocks.10.img_mod.linear": 24}
    theirs = {name: (normal(name, (2, 4)), normal(f"{name}.up", (size, 2))) for name, size in outputs.items()}
    ours = {
        part: (update.factors[LORA_A], update.factors[LORA_B])
        for name, (down, up) in theirs.items()
        for part, update in split(TRANSFORMER, name, LowRank({LORA_A: down, LORA_B: up}), len(up)).items()
    }
    torch.testing.assert_close(effects(ours), dict(TRANSFORMER.from_native(effects(theirs).items())))
    torch.testing.assert_close(effects(TRANSFORMER.pairs_to_native(ours)), effects(theirs))

    key = TRANSFORMER.diffusers(refiner)[1]
    alone = effects(TRANSFORMER.pairs_to_native({key: ours[key]}))[refiner]
    torch.testing.assert_close(alone, torch.cat([torch.zeros(4, 4), effects(ours)[key], torch.zeros(4, 4)]))
