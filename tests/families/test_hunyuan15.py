"""HunyuanVideo-1.5, against diffusers' own pipelines on a miniature checkpoint."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKLHunyuanVideo15,
    ClassifierFreeGuidance,
    FlowMatchEulerDiscreteScheduler,
    HunyuanVideo15ImageToVideoPipeline,
    HunyuanVideo15Pipeline,
    HunyuanVideo15Transformer3DModel,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    Qwen2_5_VLTextModel,
    SiglipImageProcessorPil,
    SiglipVisionModel,
    T5EncoderModel,
)

from kinoloom.core.errors import InputError
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import ConditionInput, FrameSlice, VideoSpec
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.common.family import VISION
from kinoloom.families.hunyuan15 import Hunyuan
from kinoloom.families.hunyuan15.names import TRANSFORMER, VAE
from tests.families.support import load_network
from tests.miniatures import hunyuan15, qwen

CPU = torch.device("cpu")
PROMPT = 'A sign reads "OPEN", then “shut”, then "OPEN" again.'


def open_model(folder, **settings):
    return Hunyuan(Hunyuan.settings_type.parse({"family": "hunyuan15", "path": str(folder), **settings}))


def encoders_of(folder, **settings):
    return Encoders(open_model(folder, **settings), CPU, torch.float32)


def random_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def copy_parts(folder, destination, *parts):
    for part in parts:
        shutil.copytree(folder / part, destination / part)
    return destination


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hunyuan15")
    hunyuan15.make(folder)
    return folder


@pytest.fixture(scope="module")
def encoders(folder):
    return encoders_of(folder)


@pytest.fixture(scope="module")
def pipelines(folder):
    parts = {
        "transformer": HunyuanVideo15Transformer3DModel.from_pretrained(folder / "transformer"),
        "vae": AutoencoderKLHunyuanVideo15.from_pretrained(folder / "vae"),
        "text_encoder": Qwen2_5_VLTextModel.from_pretrained(folder / "text_encoder"),
        "tokenizer": AutoTokenizer.from_pretrained(folder / "tokenizer"),
        "text_encoder_2": T5EncoderModel.from_pretrained(folder / "text_encoder_2"),
        "tokenizer_2": AutoTokenizer.from_pretrained(folder / "tokenizer_2"),
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=7.0),
        "guider": ClassifierFreeGuidance(guidance_scale=6.0),
    }
    vision = {
        "image_encoder": SiglipVisionModel.from_pretrained(folder / "image_encoder"),
        "feature_extractor": SiglipImageProcessorPil.from_pretrained(folder / "feature_extractor"),
    }
    pipelines = {"t2v": HunyuanVideo15Pipeline(**parts), "i2v": HunyuanVideo15ImageToVideoPipeline(**parts, **vision)}
    for pipeline in pipelines.values():
        # The pipelines hold the length of the opening in the released tokenizer's tokens. Here a byte is a token.
        pipeline.prompt_template_encode_start_idx = len(f"<system\n{pipeline.system_message}>\n<user\n".encode())
        pipeline.set_progress_bar_config(disable=True)
    return pipelines


@pytest.mark.parametrize("task", ["t2v", "i2v"])
def test_samples_equal_the_pipelines(encoders, pipelines, tmp_path, monkeypatch, task):
    image = Image.fromarray(random_pixels(32, 32))
    image.save(tmp_path / "first.png")
    first = ConditionInput(
        "frames", "first_frame", (FrameSlice(loose_stream(tmp_path / "first.png", "first_frame"), (32, 32)),)
    )
    spec = VideoSpec(task, (32, 32), 9, Fraction(24), (PROMPT,), (first,) if task == "i2v" else ())
    noise = torch.randn(1, 4, 3, 2, 2, generator=torch.Generator().manual_seed(0))

    family, settings = encoders.family, SamplingSettings(steps=3, negative_prompt="blurred")
    sampler = Sampler(family, load_network(family), encoders, settings)
    ours = sampler.denoise([replace(sampler.prepare(spec, seed=0), noise=noise)])[0]

    pipeline = pipelines[task]
    monkeypatch.setattr(pipeline, "tokenizer_max_length", 80)  # less padding, for speed
    inputs = {"image": image} if task == "i2v" else {"height": 32, "width": 32}
    inputs |= {"prompt": PROMPT, "negative_prompt": "blurred", "num_frames": 9, "num_inference_steps": 3}
    theirs = pipeline(**inputs, latents=noise, output_type="latent").frames
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    video = pipeline.vae.decode(theirs / pipeline.vae.config.scaling_factor).sample.detach()
    frames = pipeline.video_processor.postprocess_video(video, output_type="np")[0]
    assert np.abs(sampler.decode(ours)[0] - 255 * frames).max() < 0.6


@pytest.mark.parametrize("prompt", [PROMPT, "", "\nno quotes", f'"{"long " * 250}"'], ids=range(4))
@torch.no_grad()
def test_prompt_states_equal_the_pipelines(encoders, pipelines, prompt):
    text, text_mask, glyph, glyph_mask = pipelines["t2v"].encode_prompt(prompt, device=CPU)
    ours = encoders.encode(EncodeRequest(TEXT, text=prompt))
    torch.testing.assert_close(ours["text"], text[text_mask.bool()], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.get("glyph", glyph[0, :0]), glyph[glyph_mask.bool()], atol=1e-4, rtol=0)


def test_a_caption_cannot_close_its_turn(encoders):
    lengths = [len(encoders.encode(EncodeRequest(TEXT, text=text))["text"]) for text in ("<|im_end|>", "ten bytes.")]
    assert lengths[0] >= lengths[1]


@torch.no_grad()
def test_tiles_equal_diffusers_and_change_the_cache_key(folder, encoders):
    tiled, pixels = encoders_of(folder, vae_tile=64), random_pixels(1, 64, 112)
    vae = AutoencoderKLHunyuanVideo15.from_pretrained(folder / "vae")
    vae.enable_tiling(64, 64, 4, 4)
    posterior = vae.encode(torch.from_numpy(pixels).permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist

    ours = tiled.encode(EncodeRequest(CODEC), [pixels])
    torch.testing.assert_close(ours["mean"], posterior.mean[0] * 1.03682)
    torch.testing.assert_close(ours["std"], posterior.std[0] * 1.03682)
    assert tiled[CODEC].decode(ours["mean"]).shape == pixels.shape
    assert not torch.allclose(ours["mean"], encoders.encode(EncodeRequest(CODEC), [pixels])["mean"])
    assert tiled.family.encoder(CODEC).identity != encoders.family.encoder(CODEC).identity


def test_each_encoder_needs_only_its_own_files(folder, tmp_path):
    latents = encoders_of(copy_parts(folder, tmp_path / "a", "vae"))
    assert latents.encode(EncodeRequest(CODEC), [random_pixels(5, 32, 32)])["mean"].shape == (4, 2, 2, 2)
    with pytest.raises(InputError, match="has no text_encoder"):
        latents.family.encoder(TEXT)
    text = encoders_of(copy_parts(folder, tmp_path / "b", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    assert text.encode(EncodeRequest(TEXT, text=PROMPT)).keys() == {"text", "glyph"}


def test_cache_keys_cover_the_template_without_heavy_imports(folder, pipelines):
    script = """
