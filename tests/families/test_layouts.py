"""The owners' own folders and ComfyUI's single files, against the same weights in diffusers' layout."""

import shutil
from pathlib import Path

import pytest
import torch

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.engine.cache.keys import CacheKeys
from kinoloom.families import FAMILIES, open_family
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.common.family import VISION
from kinoloom.families.common.files import read_config, read_tensors
from tests.families.test_wan import encoded, open_model
from tests.families.test_wan_weights import PIXELS, assert_encode_alike
from tests.miniatures import cosmos, qwen, releases
from tests.real_size import hollow, parts
from tests.real_size.releases import omniweaving_tensors
from tests.support import metrics, write_manifest, write_recipe

A14B = "Wan-AI/Wan2.2-T2V-A14B"


def reopen(table, sources):
    return open_family(FAMILIES[table["family"]].settings_type.parse(table), sources)


def assert_same_model(ours, theirs):
    torch.testing.assert_close(dict(ours.weights()), dict(theirs.weights()), atol=0, rtol=0)
    for request in (EncodeRequest(CODEC), EncodeRequest(TEXT, text="a cat")):
        assert_encode_alike(ours, theirs, request)
    assert (ours.tasks, ours.experts, ours.geometry) == (theirs.tasks, theirs.experts, theirs.geometry)


def fingerprints(family, folder):
    return [CacheKeys(family, "float32", "float32", folder).encoder(name) for name in (CODEC, TEXT)]


@pytest.fixture(scope="module")
def whole(a14b):
    return open_model({"family": "wan", "path": str(a14b)})


@pytest.fixture(scope="module")
def owner(a14b, tmp_path_factory):
    return Path(releases.wan_owner(a14b, tmp_path_factory.mktemp("owner"), experts=True)["path"])


@pytest.fixture(scope="module")
def tencent(tmp_path_factory):
    return releases.hunyuan_owner(tmp_path_factory.mktemp("tencent"), "480p_t2v", "720p_t2v", "480p_i2v_distilled")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("clips"), 1)


@pytest.mark.parametrize("remote", [False, True])
def test_wans_own_folder_is_the_same_model(whole, owner, hub, remote):
    hub.publish(A14B, owner)
    family = open_model({"family": "wan", "path": A14B if remote else str(owner)})
    assert family.weights_on_disk != remote
    assert family.encoder_sizes().keys() == {CODEC, TEXT}
    assert not hub.weights
    assert_same_model(family, whole)
    assert family.weights_on_disk


def test_wan_21_has_its_transformer_at_the_top_of_its_folder(a14b, whole, tmp_path):
    family = open_model(releases.wan_owner(a14b, tmp_path, experts=False))
    first = {name: tensor for name, tensor in whole.weights() if name.startswith("transformer.")}
    torch.testing.assert_close(dict(family.weights()), first, atol=0, rtol=0)
    assert family.boundary is None
    assert_encode_alike(
        open_model({"family": "wan", "path": str(a14b)}, vae=str(tmp_path)), whole, EncodeRequest(CODEC)
    )


@pytest.mark.parametrize(
    ("variant", "value", "shift", "guidance"),
    [(None, 0, 5, 6), ("720p_t2v", 1, 9, 6), ("480p_i2v_distilled", 2, 5, 1)],
)
def test_a_variant_of_tencents_download_is_fetched_alone(tencent, hub, variant, value, shift, guidance):
    hub.publish("tencent/HunyuanVideo-1.5", Path(tencent["path"]))
    family = open_model(tencent, path="tencent/HunyuanVideo-1.5", variant=variant)
    assert all((tensor == value).all() for _, tensor in family.weights())
    assert {name.split("/")[1] for name in hub.weights} == {variant or "480p_t2v"}
    assert family.sampling_defaults() == {"shift": shift, "guidance": guidance}


def test_tencents_folder_has_encoders_and_needs_no_key_for_its_only_variant(tencent, tmp_path):
    family = open_model(tencent)
    family.check_weights()
    assert encoded(family, EncodeRequest(TEXT, text='a sign says "hi"'), []).keys() == {"text", "glyph"}
    assert encoded(family, EncodeRequest(VISION, options={"shares": [1.0]}), PIXELS).keys() == {"vision"}
    with pytest.raises(InputError, match="has no transformer/720p_i2v"):
        open_model(tencent, variant="720p_i2v").network()
    only = shutil.copytree(tencent["path"], tmp_path / "only", ignore=shutil.ignore_patterns("480p*", "*_encoder"))
    assert open_model(tencent, path=str(only)).sampling_defaults()["shift"] == 9


