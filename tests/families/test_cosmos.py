"""Cosmos, against diffusers' own pipelines and models on a miniature checkpoint."""

from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKLWan,
    Cosmos2_5_PredictBasePipeline,
    Cosmos2_5_TransferPipeline,
    CosmosControlNetModel,
    CosmosTransformer3DModel,
    UniPCMultistepScheduler,
)
from diffusers.models.controlnets import controlnet_cosmos
from diffusers.models.transformers import transformer_cosmos
from diffusers.pipelines.cosmos import pipeline_cosmos2_5_predict, pipeline_cosmos2_5_transfer
from PIL import Image
from transformers import AutoTokenizer, Qwen2_5_VLForConditionalGeneration, Siglip2Config, Siglip2Model

from kinoloom.app.recipe import load_recipe
from kinoloom.core.errors import InputError
from kinoloom.data.index.clip import Stream
from kinoloom.data.specs import ConditionInput, FrameSlice, VideoSpec
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.checkpoint.run import Run
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SamplingSettings
from kinoloom.engine.weights.building import trainable_network
from kinoloom.families.base import CODEC, TEXT, EncodeRequest
from kinoloom.families.batch import Condition, Conditioning
from kinoloom.families.common.family import VISION
from kinoloom.families.cosmos import Cosmos
from tests.families.support import load_network
from tests.miniatures import cosmos

CPU = torch.device("cpu")
PROMPT = "A robot folds a blue cloth."
SIGMA = torch.tensor([0.7, 0.3])
AS_DIFFUSERS = {"clean_frame_sigma": "diffusers", "qk_norm_epsilon": 1e-5}


def open_model(folder, **settings):
    return Cosmos(Cosmos.settings_type.parse({"family": "cosmos", "path": str(folder), **settings}))


def network_of(folder, **settings):
    return load_network(open_model(folder, **settings))


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def latents(seed, views=1, frames=2):
    return normal(seed, views, cosmos.CHANNELS, frames, 4, 6)


def control(seed, name="edge", weight=1.0, views=1):
    return Condition("aligned", name, latents(seed, views), weight=weight)


def conditioning(*conditions, captions=(0,), cameras=(0,)):
    return Conditioning("control", tuple({"text": normal(seed, 5, 64)} for seed in captions), conditions, cameras)


@torch.no_grad()
def predict(network, *conditionings, noisy=None):
    noisy = torch.stack([latents(100 + index) for index in range(len(conditionings))]) if noisy is None else noisy
    return network(noisy, SIGMA[: len(conditionings)], conditionings)


def random_video(frames, seed):
    return np.random.default_rng(seed).integers(0, 256, (frames, 32, 48, 3), np.uint8)


def images(video):
    return [Image.fromarray(frame) for frame in video]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosmos")
    cosmos.make(folder)
    return folder


@pytest.fixture(scope="module")
def encoders(folder):
    return Encoders(open_model(folder, **AS_DIFFUSERS), CPU, torch.float32)


@pytest.fixture
def stock(folder, monkeypatch):
    """diffusers' parts, with a stand-in for torchvision. They take the posterior's mode, as our conditions do."""
    nearest = SimpleNamespace(
        functional=SimpleNamespace(resize=lambda mask, size, interpolation: F.interpolate(mask, size)),
        InterpolationMode=Mock(),
    )
    for module in (transformer_cosmos, controlnet_cosmos):
        monkeypatch.setattr(module, "transforms", nearest, raising=False)
    for module in (pipeline_cosmos2_5_predict, pipeline_cosmos2_5_transfer):
        monkeypatch.setattr(module, "retrieve_latents", lambda out, *_, **__: out.latent_dist.mode())
    return {
        "text_encoder": Qwen2_5_VLForConditionalGeneration.from_pretrained(folder / "text_encoder"),
        "tokenizer": AutoTokenizer.from_pretrained(folder / "tokenizer"),
        "transformer": CosmosTransformer3DModel.from_pretrained(folder / "transformer"),
        "controlnet": CosmosControlNetModel.from_pretrained(folder / "controlnet"),
        "vae": AutoencoderKLWan.from_pretrained(folder / "vae"),
        "scheduler": UniPCMultistepScheduler(
            use_karras_sigmas=True,
            use_flow_sigmas=True,
            prediction_type="flow_prediction",
            sigma_max=200.0,
            sigma_min=0.01,
        ),
        "safety_checker": Mock(),
    }