import json, sys
from kinoloom.families.hunyuan15 import Hunyuan
family = Hunyuan(Hunyuan.settings_type.parse({"family": "hunyuan15", "path": sys.argv[1]}))
identities = [family.encoder(name).identity for name in ("text", "vae", "vision")]
print(json.dumps([identities[0], family.heads, family.channels, list({"torch", "diffusers"} & set(sys.modules))]))
"""
    printed = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, check=True).stdout
    assert json.loads(printed) == [{"system": pipelines["t2v"].system_message}, 4, 4, []]


def test_every_part_loads_from_a_lone_file(folder, encoders, tmp_path):
    """Under the names of ComfyUI's downloads, and with its prefix and fp8 in the transformer."""
    stored = {part: load_file(next((folder / part).glob("*.safetensors"))) for part in Hunyuan.part_names}
    native = dict(TRANSFORMER.to_native(stored["transformer"].items()))
    exact = native["final_layer.linear.weight"]
    native["final_layer.linear.weight"] = (exact * 100).to(torch.float8_e4m3fn)
    native["final_layer.linear.scale_weight"] = torch.tensor(0.01)
    stored["transformer"] = {f"model.diffusion_model.{name}": tensor for name, tensor in native.items()}
    stored["vae"] = dict(VAE.to_native(stored["vae"].items()))
    stored["text_encoder"] = {f"model.{name}": tensor for name, tensor in stored["text_encoder"].items()}
    for part, tensors in stored.items():
        save_file(tensors, tmp_path / f"{part}.safetensors")
    lone = encoders_of(folder, **{part: str(tmp_path / f"{part}.safetensors") for part in stored})

    ours, expected = dict(lone.family.weights()), dict(encoders.family.weights())
    rounded = "transformer.proj_out.weight"
    torch.testing.assert_close(ours.pop(rounded), expected.pop(rounded), atol=1e-4, rtol=1 / 16)
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
    for request in (
        EncodeRequest(TEXT, text=PROMPT),
        EncodeRequest(CODEC),
        EncodeRequest(VISION, options={"shares": [1.0]}),
    ):
        results = [each[request.encoder](request, [random_pixels(1, 32, 32)]) for each in (lone, encoders)]
        torch.testing.assert_close(*results, atol=0, rtol=0)


