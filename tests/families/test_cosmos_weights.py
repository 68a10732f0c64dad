"""The ways that Cosmos's weights are stored, and what is said of the wrong ones."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_cosmos_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from kinoloom.core.errors import InputError
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.cosmos.names import CONTROLNET, TRANSFORMER
from kinoloom.families.wan.names import vae_names
from tests.families.test_cosmos import CPU, conditioning, control, network_of, open_model, predict, random_video
from tests.miniatures import cosmos

WEIGHTS = "diffusion_pytorch_model.safetensors"
BOOKKEEPING = ("accum_iteration", "pos_embedder.seq", "blocks.0.self_attn.q_norm._extra_state")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosmos")
    cosmos.make(folder)
    return folder


def native(network, prefix="net."):
    """One file for the base and its branch, as NVIDIA has them."""
    base, branch = network.transformer.state_dict().items(), network.controlnet.state_dict().items()
    tensors = [*TRANSFORMER.to_native(base), *CONTROLNET.to_native(branch)]
    return {prefix + name: tensor for name, tensor in [*tensors, *((name, torch.zeros(1)) for name in BOOKKEEPING)]}


def saved(tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


def test_diffusers_reads_our_native_names(folder):
    network = network_of(folder)
    theirs = convert_cosmos_transformer_checkpoint_to_diffusers(native(network))
    expected = dict(network.transformer.state_dict())
    # Its converter knows no branch, but renames the insides of a branch's blocks as it does the base's.
    for name, tensor in network.controlnet.state_dict().items():
        name = name.replace("control_blocks", "control_transformer_blocks")
        expected[name.replace("patch_embed.proj", "control_embedder.proj.1")] = tensor
    torch.testing.assert_close(theirs, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("prefix", "cameras"), [("net.", 0), ("model.diffusion_model.", 0), ("", 3)])
def test_one_native_file_gives_the_base_and_its_branch(folder, tmp_path, prefix, cameras):
    network = network_of(folder, camera_count=cameras)
    for weight in network.parameters():
        weight.data += 0.01
    file = saved(native(network, prefix), tmp_path)
    loaded = network_of(folder, transformer=file, camera_count=cameras)
    assert torch.equal(predict(loaded, conditioning(control(1))), predict(network, conditioning(control(1))))
    if cameras:
        with pytest.raises(InputError, match=r"set model\.camera_count = 3"):
            network_of(folder, transformer=file)


def test_nvidias_pickle_loads_with_the_kernel_state_that_it_holds(folder, tmp_path):
    network = network_of(folder)
    torch.save(native(network) | {"net.blocks.1.attn._extra_state": io.BytesIO(b"state")}, tmp_path / "ema_bf16.pt")
    loaded = network_of(folder, transformer=str(tmp_path / "ema_bf16.pt"))
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), atol=0, rtol=0)


def test_a_named_branch_comes_from_another_native_file(folder, tmp_path):
    network = network_of(folder)
    loaded = network_of(folder, fresh_controlnet=True, controlnets={"depth": saved(native(network), tmp_path)})
    assert torch.equal(predict(loaded, conditioning(control(1, "depth"))), predict(network, conditioning(control(1))))


def test_a_branch_made_for_another_base_is_pointed_out(folder, tmp_path):
    torch.manual_seed(1)  # the miniature's own base comes from 0
    cosmos.controlnet(cosmos.transformer()).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="made for another base"):
        network_of(folder, controlnet=str(tmp_path))


def test_a_missing_tensor_is_named_as_the_file_would_name_it(folder, tmp_path):
    tensors = native(network_of(folder))
    del tensors["net.control_blocks.1.mlp.layer1.weight"]
    with pytest.raises(InputError, match=r"lacks control_blocks\.1\.mlp\.layer1\.weight"):
        network_of(folder, transformer=saved(tensors, tmp_path))


def test_the_encoders_come_from_lone_files(folder, tmp_path):
    names = vae_names(json.loads((folder / "vae/config.json").read_text()))
    vae = saved(dict(names.to_native(load_file(folder / "vae" / WEIGHTS).items())), tmp_path)
    reason = shutil.copy(folder / "text_encoder/model.safetensors", tmp_path / "reason.safetensors")
    whole, lone = (
        Encoders(open_model(folder, **files), CPU, torch.float32)
        for files in ({}, {"vae": vae, "text_encoder": str(reason)})
    )
    for request, pixels in ((EncodeRequest(TEXT, text="a cat"), []), (EncodeRequest(CODEC), [random_video(1, 0)])):
        torch.testing.assert_close(lone[request.encoder](request, pixels), whole[request.encoder](request, pixels))


def test_other_models_are_named_as_such(folder, tmp_path):
    with pytest.raises(InputError, match="describes AutoencoderKLWan, but cosmos needs"):
        network_of(folder, transformer=str(folder / "vae"))
    with pytest.raises(InputError, match="is of a wan model"):
        network_of(folder, transformer=saved({"patch_embedding.weight": torch.zeros(1)}, tmp_path))
    with pytest.raises(InputError, match="holds no Cosmos control branch"):
        network_of(folder, controlnet=str(folder / "transformer"))
    config = json.loads((folder / "transformer/config.json").read_text()) | {"use_crossattn_projection": False}
    shutil.copy(folder / "transformer" / WEIGHTS, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"before 2\.5"):
        network_of(folder, transformer=str(tmp_path))


@pytest.mark.parametrize("part", ["transformer", "controlnet"])
def test_a_folder_with_two_versions_is_not_read_as_one_model(folder, tmp_path, part):
    shutil.copytree(folder / part, tmp_path / part)
    shutil.copy(folder / part / WEIGHTS, tmp_path / part / "tuned.safetensors")
    with pytest.raises(InputError, match=rf"holds more than one model, as {WEIGHTS} and tuned\.safetensors"):
        network_of(folder, **{part: str(tmp_path / part)})


def test_cache_keys_need_no_heavy_imports(folder):
    script = """
import json, sys
from kinoloom.families.cosmos import Cosmos
family = Cosmos(Cosmos.settings_type.parse({"family": "cosmos", "path": sys.argv[1]}))
files = [file.name for name in ("text", "vae") for file in family.encoder(name).files]
print(json.dumps([files, family.heads, family.channels, list({"torch", "diffusers"} & set(sys.modules))]))
"""
    printed = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, check=True).stdout
    assert json.loads(printed) == [
        ["text_encoder", "config.json", "tokenizer.json", "tokenizer_config.json", "vae"],
        4,
        4,
        [],
    ]
