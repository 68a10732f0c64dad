"""Wan's parts from the single files that musubi and ComfyUI users have."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from safetensors.torch import save_file

from kinoloom.core.errors import InputError
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.common.encoders import load_tokenizer
from kinoloom.families.common.family import VISION
from kinoloom.families.common.files import read_tensors
from kinoloom.families.wan.names import IMAGE_ENCODER, TEXT_ENCODER, TRANSFORMER, vae_names
from tests.families.test_wan import CPU, encoded, open_model
from tests.miniatures import kandinsky5, wan

PIXELS = [np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)]


def saved(tensors, file):
    save_file({name: tensor.contiguous().clone() for name, tensor in dict(tensors).items()}, file)
    return str(file)


def assert_encode_alike(first, second, request):
    results = [encoded(family, request, PIXELS) for family in (first, second)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("wan")


@pytest.fixture(scope="module")
def table(folder):
    return wan.make(folder, "2.1-flf2v")


@pytest.fixture
def native(table, folder):
    return dict(TRANSFORMER.to_native(read_tensors(folder / "transformer")))


def test_diffusers_reads_our_native_transformer_names(native, folder):
    stored = dict(read_tensors(folder / "transformer"))
    assert set(native) & set(stored) == {"patch_embedding.weight", "patch_embedding.bias"}
    theirs = convert_wan_transformer_to_diffusers(native)
    theirs["condition_embedder.image_embedder.pos_embed"] = theirs.pop("img_emb.emb_pos")  # which it does not convert
    torch.testing.assert_close(theirs, stored, atol=0, rtol=0)


def test_diffusers_reads_our_native_vae_names():
    vae = AutoencoderKLWan(base_dim=2)
    stored, names = dict(vae.state_dict()), vae_names(vae.config)
    native = dict(names.to_native(stored.items()))
    assert not set(native) & set(stored)
    torch.testing.assert_close(convert_wan_vae_to_diffusers(native), stored, atol=0, rtol=0)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_native_transformer_loads(table, native, tmp_path, prefix):
    file = saved({prefix + name: tensor for name, tensor in native.items()}, tmp_path / "dit.safetensors")
    ours, expected = (dict(open_model(table, transformer=path).weights()) for path in (file, None))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.parametrize("scale", ["scale_weight", "weight_scale"])
def test_scaled_fp8_weights_are_multiplied_out(table, native, tmp_path, scale):
    weight = native["blocks.0.ffn.0.weight"]
    native |= {
        "blocks.0.ffn.0.weight": (weight * 1000).to(torch.float8_e4m3fn),
        f"blocks.0.ffn.0.{scale}": torch.tensor(1e-3),
        "scaled_fp8": torch.zeros(2),
    }
    weights = dict(open_model(table, transformer=saved(native, tmp_path / "fp8.safetensors")).weights())
    torch.testing.assert_close(weights["transformer.blocks.0.ffn.net.0.proj.weight"], weight, atol=1e-5, rtol=1 / 16)


@pytest.mark.parametrize(
    ("variant", "example"),
    [("2.1-t2v", "decoder.upsamples.2.time_conv.bias"), ("2.2-5b", "decoder.upsamples.0.upsamples.2.time_conv.bias")],
)
def test_a_native_vae_loads(tmp_path, variant, example):
    table = wan.make(tmp_path, variant)
    family, stored = open_model(table), dict(read_tensors(tmp_path / "vae"))
    native = dict(vae_names(family.vae_config).to_native(stored.items()))
    assert example in native
    assert not set(native) & set(stored)
    assert_encode_alike(
        family, open_model(table, vae=saved(native, tmp_path / "vae.safetensors")), EncodeRequest(CODEC)
    )


@pytest.mark.parametrize("naming", ["comfyui", "native"])
def test_a_lone_text_encoder_loads(table, folder, tmp_path, naming):
    tensors = dict(read_tensors(folder / "text_encoder"))
    if naming == "native":
        tensors = dict(TEXT_ENCODER.to_native(tensors.items()))
        assert {"token_embedding.weight", "blocks.1.pos_embedding.embedding.weight"} <= set(tensors)
    else:
        tensors["spiece_model"] = torch.zeros(9, dtype=torch.uint8)
    lone = open_model(table, text_encoder=saved(tensors, tmp_path / "umt5.safetensors"))
    assert_encode_alike(open_model(table), lone, EncodeRequest(TEXT, text="a cat"))


def test_a_lone_image_encoder_loads_and_is_no_text_encoder(table, folder):
    file = str(folder / "image_encoder/model.safetensors")
    lone = open_model(table, image_encoder=file, text_encoder=file)
    assert_encode_alike(open_model(table), lone, EncodeRequest(VISION, options={"state": "first"}))
    with pytest.raises(InputError, match=r"model.safetensors lacks \d+ tensor\(s\) of the UMT5EncoderModel"):
        lone.encoder(TEXT).load(CPU, torch.float32)


def test_the_pickled_encoders_that_musubi_takes_load(table, folder, tmp_path):
    vision = {
        f"vision_model.{name.removeprefix('vision_model.')}": tensor
        for name, tensor in read_tensors(folder / "image_encoder")
        if name != "visual_projection.weight"
    }
    clip = dict(IMAGE_ENCODER.to_native(vision.items()))
    assert "visual.transformer.1.attn.to_qkv.weight" in clip
    assert all(name.startswith("visual.") for name in clip)
    clip["visual.cls_embedding"] = clip["visual.cls_embedding"][None, None]
    clip["visual.pos_embedding"] = clip["visual.pos_embedding"][None]
    torch.save(clip | {"log_scale": torch.tensor(1.0), "textual.norm.weight": torch.ones(2)}, tmp_path / "clip.pth")
    torch.save(dict(TEXT_ENCODER.to_native(read_tensors(folder / "text_encoder"))), tmp_path / "t5.pth")
    lone = open_model(table, image_encoder=str(tmp_path / "clip.pth"), text_encoder=str(tmp_path / "t5.pth"))
    for request in (EncodeRequest(VISION, options={"state": "first"}), EncodeRequest(TEXT, text="a cat")):
        assert_encode_alike(open_model(table), lone, request)


def test_a_pickle_that_would_run_code_is_refused(table, tmp_path):
    class Runs:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Runs()}, tmp_path / "dit.pth")
    with pytest.raises(InputError, match="running its code"):
        open_model(table, transformer=str(tmp_path / "dit.pth"))
    assert not (tmp_path / "ran").exists()


def test_a_missing_tensor_is_named_as_the_file_would_name_it(table, native, tmp_path):
    del native["blocks.1.cross_attn.k_img.bias"]
    with pytest.raises(InputError, match=r"dit.safetensors lacks blocks.1.cross_attn.k_img.bias"):
        dict(open_model(table, transformer=saved(native, tmp_path / "dit.safetensors")).weights())


@pytest.mark.parametrize("family", ["wan", "hunyuan15", "omniweaving", "kandinsky5", "cosmos"])
@pytest.mark.parametrize("name", ["decoder.conv1.weight", "diffusion_model.blocks.0.ffn.0.lora_A.weight"])
def test_a_vae_or_a_lora_given_as_the_transformer_is_refused_before_the_hub_is_asked(tmp_path, family, name):
    file = saved({name: torch.zeros(1)}, tmp_path / "wrong.safetensors")
    with pytest.raises(InputError, match=f"is not a {family} transformer: it has tensors such as {name}"):
        open_model({"family": family}, transformer=file)


def test_a_checkpoint_of_another_family_is_named(table, native, tmp_path):
    other = kandinsky5.make(tmp_path / "other")
    with pytest.raises(InputError, match="is of a kandinsky5 model, not wan"):
        open_model(other | {"family": "wan"})
    with pytest.raises(InputError, match=r"dit\.safetensors is of a wan model, not kandinsky5"):
        open_model(other, transformer=saved(native, tmp_path / "dit.safetensors"))
    with pytest.raises(InputError, match="is of a wan model, not hunyuan15"):
        open_model(table | {"family": "hunyuan15"}).network()
    with pytest.raises(InputError, match="describes AutoencoderKLHunyuanVideo, but wan needs AutoencoderKLWan"):
        open_model(table, vae=str(tmp_path / "other/vae"))


@pytest.mark.parametrize(
    ("key", "name", "fault"),
    [
        ("vae", "vae.onnx", "is in no format that can be read"),
        ("transformer", "cut.pth", "is damaged"),
        ("transformer", "cut.safetensors", "is not a whole safetensors file"),
        ("path", "dit.safetensors", "give it as model.transformer"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_at_once(table, tmp_path, key, name, fault):
    (tmp_path / name).write_bytes(b"not weights")
    with pytest.raises(InputError, match=fault):
        open_model(table, **{key: str(tmp_path / name)})


def test_opening_either_family_loads_no_torch(table, folder, tmp_path):
    lone = {"transformer": str(folder / "transformer/diffusion_pytorch_model.safetensors")}
    script = f"""
import sys
from kinoloom.families import FAMILIES
for table in {[table | lone, kandinsky5.make(tmp_path)]}:
    kind = FAMILIES[table["family"]]
    family = kind(kind.settings_type.parse(table))
    family.encoder("vae"), family.encoder("text"), family.sampling_defaults()
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_tokenizer_loads_though_its_class_needs_sentencepiece(tmp_path):
    wan.tokenizer().save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(config.read_text().replace("T5Tokenizer", "SiglipTokenizer"))
    assert load_tokenizer(tmp_path)("a cat")["input_ids"] == wan.tokenizer()("a cat")["input_ids"]