def test_single_files_are_the_same_model_and_ask_no_hub(comfyui, whole, hub):
    family = open_model(comfyui)
    family.check_weights()
    assert_same_model(family, whole)
    assert family.sampling_defaults() == whole.sampling_defaults()
    assert hub.requests == 0


def test_single_files_keep_the_keys_that_they_began_with(comfyui, a14b, hub, tmp_path):
    """The first release keyed them by the Hub's configs, as a recipe that names that model as `path` still does."""
    hub.publish(f"{A14B}-Diffusers", a14b)
    derived = open_model(comfyui)
    by_shapes, by_hub = fingerprints(derived, tmp_path), fingerprints(open_model(comfyui, path=str(a14b)), tmp_path)
    assert by_shapes != by_hub
    assert fingerprints(reopen(comfyui, {}), tmp_path) == by_hub, "an early run, on a machine that is new to it"
    assert fingerprints(open_model(comfyui), tmp_path) == by_hub, "a new run, beside an early cache"
    assert fingerprints(reopen(comfyui, derived.sources), tmp_path) == by_shapes
    assert not hub.weights


def test_hunyuans_released_files_need_only_a_tokenizer(tmp_path, hub):
    files = {"transformer": parts.HUNYUAN15, "vae": parts.HUNYUAN15_VAE, "text_encoder": parts.QWEN}
    files |= {"text_encoder_2": parts.BYT5, "image_encoder": parts.SIGLIP}
    table = {"family": "hunyuan15"}
    for key, part in files.items():
        file = tmp_path / f"ComfyUI/models/{key}_720p_i2v.safetensors"
        table[key] = str(hollow.write_file(file, part.tensors(torch.float16, native=True)))
    qwen.tokenizer().save_pretrained(tmp_path / "ComfyUI/comfy/text_encoders/qwen25_tokenizer")
    family = open_model(table)
    family.check_weights()
    assert (family.heads, family.channels, family.sampling_defaults()["shift"], hub.requests) == (16, 32, 7, 0)

    moved = shutil.move(tmp_path / "ComfyUI/comfy/text_encoders/qwen25_tokenizer", tmp_path / "tokenizer")
    assert open_model(table, tokenizer=str(moved)).qwen().processor == moved
    with pytest.raises(InputError, match=r"comes with no tokenizer; to need no network, set model\.tokenizer"):
        open_model(table).encoder(TEXT)


@pytest.mark.slow
def test_omniweavings_released_files_need_only_a_tokenizer(tmp_path, hub):
    files = {"vae": parts.HUNYUAN15_VAE, "text_encoder": parts.QWEN, "text_encoder_2": parts.BYT5}
    stored = {key: part.tensors(native=True) for key, part in (files | {"image_encoder": parts.SIGLIP}).items()}
    table = {"family": "omniweaving"}
    for key, tensors in (stored | {"transformer": omniweaving_tensors()}).items():
        table[key] = str(hollow.write_file(tmp_path / f"ComfyUI/models/{key}.safetensors", tensors))
    qwen.tokenizer().save_pretrained(tmp_path / "ComfyUI/comfy/text_encoders/qwen25_tokenizer")
    with pytest.raises(InputError, match="need the prompt templates that they were trained with"):
        open_model(table).encoder(TEXT)
    family = open_model(table, templates="own")
    family.check_weights()
    assert (family.heads, family.channels, hub.requests) == (16, 32, 0)

    vision = family.qwen().config["vision_config"]
    assert (vision["num_heads"], vision["fullatt_block_indexes"]) == (16, [7, 15, 23, 31])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files", "heads"),
    [
        ("wan", ("WAN_5B", "WAN_5B_VAE", "UMT5"), 24),
        ("kandinsky5", ("KANDINSKY_LITE", "KANDINSKY_VAE", "QWEN", "CLIP_TEXT"), 28),
        ("kandinsky5", ("KANDINSKY_IMAGE", "FLUX_VAE", "QWEN", "CLIP_TEXT"), 20),
        ("cosmos", ("COSMOS_PREDICT", "WAN_VAE", "QWEN"), 16),
    ],
)
def test_released_files_fit_the_configs_that_their_shapes_give(tmp_path, hub, name, files, heads):
    kind, table = FAMILIES[name], {"family": name}
    for key, part in zip(kind.part_names, files, strict=False):
        table[key] = str(hollow.write_file(tmp_path / f"{key}.safetensors", getattr(parts, part).tensors(native=True)))
    qwen.tokenizer().save_pretrained(tmp_path / "tokenizer")
    family = open_model(table | dict.fromkeys(kind.tokenizer_names, str(tmp_path / "tokenizer")))
    family.check_weights()
    assert (family.heads, hub.requests) == (heads, 0)


