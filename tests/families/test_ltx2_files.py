"""LTX-2 in Lightricks' own files, in and out, and a LoRA from clips to its export."""

from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import kinoloom
from kinoloom.core.errors import InputError
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.weights.deltas import stack
from kinoloom.families.base import AUDIO_CODEC, CODEC, TEXT, EncodeRequest
from kinoloom.tools.export.metadata import read_header
from tests.engine.training.test_loop import weights
from tests.miniatures import ltx2
from tests.real_size.releases import family_of
from tests.support import frames_of, metrics, tone, write_manifest, write_recipe
from tests.tools.export.deltas import adapter, exporter, tuned, updates

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Gives a version's `[model]` tables: in diffusers' layout, and in Lightricks'. 2.0's shapes hide its heads."""

    @cache
    def made(version):
        folder, parts = tmp_path_factory.mktemp("ltx2"), ltx2.build(version, 32, 32 if version == "2.0" else 4)
        theirs = ltx2.save(parts, folder / "diffusers")
        return theirs, (ltx2.split_files if version == "2.5" else ltx2.single_file)(
            folder / "diffusers", folder / "own"
        )

    return made


@torch.no_grad()
def results(family):
    """All that a family's files decide."""
    encoders = Encoders(family, torch.device("cpu"), torch.float32)
    video = encoders[CODEC](EncodeRequest(CODEC), [frames_of(0, size=(64, 64))])["mean"]
    audio = encoders[AUDIO_CODEC](EncodeRequest(AUDIO_CODEC), [np.repeat(tone(440, 0.1), 2, axis=0)])["mean"]
    decoded = [torch.tensor(each) for each in (encoders.decode(video), encoders[AUDIO_CODEC].decode(audio))]
    return video, audio, decoded, encoders.encode(EncodeRequest(TEXT, text="A cat.")), dict(family.weights())


@SLOW
@pytest.mark.parametrize("version", ltx2.VERSIONS)
def test_lightricks_files_are_the_same_model_with_no_network(layouts, version):
    theirs, own = map(family_of, layouts(version))
    own.check_weights()
    assert (own.version, own.geometry, own.encoder_sizes()) == (version, theirs.geometry, theirs.encoder_sizes())
    differing = {key for key, value in own.config.items() if theirs.config[key] != value}
    assert differing == set()
    torch.testing.assert_close(results(own), results(theirs), atol=1e-5, rtol=1e-5)


def test_the_distilled_weights_are_told_by_their_name(layouts, tmp_path):
    source = Path(layouts("2.3")[0]["path"])
    table = ltx2.single_file(source, tmp_path, "ltx-2.3-22b-distilled")
    in_folder = {key: value for key, value in table.items() if key != "transformer"} | {"path": str(tmp_path)}
    assert [family_of(each).distilled for each in (table, in_folder, *layouts("2.3"))] == [True, True, False, False]
    assert family_of(table, distilled=False).sampling_defaults()["steps"] == 30


def test_a_wrong_file_is_refused_with_its_remedy(layouts, tmp_path):
    _, own = layouts("2.3")
    save_file({"decoder.t_embedder.mlp.0.weight": torch.ones(1)}, tmp_path / "vae.safetensors")
    gemma4 = load_file(own["text_encoder"])
    save_file(gemma4, tmp_path / "gemma.safetensors", {"gemma_config": '{"model_type": "gemma4_unified"}'})
    for key, file, message in (
        ("vae", tmp_path / "vae.safetensors", "diffusion decoder.*video-vae-conv-bf16"),
        ("vae", own["text_encoder"], r"does not hold the vae of an LTX-2.*check model\.vae"),
        ("text_encoder", tmp_path / "gemma.safetensors", r"gemma4_unified, but LTX-2\.3 reads prompts with Gemma 3"),
        ("transformer", own["text_encoder"], "is not a ltx2 transformer"),
    ):
        with pytest.raises(InputError, match=message):
            family_of(own | {key: str(file)}).check_weights()


def test_whole_weights_go_into_a_copy_of_the_single_file(layouts, tmp_path):
    theirs, own = layouts("2.3")
    family = family_of(own)
    deltas = [tuned(family)]
    (path,) = exporter(family, "comfyui").weights(deltas, tmp_path).paths
    before, after = load_file(own["transformer"]), load_file(path)
    assert before.keys() == after.keys()
    assert read_header(path)["config"] == read_header(Path(own["transformer"]))["config"]
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in before if not name.startswith("model.") or "_connector." in name}
    read = dict(family_of(own, transformer=str(path)).weights())
    torch.testing.assert_close(read, dict(stack(family.weights(), deltas)), atol=0, rtol=0)
    with pytest.raises(InputError, match="copy of Lightricks' file"):
        exporter(family_of(theirs), "comfyui").weights(deltas, tmp_path / "other")


@SLOW
@pytest.mark.parametrize("format", ["diffusers", "native"])
def test_diffusers_pipeline_loads_a_lora(layouts, tmp_path, format):
    """It reads the LoRAs of Lightricks' trainer too, which `native` writes."""
    family = family_of(layouts("2.3")[0], reference_downscale=2)
    delta = adapter(family)
    (path,) = exporter(family, format).adapter([delta], tmp_path).paths
    assert read_header(path)["reference_downscale_factor"] == "2"
    pipeline = diffusers.LTX2Pipeline(**ltx2.build("2.3", 32))
    pipeline.load_lora_weights(load_file(path))
    for name, update in updates(delta).items():
        layer = pipeline.transformer.get_submodule(name.removeprefix("transformer."))
        torch.testing.assert_close(layer.get_delta_weight("default_0"), update)


@SLOW
def test_a_lora_trains_on_sound_resumes_exactly_samples_and_exports(layouts, tmp_path):
    rows = write_manifest(tmp_path, 3, other=(32, 32), sound=True, frames=17)
    data = {"fps": 24, "frames": [17], "resolution": [64, 64], "tasks": {"t2v": 1, "extend": 1, "v2a": 1, "a2v": 1}}
    recipe = write_recipe(tmp_path, rows, model=layouts("2.3")[1], data=data, lora={"rank": 2})
    whole = kinoloom.train(recipe)
    kinoloom.train(recipe, "output=runs/broken", "train.steps=2")
    resumed = kinoloom.train(recipe, "output=runs/broken")
    assert metrics(resumed, "loss") == metrics(whole, "loss")
    torch.testing.assert_close(weights(resumed, 4), trained := weights(whole, 4), atol=0, rtol=0)
    assert {name.split(".")[4] for name in trained} == {"to_q", "to_k", "to_v", "to_out"}
    assert all(each.any() for name, each in trained.items() if "lora_B" in name)

    (video,) = kinoloom.sample(whole, prompt="a cat", extend=tmp_path / "0.mp4", out=tmp_path / "cat.mp4")
    assert kinoloom.read_video(video).shape == (17, 64, 64, 3)
    assert kinoloom.read_audio(video, rate=48_000).shape == (2, pytest.approx(34_000, abs=1100))
    kinoloom.export_weights(whole, format="comfyui", out=tmp_path / "cat.safetensors")
    assert "diffusion_model.transformer_blocks.1.audio_to_video_attn.to_q.alpha" in load_file(
        tmp_path / "cat.safetensors"
    )