def sample(family, encoders, noise, *conditions):
    """With the family's default settings, but for the count of steps."""
    settings = SamplingSettings(**Cosmos.defaults["sampling"]).replace(steps=4)
    sampler = Sampler(family, load_network(family), encoders, settings)
    prepared = sampler.prepare(VideoSpec("t2v", (48, 32), 9, Fraction(16), (PROMPT,)), seed=0)
    positive, negative = (replace(each, conditions=conditions) for each in (prepared.conditioning, prepared.negative))
    return sampler.denoise([replace(prepared, conditioning=positive, negative=negative, noise=noise)])[0]


@torch.no_grad()
def encoded(encoders, kind, video, weight=1.0):
    return Condition(kind, "edge", encoders[CODEC](EncodeRequest(CODEC), [video])["mean"][None], weight=weight)


REQUEST = {"prompt": PROMPT, "height": 32, "width": 48, "num_inference_steps": 4, "output_type": "latent"}


@pytest.mark.parametrize("weight", [1.0, 0.4, 0.0])
def test_controlled_samples_equal_the_transfer_pipelines(encoders, stock, weight):
    noise, edges = latents(0, frames=3), random_video(9, 1)
    conditions = [encoded(encoders, "aligned", edges, weight)] if weight else []
    theirs = Cosmos2_5_TransferPipeline(**stock)(
        images(edges), weight, **REQUEST, num_frames_per_chunk=9, latents=noise
    )
    torch.testing.assert_close(sample(encoders.family, encoders, noise, *conditions), theirs.frames, atol=1e-4, rtol=0)


