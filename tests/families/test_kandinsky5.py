"""Kandinsky 5, against diffusers' own pipelines on miniature checkpoints."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKLHunyuanVideo,
    AutoModel,
    FlowMatchEulerDiscreteScheduler,
    Kandinsky5I2VPipeline,
    Kandinsky5T2IPipeline,
    Kandinsky5T2VPipeline,
    Kandinsky5Transformer3DModel,
)
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.transformers import transformer_kandinsky
from packaging.version import Version
from transformers import AutoTokenizer, CLIPTextModel, Qwen2_5_VLForConditionalGeneration

from kinoloom.core.errors import InputError
from kinoloom.core.routing import Routing
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.common.files import read_tensors
from kinoloom.families.kandinsky5 import nabla
from kinoloom.families.kandinsky5.family import templates
from tests.families.routing import routing_by_masks
from tests.families.support import load_network
from tests.families.test_wan import (
    CPU,
    PROMPT,
    assert_batches_as_alone,
    conditionings_of,
    encoded,
    noise,
    open_model,
    sampler_of,
    spec_of,
)
from tests.families.test_wan_weights import assert_encode_alike, saved
from tests.miniatures import kandinsky5

VAE_NAMES = {
    "down_blocks": "down",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "resnets": "block",
    "samplers.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    ".to_": ".",
}


class Processor:
    """Qwen's processor needs torchvision. Given no pictures it is its tokenizer."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.decode = self.tokenizer.decode

    def __call__(self, images, videos, **arguments):
        return self.tokenizer(**arguments)


def pipeline_of(kind, table, spelling="prompt"):
    folder = Path(table["path"])
    pipeline = kind(
        transformer=Kandinsky5Transformer3DModel.from_pretrained(folder / "transformer"),
        vae=AutoModel.from_pretrained(str(folder / "vae")),
        text_encoder=Qwen2_5_VLForConditionalGeneration.from_pretrained(folder / "text_encoder"),
        tokenizer=Processor(folder / "tokenizer"),
        text_encoder_2=CLIPTextModel.from_pretrained(folder / "text_encoder_2"),
        tokenizer_2=AutoTokenizer.from_pretrained(folder / "tokenizer_2"),
        scheduler=FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
    )
    pipeline.prompt_template = re.sub("a promp?t engineer", f"a {spelling} engineer", pipeline.prompt_template)
    # The pipelines hold the length of the opening in the released tokenizer's tokens.
    opening = pipeline.prompt_template.partition("{}")[0]
    pipeline.prompt_template_encode_start_idx = len(pipeline.tokenizer.tokenizer(opening)["input_ids"])
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def attend_densely(query, key, value, attn_mask, **_):
    """diffusers' NABLA mask, applied token by token, as eager flex attention would ignore it."""
    if attn_mask is not None:
        attn_mask = attn_mask.to_dense().bool().repeat_interleave(64, 2).repeat_interleave(64, 3)
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value)), attn_mask).transpose(1, 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda variant: kandinsky5.make(tmp_path_factory.mktemp("kandinsky5"), variant))


MENDED_I2V = pytest.mark.skipif(
    Version(version("diffusers")) < Version("0.40"),
    reason="this pipeline also puts the image in the condition's channels",
)
OLDER_ROUNDING = pytest.mark.xfail(
    Version(version("torch")) < Version("2.12"), reason="rounding puts one value of 6,144 off by 1.8e-4, not 0.7e-4"
)


