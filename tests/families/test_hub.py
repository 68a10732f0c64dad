"""What is fetched from the Hub, which here is folders behind a stand-in for its client."""

import json
import shutil
from importlib import import_module

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from kinoloom.core.errors import InputError
from kinoloom.families import FAMILIES
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.common import hub
from kinoloom.families.common.family import VISION
from kinoloom.families.hunyuan15.family import WITH_EVERY_PART
from tests.families.test_wan import encoded, open_model
from tests.families.test_wan_weights import assert_encode_alike
from tests.miniatures import cosmos, hunyuan15, omniweaving, wan


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Each repository is the folder of its id under this. Downloads go to `fetched` beside it."""

    def snapshot_download(repo_id, revision, allow_patterns):
        name = f"{repo_id}@{revision}" if revision else repo_id
        source, target = tmp_path / "remote" / name, tmp_path / "fetched" / name
        if not source.exists():
            raise OSError("no such repository")
        files = [str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / file, target / file)
        return str(target)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    yield tmp_path / "remote"
    hub._download.cache_clear()


def fetched_weights(remote):
    return {file.parent.name for file in remote.with_name("fetched").rglob("*.safetensors")}


@pytest.mark.parametrize("name", ["hunyuan15", "kandinsky5", "wan", "cosmos"])
def test_single_files_need_no_path_and_fetch_no_weights(remote, name):
    kind = FAMILIES[name]
    folder = remote / kind.usual_weights
    table = import_module(f"tests.miniatures.{name}").make(folder, *["2.1-t2v"] * (name == "wan"))
    files = {part: str(file) for part in kind.part_names for file in (folder / part).glob("*.safetensors")}
    whole, lone = open_model(table), open_model({"family": name}, **files)
    torch.testing.assert_close(dict(lone.weights()), dict(whole.weights()), atol=0, rtol=0)
    for request in (EncodeRequest(CODEC), EncodeRequest(TEXT, text="a cat", options={"template": "video"})):
        assert_encode_alike(whole, lone, request)
    assert lone.sampling_defaults() == whole.sampling_defaults()
    assert fetched_weights(remote) == set()


@pytest.mark.parametrize(
    ("shapes", "settings", "release"),
    [
        ({"patch_embedding.weight": (1536, 16)}, {}, "2.1-T2V-1.3B"),
        ({"patch_embedding.weight": (5120, 16)}, {}, "2.1-T2V-14B"),
        ({"patch_embedding.weight": (5120, 16)}, {"trains": "low"}, "2.2-T2V-A14B"),
        ({"patch_embedding.weight": (5120, 36)}, {}, "2.2-I2V-A14B"),
        ({"patch_embedding.weight": (3072, 48)}, {}, "2.2-TI2V-5B"),
        ({"patch_embedding.weight": (5120, 36), "img_emb.proj.0.bias": (1280,)}, {}, "2.1-I2V-14B"),
        ({"img_emb.proj.0.bias": (1280,), "img_emb.emb_pos": (1, 514, 1280)}, {}, "2.1-FLF2V-14B"),
    ],
)
def test_a_wan_file_says_which_release_it_is(tmp_path, shapes, settings, release):
    assert release in open_model(wan.make(tmp_path, "2.2-t2v"), **settings).release_like(shapes)


def test_ltx2_reads_and_fetches_only_the_shards_that_transformers_would(remote, ltx2):
    """`Lightricks/LTX-2` keeps an older Gemma beside its own, under other names and with an index of its own."""
    table = ltx2.make(remote / "Lightricks/LTX-2", "2.0")
    folder = remote / "Lightricks/LTX-2/text_encoder"
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for stem, prefix in (("model", ""), ("diffusion_pytorch_model", "base_text_encoder.")):
        shard, named = f"{stem}-00001-of-00001.safetensors", {prefix + name: each for name, each in tensors.items()}
        save_file(named, folder / shard)
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(named, shard)}))
    cloned, fetched = open_model(table), open_model(table, path="Lightricks/LTX-2")
    assert_encode_alike(cloned, fetched, EncodeRequest(TEXT, text="a cat"))
    shards = remote.with_name("fetched").glob("*/*/text_encoder/*.safetensors")
    assert [file.name for file in shards] == ["model-00001-of-00001.safetensors"]
    keyed = [[file.name for file in family.encoder(TEXT).files] for family in (cloned, fetched)]
    assert keyed[0] == keyed[1] and "model-00001-of-00001.safetensors" in keyed[0]


def test_ltx_2_5_trains_its_undistilled_transformer(remote, ltx2):
    """diffusers' documentation gives this layout, in which the pipeline's own transformer is the distilled one."""
    name = "Lightricks/LTX-2.5-Diffusers"
    table = ltx2.save(
        {"transformer": ltx2.transformer("2.5", 8, 4), "scheduler": ltx2.scheduler(distilled=True)}, remote / name
    )
    assert open_model(table).sampling_defaults()["steps"] == 8
    shutil.copytree(remote / name / "transformer", remote / name / "transformer_full")
    family = open_model(table, path=name)
    assert dict(family.weights()) and fetched_weights(remote) == {"transformer_full"}
    assert family.sampling_defaults()["steps"] == 30


def test_omniweaving_takes_what_its_own_download_lacks_from_elsewhere(remote):
    folder = remote / "tencent/HY-OmniWeaving"
    table = omniweaving.make(folder)
    shutil.copytree(folder, remote / "whole")
    hunyuan15.make(remote / WITH_EVERY_PART)
    shutil.move(folder / "text_encoder/llm", remote / "Qwen/Qwen2.5-VL-7B-Instruct")
    for lacking in ("text_encoder/byt5-small", "text_encoder/Glyph-SDXL-v2", "vision_encoder"):
        shutil.rmtree(folder / lacking)

    family, whole = (open_model(table, path=path) for path in ("tencent/HY-OmniWeaving", str(remote / "whole")))
    request = EncodeRequest(TEXT, text="a cat", options={"mode": "t2v"})
    torch.testing.assert_close(encoded(family, request, []), encoded(whole, request, []), atol=0, rtol=0)
    donor = open_model({"family": "hunyuan15", "path": WITH_EVERY_PART})
    assert_encode_alike(family, donor, EncodeRequest(VISION, options={"shares": [1.0]}))
    assert fetched_weights(remote) == {"ckpt", "text_encoder_2", "image_encoder"}


def test_a_part_may_be_a_repository_of_its_own(remote):
    table = cosmos.make(remote / "local")
    expected = dict(open_model(table).weights())
    shutil.move(remote / "local/controlnet", remote / "owner/model@controls/edge")
    found = dict(open_model(table, controlnet="owner/model@controls/edge").weights())
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    with pytest.raises(InputError, match="owner/absent is not on disk, and the Hub did not give it"):
        open_model(table, controlnet="owner/absent").network()
    with pytest.raises(InputError, match=r"model\.vae models/vae\.safetensors does not exist"):
        open_model(table, vae="models/vae.safetensors")