def test_a_controlled_continuation_equals_the_transfer_pipelines_second_chunk(encoders, stock, monkeypatch):
    noise, edges, pipeline = latents(0, frames=3), random_video(13, 1), Cosmos2_5_TransferPipeline(**stock)
    prepare = pipeline.prepare_latents
    monkeypatch.setattr(pipeline, "prepare_latents", spy := Mock(wraps=prepare))
    chunks = {"num_frames_per_chunk": 9, "num_ar_conditional_frames": 5}
    theirs = pipeline(images(edges), **REQUEST, **chunks, latents=noise).frames
    with torch.no_grad():
        opening = Condition("frames", "opening", prepare(**spy.call_args.kwargs)[1][:, :, :2])
    ours = sample(encoders.family, encoders, noise, opening, encoded(encoders, "aligned", edges[4:]))
    torch.testing.assert_close(ours[:, :, 2:], theirs[:, :, 3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("given", [0, 1, 5], ids=["t2v", "i2v", "extend"])
def test_samples_equal_the_predict_pipelines(folder, encoders, stock, tmp_path, given):
    torch.manual_seed(1)
    stock["transformer"] = cosmos.transformer(transfer=False)
    stock["transformer"].save_pretrained(tmp_path / "transformer")
    del stock["controlnet"]
    noise, video = latents(0, frames=3), random_video(given, 2)
    inputs = {"video": images(video), "num_latent_conditional_frames": 1 + given // 4} if given else {}
    theirs = Cosmos2_5_PredictBasePipeline(**stock)(
        **inputs, **REQUEST, num_frames=9, guidance_scale=3.0, latents=noise, conditional_frame_timestep=0.0001
    )
    conditions = [encoded(encoders, "frames", video)] if given else []
    ours = sample(open_model(tmp_path, **AS_DIFFUSERS), encoders, noise, *conditions)
    torch.testing.assert_close(ours, theirs.frames, atol=1e-4, rtol=0)


def test_a_size_beyond_the_rotary_tables_is_refused(folder):
    open_model(folder).prompt_requests(VideoSpec("t2v", (2048, 32), 509, Fraction(16), ("",)), 0)
    with pytest.raises(InputError, match=r"at most 509 frame\(s\), and sides of at most 2048"):
        open_model(folder).prompt_requests(VideoSpec("t2v", (2064, 32), 5, Fraction(16), ("",)), 0)


@torch.no_grad()
def test_prompt_states_equal_the_pipelines(encoders, stock):
    pipeline = Cosmos2_5_TransferPipeline(**stock)
    for prompt in (PROMPT, "", "{braces} " * 80):
        theirs, _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, device=CPU)
        torch.testing.assert_close(
            encoders.encode(EncodeRequest(TEXT, text=prompt))["text"], theirs[0], atol=1e-4, rtol=0
        )


def test_a_schedule_can_start_below_pure_noise(encoders):
    for start in (0.6, 0.001):
        sigmas = encoders.family.solver(5, 1.0, start).sigmas
        assert sigmas[0] == pytest.approx(start)
        assert sigmas == sorted(set(sigmas), reverse=True)


@pytest.mark.parametrize(("weights", "scales"), [((0.5, 0.25), (0.5, 0.25)), ((3.0, 1.0), (0.75, 0.25))])
@torch.no_grad()
def test_several_controls_add_the_hints_of_their_own_branches(folder, stock, tmp_path, weights, scales):
    torch.manual_seed(1)
    branches = stock["controlnet"], cosmos.controlnet(stock["transformer"])
    branches[1].save_pretrained(tmp_path)
    both = conditioning(control(1, "edge", weights[0]), control(2, "depth", weights[1]))
    noisy = latents(100)
    shared = {
        "timestep": SIGMA[:1],
        "encoder_hidden_states": (both.embeddings[0]["text"][None], torch.zeros(1, 256, 8)),
        "condition_mask": torch.zeros_like(noisy[:, :1]),
        "padding_mask": torch.zeros(1, 1, 32, 48),
    }
    hints = [
        branch(each.latents, noisy, conditioning_scale=scale, **shared).control_block_samples
        for branch, each, scale in zip(branches, both.conditions, scales, strict=True)
    ]
    theirs = stock["transformer"](noisy, block_controlnet_hidden_states=list(map(torch.add, *hints)), **shared).sample
    ours = network_of(folder, controlnets={"depth": str(tmp_path)}, **AS_DIFFUSERS)
    torch.testing.assert_close(predict(ours, both)[0], theirs)


def test_samples_with_unlike_conditions_share_a_batch(folder):
    network, noisy = network_of(folder), torch.stack([latents(3), latents(4)])
    first = Condition("frames", "first_frame", latents(5, frames=1))
    conditionings = conditioning(first), conditioning(control(1, weight=0.3), control(2, "depth", 0.5), captions=(1,))
    with torch.no_grad():
        alone = [network(noisy[[index]], SIGMA[[index]], [each]) for index, each in enumerate(conditionings)]
    torch.testing.assert_close(predict(network, *conditionings, noisy=noisy), torch.cat(alone))


@pytest.mark.parametrize(
    ("trains", "tasks", "expected"),
    [
        ("auto", ["t2v", "control"], {"controlnet"}),
        ("auto", ["t2v", "extend"], {"transformer"}),
        ("base", ["control"], {"transformer"}),
        ("both", ["control"], {"transformer", "controlnet"}),
        ("both", ["i2v"], {"transformer"}),
    ],
)
def test_what_trains(folder, trains, tasks, expected):
    network = trainable_network(open_model(folder, trains=trains), tasks, None, torch.float32)
    assert {name.partition(".")[0] for name, weight in network.named_parameters() if weight.requires_grad} == expected


def test_a_branch_cannot_train_without_controls(folder):
    with pytest.raises(InputError, match="no source has the control task"):
        open_model(folder, trains="controlnet").network().frozen_modules(["t2v"])


@pytest.mark.parametrize("conditions", [(control(1),), ()], ids=["given", "dropped"])
def test_every_block_runs_once_and_every_trainable_weight_is_used(folder, conditions):
    network, calls = network_of(folder, trains="both", camera_count=2), []
    for module in network.frozen_modules(["control"]):
        module.requires_grad_(False)
    for block in network.blocks():
        block.register_forward_hook(lambda block, *_: calls.append(block))
    network(latents(0)[None], SIGMA[:1], [conditioning(*conditions)]).square().mean().backward()
    assert calls == network.blocks()
    moved = {name for name, weight in network.named_parameters() if weight.requires_grad and weight.grad.any()}
    assert any(name.startswith("controlnet.") for name in moved) == bool(conditions)


def test_a_fresh_branch_copies_the_base_changes_nothing_and_learns(folder):
    network = network_of(folder, fresh_controlnet=True)
    for copy, original in zip(network.controlnet.control_blocks, network.transformer.transformer_blocks, strict=False):
        assert all(torch.equal(copy.get_parameter(name), weight) for name, weight in original.named_parameters())
    assert torch.equal(predict(network, conditioning(control(1))), predict(network, conditioning()))

    optimizer = torch.optim.SGD(network.controlnet.parameters(), lr=1.0)
    for _ in range(2):
        network(latents(0)[None], SIGMA[:1], [conditioning(control(1))]).square().mean().backward()
        optimizer.step()
    assert not torch.equal(predict(network, conditioning(control(1))), predict(network, conditioning(control(2))))


class TestViews:
    def test_added_cameras_change_nothing_until_they_are_trained(self, folder):
        seen = conditioning(control(1), cameras=(3,))
        torch.testing.assert_close(predict(network_of(folder, camera_count=7), seen), predict(network_of(folder), seen))

    def test_a_repeated_view_is_the_single_view_again(self, folder):
        """So the rotary angles restart, and the views' tokens are kept apart."""
        network, once, noisy = network_of(folder, camera_count=2), control(1), latents(0)[None]
        twice = conditioning(replace(once, latents=once.latents.repeat(2, 1, 1, 1, 1)), captions=(0, 0), cameras=(0, 1))
        single = predict(network, conditioning(once), noisy=noisy)
        torch.testing.assert_close(predict(network, twice, noisy=torch.cat([noisy] * 2, 1)), torch.cat([single] * 2, 1))

    def test_views_meet_only_in_self_attention(self, folder):
        network, noisy = network_of(folder, camera_count=7), latents(0, views=2)[None]
        network.transformer.patch_embed.proj.weight.data[:, -28:] = normal(0, 48, 28)
        seen = conditioning(control(1, views=2), captions=(0, 1), cameras=(0, 5))
        changes = replace(seen, view_ids=(0, 3)), replace(seen, embeddings=conditioning(captions=(0, 2)).embeddings)

        def changed_views():
            before = predict(network, seen, noisy=noisy)
            return [(predict(network, each, noisy=noisy) - before).flatten(2).any(2)[0].tolist() for each in changes]

        assert changed_views() == [[True, True]] * 2
        for block in network.blocks():
            block.attn1.to_out[0].weight.data.zero_()
        assert changed_views() == [[False, True]] * 2

    def test_a_camera_without_an_embedding_is_refused(self, folder):
        with pytest.raises(InputError, match=r"set model\.camera_count"):
            open_model(folder).check("t2v", views=2)
        spec = VideoSpec("t2v", (32, 32), 5, Fraction(16), ("", ""), view_ids=(0, 5))
        with pytest.raises(InputError, match=r"Camera 5 .* 6 or more"):
            open_model(folder, camera_count=4).prompt_requests(spec, 1)


def test_a_new_run_samples_on_nvidias_shifted_levels(folder):
    family = open_model(folder)
    assert family.sampling_defaults() == {"steps": 35, "shift": 5.0}
    assert family.solver(4, 5.0).sigmas == pytest.approx([5 * t / (1 + 4 * t) for t in (1, 0.75, 0.5, 0.25)], abs=3e-3)
    assert Cosmos(family.settings, {}).solver(4, 5.0).sigmas[-1] == pytest.approx(0.05 / 1.05), "an early run"


@pytest.mark.parametrize(("task", "like"), [("i2v", "diffusers"), ("control", "sample")])
def test_predict_keeps_its_own_clean_sigma_but_under_a_control(tmp_path, task, like):
    cosmos.transformer(transfer=False).save_pretrained(tmp_path / "transformer")
    opened = replace(conditioning(Condition("frames", "opening", latents(5, frames=1))), task=task)
    results = {
        rule: predict(network_of(tmp_path, clean_frame_sigma=rule), opened) for rule in ("auto", "sample", "diffusers")
    }
    assert {rule for rule in results if torch.equal(results[rule], results["auto"])} == {"auto", like}


def test_a_run_of_the_first_release_keeps_its_training(folder, tmp_path):
    recipe = {"model": {"family": "cosmos", "path": str(folder)}, "data": [{"source": str(tmp_path)}]}
    (tmp_path / "run.json").write_text('{"format": 1, "model": {"family": "cosmos"}}')
    old = load_recipe(recipe, run=Run(tmp_path))
    assert old.model.to_dict().items() >= (AS_DIFFUSERS | {"empty_prompt": "encoded"}).items()
    train = old.train
    assert (train.caption_dropout, train.max_grad_norm, train.learning_rate_at(10**5)) == (0.1, 1.0, 4e-5)
    assert (train.opens_controls, train.loss_divisor, old.cache.latents) == (False, "counted", "sample")
    blank = VideoSpec("t2v", (48, 32), 9, Fraction(16), ("",))
    assert Cosmos(old.model).prompt_requests(blank, 0) == [EncodeRequest(TEXT, text="")]


class TestImageContext:
    look = ConditionInput("reference", "reference", (FrameSlice(Stream("look.png"), (48, 32)),))
    spec = VideoSpec("control", (48, 32), 9, Fraction(16), ("",), (look,))

    def test_what_cannot_be_used_is_refused(self, folder, tmp_path):
        with pytest.raises(InputError, match="takes one image context, not 2"):
            open_model(folder).prompt_requests(replace(self.spec, conditions=(self.look,) * 2), 0)
        with pytest.raises(InputError, match='image_context is "off"; give no reference'):
            open_model(folder, image_context="off").prompt_requests(self.spec, 0)
        cosmos.transformer(transfer=False).save_pretrained(tmp_path / "transformer")
        with pytest.raises(InputError, match=r"has no image context; leave model\.image_context out"):
            open_model(tmp_path, image_context="trained").network()

    def test_a_blank_one_is_the_same_alone_and_beside_an_image(self, folder):
        network, blank = network_of(folder), conditioning(control(1))
        seen = replace(blank, embeddings=(blank.embeddings[0] | {"image": normal(3, 256, 8)},))
        together = predict(network, blank, seen)
        torch.testing.assert_close(together[0], predict(network, blank)[0])
        assert not torch.allclose(together[1], predict(network, blank, blank)[1], atol=1e-3)

    def test_trained_layers_all_get_a_gradient_from_a_blank_one(self, folder):
        network = network_of(folder, image_context="trained")
        for module in network.frozen_modules(["control"]):
            module.requires_grad_(False)
        network(latents(0)[None], SIGMA[:1], [conditioning()]).square().mean().backward()
        trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        assert "transformer.transformer_blocks.3.attn2.q_img.weight" in trained
        assert all(weight.grad is not None for weight in trained.values())

    def test_siglip_loads_from_a_whole_model_as_google_stores_it(self, folder, tmp_path, capsys):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = sizes | {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3}
        Siglip2Model(Siglip2Config(text_config=text, vision_config=sizes)).save_pretrained(tmp_path)
        encoders = Encoders(open_model(folder, image_encoder=str(tmp_path)), CPU, torch.float32)
        assert encoders.encode(EncodeRequest(VISION), [random_video(1, 0)])["image"].shape == (256, 8)
        assert "does not use" not in capsys.readouterr().err
