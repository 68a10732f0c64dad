"""Wan, against diffusers' own pipelines on miniature checkpoints."""

from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from PIL import Image

from kinoloom.core.errors import InputError
from kinoloom.data.index.streams import loose_stream
from kinoloom.data.specs import ConditionInput, FrameSlice, VideoSpec
from kinoloom.engine.cache.encoding import Encoders, assemble
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.families import FAMILIES
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.common.solvers import unipc
from tests.families.support import load_network
from tests.miniatures import wan

CPU = torch.device("cpu")
PROMPT = "A  cat &amp; a “dog”\n"


def open_model(table, **settings):
    kind = FAMILIES[table["family"]]
    return kind(kind.settings_type.parse(table | settings))


def sampler_of(family, **settings):
    """With the checkpoint's own defaults, but few steps."""
    values = {**family.defaults["sampling"], **family.sampling_defaults(), "steps": 4, **settings}
    return Sampler(family, load_network(family), Encoders(family, CPU, torch.float32), SamplingSettings(**values))


def spec_of(folder, task="t2v", size=(48, 32), frames=9, prompt=PROMPT):
    """A scene whose given frames are random pictures, and those pictures."""
    places = {"t2v": (), "i2v": (0,), "key_frames_to_v": (0, frames // 4)}[task]
    images, conditions = [], []
    for at in places:
        images.append(Image.fromarray(np.random.default_rng(at).integers(0, 256, (*size[::-1], 3), np.uint8)))
        images[-1].save(folder / f"{at}.png")
        conditions.append(
            ConditionInput(
                "frames", "key_frame", (FrameSlice(loose_stream(folder / f"{at}.png", "key_frame"), size),), at
            )
        )
    return VideoSpec(task, size, frames, Fraction(16), (prompt,), tuple(conditions)), images


@torch.no_grad()
def conditionings_of(family, *specs):
    encoders = Encoders(family, CPU, torch.float32)
    return [assemble(family, spec, encoders.encode) for spec in specs]


@torch.no_grad()
def encoded(family, request, pixels):
    return family.encoder(request.encoder).load(CPU, torch.float32)(request, pixels)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_batches_as_alone(family, specs):
    """Samples do not depend on their neighbours, and with any of them every weight is used, in bfloat16 too."""
    network, conditionings = load_network(family), conditionings_of(family, *specs)
    x, sigma = noise(len(specs), 1, 4, 3, 4, 6), torch.linspace(0.2, 0.7, len(specs))
    together = network(x, sigma, conditionings)
    for index, conditioning in enumerate(conditionings):
        sample = x[index, None], sigma[index, None], [conditioning]
        torch.testing.assert_close(network(*sample)[0], together[index], atol=1e-5, rtol=0)
        with torch.autocast("cpu", torch.bfloat16):
            rough = network(*sample).float()
        torch.testing.assert_close(rough[0], together[index], atol=0.1, rtol=0)
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(rough.sum(), list(network.parameters())))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda variant, **options: wan.make(tmp_path_factory.mktemp("wan"), variant, **options))


@pytest.mark.parametrize("variant", wan.VARIANTS)
@torch.no_grad()
def test_samples_equal_the_pipelines(model, tmp_path, variant):
    table = model(variant, spatial=16)
    sampler = sampler_of(open_model(table), negative_prompt="blurred")
    width, height = size = (64, 32) if variant == "2.2-5b" else (48, 32)
    for task in sampler.family.tasks:
        spec, images = spec_of(tmp_path, task, size)
        prepared = sampler.prepare(spec, seed=0)
        ours = sampler.denoise([prepared])[0]

        pipeline = (WanImageToVideoPipeline if images else WanPipeline).from_pretrained(table["path"])
        pipeline.set_progress_bar_config(disable=True)
        inputs = dict(zip(("image", "last_image"), images, strict=False))
        inputs |= {"prompt": PROMPT, "negative_prompt": "blurred", "width": width, "height": height, "num_frames": 9}
        settings, boundary = sampler.settings, sampler.family.boundary
        pipeline.scheduler.register_to_config(flow_shift=settings.shift)
        inputs["guidance_scale"] = settings.guidance_at(1.0, boundary)
        inputs["guidance_scale_2"] = settings.guidance_at(0.0, boundary) if boundary else None
        theirs = pipeline(**inputs, num_inference_steps=4, latents=prepared.noise, output_type="latent").frames
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    video = pipeline(**inputs, num_inference_steps=4, latents=prepared.noise).frames[0]
    assert np.abs(sampler.decode(ours)[0] - 255 * video).max() < 0.6