@pytest.mark.parametrize(
    ("key", "tensor", "fault"),
    [
        ("transformer_2", "blocks.0.self_attn.k.bias", "lacks blocks.0.self_attn.k.bias"),
        ("vae", "decoder.head.2.bias", "lacks decoder.head.2.bias"),
        ("text_encoder", "encoder.final_layer_norm.weight", "such as encoder.final_layer_norm.weight"),
    ],
)
def test_a_missing_tensor_is_refused_before_anything_is_cached(comfyui, clips, tmp_path, key, tensor, fault):
    kept = ((name, each) for name, each in read_tensors(Path(comfyui[key])) if name != tensor)
    model = comfyui | {key: releases.save(kept, tmp_path / "part.safetensors")}
    with pytest.raises(InputError, match=fault):
        kinoloom.train(write_recipe(tmp_path, clips, model=model, data={"fps": 24}))
    assert [file.name for file in tmp_path.rglob("*.safetensors")] == ["part.safetensors"]


def test_a_whole_model_named_for_one_part_gives_only_that_part(a14b, whole, owner, hub):
    hub.publish("someone/diffusers", a14b)
    hub.publish(A14B, owner)
    family = open_model({"family": "wan", "path": str(a14b)}, vae=A14B, transformer_2="someone/diffusers")
    assert_same_model(family, whole)
    assert hub.weights == {"Wan2.1_VAE.pth", "transformer_2/diffusion_pytorch_model.safetensors"}


def test_a_parts_repository_gives_no_weights_from_its_folders(a14b, whole, hub, tmp_path):
    shutil.copytree(a14b / "vae", tmp_path / "vae")
    shutil.copytree(a14b / "transformer", tmp_path / "vae/other")
    hub.publish("someone/vae", tmp_path / "vae")
    assert_encode_alike(
        open_model({"family": "wan", "path": str(a14b)}, vae="someone/vae"), whole, EncodeRequest(CODEC)
    )
    assert hub.weights == {"diffusion_pytorch_model.safetensors"}


@pytest.mark.parametrize("name", ["wan", "cosmos"])
def test_scan_and_plan_download_no_weights(a14b, owner, clips, hub, tmp_path, name):
    if name == "wan":
        hub.publish(f"{A14B}-Diffusers", a14b)
        hub.publish(A14B, owner)
        hub.publish("someone/tuned", a14b / "transformer")
        model = {"family": "wan", "transformer": "someone/tuned", "transformer_2": A14B, "vae": A14B}
    else:
        cosmos.make(tmp_path / "cosmos")
        hub.publish("someone/base", tmp_path / "cosmos")
        hub.publish("someone/depth", tmp_path / "cosmos/controlnet")
        model = {"family": "cosmos", "path": "someone/base", "controlnets": {"depth": "someone/depth"}}
    recipe = write_recipe(tmp_path, clips, model=model, data={"fps": 24})
    kinoloom.scan(recipe)
    kinoloom.plan(recipe)
    assert hub.step_data
    assert not hub.weights


def test_a_run_keeps_the_commit_that_it_resolved(a14b, whole, hub, tmp_path):
    table, first = {"family": "wan", "path": "someone/model"}, hub.publish("someone/model", a14b)
    family = open_model(table)
    assert family.sources["commits"] == {"someone/model": first}

    newer = shutil.copytree(a14b, tmp_path / "newer")
    shutil.copytree(a14b / "transformer_2", newer / "transformer", dirs_exist_ok=True)
    second = hub.publish("someone/model", newer)
    for pinned in family, reopen(table, family.sources):
        torch.testing.assert_close(dict(pinned.weights()), dict(whole.weights()), atol=0, rtol=0)
    assert open_model(table).sources["commits"] == {"someone/model": second}


def test_a_run_records_its_commits_and_resumes_from_them(a14b, owner, clips, hub, tmp_path):
    commits = {"someone/model": hub.publish("someone/model", a14b), A14B: hub.publish(A14B, owner)}
    model = {"family": "wan", "path": "someone/model", "text_encoder": A14B}
    recipe = write_recipe(tmp_path, clips, model=model, data={"fps": 24}, lora={"rank": 2})
    kinoloom.train(recipe, "train.steps=1")
    assert read_config(tmp_path / "runs/recipe/run.json")["sources"]["commits"] == commits
    (empty := tmp_path / "empty").mkdir()
    for name in commits:
        hub.publish(name, empty)
    kinoloom.train(recipe, "train.steps=2")
    assert metrics(tmp_path / "runs/recipe", "step") == [[1], [2]]