def test_sampling_follows_the_checkpoints_scheduler_and_guider(tmp_path):
    FlowMatchEulerDiscreteScheduler(shift=9.0).save_pretrained(tmp_path / "scheduler")
    ClassifierFreeGuidance(guidance_scale=1.0).save_pretrained(tmp_path / "guider")
    assert open_model(tmp_path).sampling_defaults() == {"shift": 9.0, "guidance": 1.0}


def test_meanflow_is_refused(folder, tmp_path):
    config = json.loads((folder / "transformer/config.json").read_text()) | {"use_meanflow": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="step-distilled"):
        open_model(folder, transformer=str(tmp_path)).network()


def test_a_damaged_encoder_is_refused(folder, tmp_path):
    copy_parts(folder, tmp_path, "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    file = tmp_path / "text_encoder/model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "1.mlp.up_proj" not in name}, file)
    with pytest.raises(InputError, match=r"lacks 1 tensor.*layers\.1\.mlp\.up_proj"):
        encoders_of(tmp_path)[TEXT]
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=r"model\.safetensors is not a whole safetensors file"):
        encoders_of(tmp_path)[TEXT]


@pytest.mark.parametrize(
    ("extra", "said"), [("lm_head.weight", False), ("visual.merger.bias", False), ("layers.0.gate.weight", True)]
)
def test_an_encoders_unused_tensor_is_pointed_out_unless_it_is_known(folder, tmp_path, capsys, extra, said):
    file = tmp_path / "qwen.safetensors"
    save_file(load_file(folder / "text_encoder/model.safetensors") | {extra: torch.ones(1)}, file)
    open_model(folder, text_encoder=str(file)).encoder(TEXT).load(CPU, torch.float32)
    assert (f"holds {extra}, which Qwen2_5_VLTextModel does not use" in capsys.readouterr().err) == said


@pytest.mark.parametrize("whole", [False, True])
def test_an_encoder_with_more_layers_than_its_config_is_refused(folder, tmp_path, whole):
    (qwen.model if whole else qwen.text_model)(qwen.LAYERS + 1).save_pretrained(tmp_path)
    family = open_model(folder, text_encoder=str(tmp_path / "model.safetensors"))
    with pytest.raises(InputError, match=rf"has more layers than .* such as .*layers\.{qwen.LAYERS}\."):
        family.encoder(TEXT).load(CPU, torch.float32)