def test_tasks_and_geometry_follow_the_checkpoint(model):
    families = {variant: open_model(model(variant, spatial=16)) for variant in wan.VARIANTS}
    assert {variant: family.tasks for variant, family in families.items()} == {
        "2.1-t2v": ("t2v",),
        "2.1-i2v": ("i2v",),
        "2.1-flf2v": ("key_frames_to_v",),
        "2.2-t2v": ("t2v",),
        "2.2-i2v": ("i2v", "key_frames_to_v"),
        "2.2-5b": ("t2v", "i2v"),
    }
    shapes = [(each.geometry.spatial, each.geometry.multiple, each.geometry.fps) for each in families.values()]
    assert shapes == [(8, 16, 16)] * 5 + [(16, 32, 24)]


@pytest.mark.parametrize("variant", ["2.1-i2v", "2.1-flf2v", "2.2-5b"])
def test_a_batch_may_mix_captions_and_dropped_frames(model, tmp_path, variant):
    family = open_model(model(variant))
    spec, _ = spec_of(tmp_path, family.tasks[-1])
    assert_batches_as_alone(family, [spec, replace(spec, captions=("",), conditions=())])


def test_the_5b_model_leaves_its_given_frame_out_of_the_loss(model, tmp_path):
    family = open_model(model("2.2-5b"))
    conditionings = conditionings_of(family, spec_of(tmp_path, "i2v")[0], spec_of(tmp_path)[0])
    _, mask = load_network(family).inject_clean_frames(noise(2, 1, 4, 3, 4, 6), conditionings)
    assert mask.flatten(1).tolist() == [[0, 1, 1], [1, 1, 1]]


def test_a_key_frame_in_the_middle_is_refused(model, tmp_path):
    spec, _ = spec_of(tmp_path, "key_frames_to_v")
    with pytest.raises(InputError, match="frame 8 of 13, but Wan takes only the first and the last"):
        conditionings_of(open_model(model("2.2-i2v", spatial=16)), replace(spec, frames=13))


@pytest.mark.parametrize(("sigma", "used"), [(0.874, "transformer_2"), (0.875, "transformer")])
def test_only_the_expert_of_a_noise_level_learns(model, tmp_path, sigma, used):
    family = open_model(model("2.2-t2v", spatial=16))
    assert family.experts == ((0.875, 1.0), (0.0, 0.875))
    network = load_network(family)
    network(
        noise(1, 1, 4, 3, 4, 6), torch.tensor([sigma]), conditionings_of(family, spec_of(tmp_path)[0])
    ).sum().backward()
    assert all((weight.grad is not None) == name.startswith(f"{used}.") for name, weight in network.named_parameters())


def test_one_expert_trains_beside_the_other_or_alone(model):
    table = model("2.2-t2v", spatial=16)
    family = open_model(table, trains="low", expert_boundary=0.8)
    network = load_network(family)
    assert family.experts == ((0.0, 0.8),)
    assert network.frozen_modules(["t2v"]) == [network.transformer]

    alone = load_network(open_model(table, trains="low", load_other_expert=False)).state_dict()
    torch.testing.assert_close(alone, network.transformer_2.state_dict(prefix="transformer_2."), atol=0, rtol=0)
    with pytest.raises(InputError, match="has no experts"):
        open_model(model("2.2-5b"), trains="low")


def test_a_long_prompt_is_cut_as_the_pipeline_cuts_it(model):
    table, prompt = model("2.2-5b"), "long " * 200
    ours = encoded(open_model(table), EncodeRequest(TEXT, text=prompt), [])["text"]
    theirs, _ = WanPipeline.from_pretrained(table["path"]).encode_prompt(prompt, max_sequence_length=512)
    torch.testing.assert_close(ours, theirs[0].detach())


def test_tiles_change_the_latents_little_and_the_cache_key(model):
    whole, tiled = (open_model(model("2.1-i2v"), vae_tile=tile) for tile in (None, 64))
    pixels = [np.random.default_rng(0).integers(0, 256, (1, 32, 112, 3), np.uint8)]
    first, second = (encoded(each, EncodeRequest(CODEC), pixels)["mean"] for each in (whole, tiled))
    assert 0 < (first - second).abs().mean() < 0.1 * first.abs().mean()
    assert whole.encoder(CODEC).identity != tiled.encoder(CODEC).identity


@pytest.mark.parametrize("start", [1.0, 0.4])
def test_the_solver_follows_a_straight_path_from_its_start(start):
    clean, pure = noise(2, 1, 5)
    solver = unipc(6, 3.0, start)
    assert len(solver.sigmas) == 6
    assert solver.sigmas[0] == pytest.approx(start, abs=2e-3)
    x = clean.lerp(pure, start)
    for index in range(6):
        x = solver.step(index, x, pure - clean)
    torch.testing.assert_close(x, clean, atol=1e-4, rtol=0)