@pytest.mark.parametrize(
    ("variant", "kind", "size", "frames"),
    [
        ("video", Kandinsky5T2VPipeline, (48, 32), 9),
        pytest.param("video", Kandinsky5I2VPipeline, (48, 32), 25, marks=MENDED_I2V),
        ("image", Kandinsky5T2IPipeline, (48, 32), 1),
        pytest.param("nabla", Kandinsky5T2VPipeline, (256, 128), 9, marks=OLDER_ROUNDING),
    ],
)
@torch.no_grad()
def test_samples_equal_the_pipelines(model, tmp_path, monkeypatch, variant, kind, size, frames):
    spec, images = spec_of(tmp_path, "i2v" if kind is Kandinsky5I2VPipeline else "t2v", size, frames)
    pipeline = pipeline_of(kind, model(variant))
    spelled = {"video" if frames > 1 else "image": pipeline.prompt_template}  # ours has a misspelling
    monkeypatch.setattr("kinoloom.families.kandinsky5.encoders.templates", lambda: spelled)
    sampler = sampler_of(open_model(model(variant)), steps=3)
    prepared = sampler.prepare(spec, seed=0)
    ours = sampler.denoise([prepared])[0]

    pipeline.resolutions = [size]  # or the image pipeline would make it a megapixel
    monkeypatch.setattr(f"{kind.__module__}.randn_tensor", lambda *_, **__: prepared.noise.movedim(1, -1).clone())
    monkeypatch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator: self.mode())
    if variant == "nabla":
        monkeypatch.setattr(transformer_kandinsky, "dispatch_attention_fn", attend_densely)
    inputs = {"prompt": PROMPT, "width": size[0], "height": size[1], "num_inference_steps": 3, "return_dict": False}
    inputs |= ({"num_frames": frames} if frames > 1 else {}) | ({"image": images[0]} if images else {})
    (theirs,) = pipeline(**inputs, output_type="latent")
    torch.testing.assert_close(ours, theirs.movedim(-1, 1), atol=1e-4, rtol=0)
    if variant != "nabla" and not images:
        (video,) = pipeline(**inputs, output_type="np")
        assert np.abs(sampler.decode(ours)[0] - 255 * video[0]).max() < 0.6


@pytest.mark.parametrize("size", [(480, 496), (464, 480)])
@torch.no_grad()
def test_space_is_squeezed_as_the_pipeline_squeezes_it(model, size):
    network, grid = load_network(open_model(model("video"))), torch.Size([1, size[1] // 16, size[0] // 16])
    scale = Kandinsky5T2VPipeline._get_scale_factor(None, size[1], size[0])
    theirs = network.transformer.visual_rope_embeddings((1, *grid), [torch.arange(side) for side in grid], scale)
    torch.testing.assert_close(network._rotation(grid, CPU)[1], theirs[..., 0, :, 1, 0])


@pytest.mark.parametrize(("frames", "kind"), [(9, Kandinsky5T2VPipeline), (1, Kandinsky5T2IPipeline)])
@torch.no_grad()
def test_videos_and_images_get_their_own_template(model, tmp_path, frames, kind):
    prompt = "long " * 150
    (conditioning,) = conditionings_of(open_model(model("video")), spec_of(tmp_path, frames=frames, prompt=prompt)[0])
    pipeline = pipeline_of(kind, model("video"), spelling="promt")  # as the weights were trained
    text, pooled, _ = pipeline.encode_prompt(prompt, max_sequence_length=512)
    torch.testing.assert_close(conditioning.embeddings[0], {"text": text[0], "pooled": pooled[0]}, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("settings", "read"), [({}, 256), ({"text_tokens": 300}, 300)])
@torch.no_grad()
def test_a_video_model_reads_as_many_tokens_as_kandinskys_program_gives_it(model, tmp_path, settings, read):
    family = open_model(model("video"), **settings)
    (whole,) = conditionings_of(family, spec_of(tmp_path, prompt="long " * 400)[0])
    network, (embeddings,) = load_network(family), whole.embeddings

    def predicted(tokens):
        cut = replace(whole, embeddings=[embeddings | {"text": embeddings["text"][:tokens]}])
        return network(noise(1, 1, 4, 3, 4, 6), torch.tensor([0.5]), [cut])

    assert len(embeddings["text"]) > read
    assert torch.equal(predicted(None), predicted(read)) and not torch.equal(predicted(read), predicted(read - 1))


def test_a_batch_may_mix_unequal_captions_and_given_frames(model, tmp_path):
    spec, _ = spec_of(tmp_path, "key_frames_to_v")
    assert_batches_as_alone(open_model(model("video")), [spec, replace(spec, captions=("",), conditions=())])


@torch.no_grad()
def test_the_first_and_last_frames_are_stills_inside_the_sample(model, tmp_path):
    spec, images = spec_of(tmp_path, "key_frames_to_v")
    sampler = sampler_of(open_model(model("video")), steps=1)
    prepared = sampler.prepare(spec, seed=0)
    latents = sampler.denoise([prepared])
    for at, image in zip((0, -1), images, strict=True):
        still = encoded(sampler.family, EncodeRequest(CODEC), [np.array(image)[None]])["mean"]
        torch.testing.assert_close(latents[0, 0, :, at], still[:, 0])
    assert sampler.network.inject_clean_frames(latents, [prepared.conditioning])[1].flatten().tolist() == [0, 1, 0]


def test_nabla_chooses_the_blocks_that_diffusers_does():
    query, key = noise(2, 1, 24 * 64, 2, 8) + 2 * noise(2, 1, 24, 2, 8).repeat_interleave(64, 2)
    near = Kandinsky5T2VPipeline.fast_sta_nabla(4, 2, 3, 3, 1, 3, device="cpu")
    kernel = nabla.Nabla(nabla.neighbours((4, 2, 3), (3, 1, 3), CPU), 0.8)
    ours = nabla.block_mask(kernel.choose(query.transpose(1, 2), key.transpose(1, 2)))
    assert torch.equal(ours.to_dense(), transformer_kandinsky.nablaT_v2(query, key, near, 0.8).to_dense())
    assert near.float().mean() < ours.to_dense().float().mean() < 0.6


def test_nabla_trains_and_with_every_block_kept_is_dense(model, tmp_path):
    conditionings, results = conditionings_of(open_model(model("nabla")), spec_of(tmp_path)[0]), []
    for settings in ({"attention": "dense"}, {"nabla_keep": 1.0}, {}):
        network = load_network(open_model(model("nabla"), **settings))
        predicted = network(noise(1, 1, 4, 2, 32, 16), torch.tensor([0.5]), conditionings)
        results.append([predicted, *torch.autograd.grad(predicted.square().mean(), list(network.parameters()))])
    torch.testing.assert_close(results[0], results[1], atol=1e-5, rtol=0)
    assert (results[0][0] - results[2][0]).abs().max() > 1e-3


def test_nabla_routes_whole_squares_which_keep_their_neighbours(model, tmp_path, monkeypatch):
    family, noisy, sigma = open_model(model("nabla"), nabla_keep=1.0), noise(1, 1, 4, 2, 32, 64), torch.tensor([0.5])
    conditionings, network = conditionings_of(family, spec_of(tmp_path)[0]), load_network(family).train()
    network.use_routing(Routing(0.5))
    kernels, choose = [], nabla.Nabla.choose
    monkeypatch.setattr(nabla.Nabla, "choose", lambda self, *args: kernels.append(self) or choose(self, *args))
    with torch.no_grad():
        predicted = network(noisy, sigma, conditionings)
        some, every = kernels[0].near, kernels[-1].near
        with routing_by_masks() as routes:
            torch.testing.assert_close(predicted, network(noisy, sigma, conditionings), atol=1e-4, rtol=0)
    squares = routes[0].some.kept[::64] // 64
    assert len(squares) == 8
    assert some.tolist() == [[every[one, other] for other in squares] for one in squares]


def test_nabla_reaches_its_sides_by_buckets_or_by_stretching(model):
    buckets, stretching = (open_model(model("nabla"), nabla_sides=way) for way in ("bucket", "stretch"))
    assert (buckets.geometry.multiple, stretching.geometry.multiple) == (128, 16)
    assert buckets.encoder(CODEC).identity != stretching.encoder(CODEC).identity

    pixels = np.random.default_rng(0).integers(0, 256, (1, 48, 144, 3), np.uint8)
    vae = AutoencoderKLHunyuanVideo.from_pretrained(model("nabla")["path"], subfolder="vae")
    frames = F.interpolate(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1, (128, 256), mode="bilinear")
    theirs = vae.encode(frames[:, :, None]).latent_dist.mode()[0].detach() * 0.476986
    torch.testing.assert_close(encoded(stretching, EncodeRequest(CODEC), [pixels])["mean"], theirs)
    assert stretching.geometry.latent_size((144, 48)) == (theirs.shape[3], theirs.shape[2])
    with pytest.raises(InputError, match="need NABLA"):
        open_model(model("video"), nabla_sides="stretch")


def test_what_a_model_cannot_make_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="at most 1 frame"):
        conditionings_of(open_model(model("image")), spec_of(tmp_path)[0])
    with pytest.raises(InputError, match="sides of at most 2048"):
        conditionings_of(open_model(model("video")), spec_of(tmp_path, size=(2064, 32))[0])
    with pytest.raises(InputError, match="cannot do the task i2v"):
        open_model(model("image")).check("i2v")


def test_the_templates_keep_the_misspelling_that_the_weights_were_trained_with():
    assert all("You are a promt engineer." in template for template in templates().values())


def test_every_part_loads_from_a_lone_file(model):
    table = model("video")
    parts = ("transformer", "vae", "text_encoder", "text_encoder_2")
    whole = open_model(table)
    lone = open_model(table, **{part: str(next(Path(table["path"], part).glob("*.safetensors"))) for part in parts})
    torch.testing.assert_close(dict(lone.weights()), dict(whole.weights()), atol=0, rtol=0)
    for request in (EncodeRequest(CODEC), EncodeRequest(TEXT, text="a cat", options={"template": "video"})):
        assert_encode_alike(whole, lone, request)


def test_qwen_loads_from_a_config_of_the_released_flat_form(model, tmp_path):
    table = model("video")
    folder = shutil.copytree(Path(table["path"], "text_encoder"), tmp_path / "qwen")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(flat))
    request = EncodeRequest(TEXT, text="a cat", options={"template": "video"})
    assert_encode_alike(open_model(table), open_model(table, text_encoder=str(folder)), request)


@pytest.mark.parametrize(("variant", "axes"), [("image", 2), ("video", 3)], ids=["FLUX's", "ComfyUI's"])
def test_a_vae_loads_under_another_programs_names(model, tmp_path, variant, axes):
    table, tensors = model(variant), {}
    for name, tensor in read_tensors(Path(table["path"], "vae")):
        name = re.sub(r"up_blocks\.(\d)", lambda level: f"up.{3 - int(level[1])}", name)
        for ours, theirs in VAE_NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor.view(*tensor.shape, *[1] * axes) if tensor.ndim == 2 else tensor
    lone = open_model(table, vae=saved(tensors, tmp_path / "ae.safetensors"))
    assert "decoder.mid.attn_1.proj_out.weight" in tensors
    assert_encode_alike(open_model(table), lone, EncodeRequest(CODEC))


@pytest.mark.parametrize("variant", ["video", "image"])
def test_tiles_keep_the_shape_and_change_the_cache_key(model, variant):
    families = [open_model(model(variant), vae_tile=tile) for tile in (None, 64)]
    pixels = [np.random.default_rng(0).integers(0, 256, (1, 32, 112, 3), np.uint8)]
    whole, tiled = (encoded(family, EncodeRequest(CODEC), pixels)["mean"] for family in families)
    assert whole.shape == tiled.shape == (4, 1, 4, 14)
    assert not torch.equal(whole, tiled)
    assert families[0].encoder(CODEC).identity != families[1].encoder(CODEC).identity
