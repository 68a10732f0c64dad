"""What every family must do. A family is tested here by being registered, through its miniature."""

from importlib import import_module

import numpy as np
import pytest
import torch

import kinoloom
from kinoloom.app.commands.common import family_of, scan_recipe
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs.trained import Trained
from kinoloom.core.routing import Routing
from kinoloom.core.tasks import TASKS
from kinoloom.core.workers import Ranks
from kinoloom.data.plan.draws import Draws
from kinoloom.engine.cache.cache import Cache, collate, micro_batches
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.cache.fetch import fetch
from kinoloom.engine.training.objectives.base import total_loss
from kinoloom.engine.training.objectives.flow_matching import FlowMatching
from kinoloom.engine.weights.deltas import stack
from kinoloom.engine.weights.loading import named_weights
from kinoloom.families import FAMILIES
from kinoloom.families.base import CODEC, EncodeRequest
from tests.engine.memory.networks import errors
from tests.engine.training.test_loop import weights
from tests.families.routing import routing_by_masks
from tests.families.support import load_network
from tests.support import frames_for, write_manifest, write_recipe

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=FAMILIES.names())
def recipe(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = import_module(f"tests.miniatures.{request.param}").make(folder / "model")
    family = family_of(load_recipe(write_recipe(folder, "rows.jsonl", model=model)))
    rows = write_manifest(folder, 3, other=(32, 32), sound=True, frames=frames_for(family))
    train = {"batch": 3, "caption_dropout": 0.0, "optimizer": "adamw", "learning_rate": 1e-3, "steps": 2}
    data = {"tasks": dict.fromkeys(family.tasks, 1), "fps": 24, "frames": [frames_for(family)]}  # the clips' own
    data["audio"] = bool(family.geometry.audio)
    return write_recipe(folder, rows, model=model, data=data, train=train)


@pytest.fixture(scope="module")
def family(recipe):
    return family_of(load_recipe(recipe))


@pytest.fixture(scope="module")
def samples(recipe, family):
    """For each task, three samples whose captions differ in length, as micro-batches. One clip has no track."""
    settings = load_recipe(recipe)
    draws = Draws(scan_recipe(settings, family, Ranks()), settings.train, 0, family.experts)
    cache = Cache(family, settings.cache, CPU)
    steps = ([draws.at(step + 1, slot) for slot in range(3)] for step in range(len(family.tasks)))
    encoded = ([cache.sample(draw, fetch(draw, cache.keys, cache.store)) for draw in step] for step in steps)
    return {step[0].conditioning.task: list(micro_batches(step, 3)) for step in encoded}


@pytest.fixture(scope="module")
def network(family):
    return load_network(family)


@torch.no_grad()
def predict(network, samples):
    batch = collate(samples)
    noisy, sigma = ({name: getattr(x, part) for name, x in batch.streams.items()} for part in ("noise", "sigma"))
    return network.velocities(noisy, sigma, batch.conditionings)


def groups(samples):
    return [group for step in samples.values() for group in step]


def test_shapes_follow_the_geometry(family, network, samples):
    width, height = family.geometry.latent_size((32, 32))
    assert set(samples) == set(family.tasks)
    audio, frames = family.geometry.audio, frames_for(family)
    video = 1, family.channels, family.geometry.latent_frames(frames), height, width
    for group in groups(samples):
        expected = {"video": (len(group), *video)}
        if audio:
            expected["audio"] = (
                len(group),
                audio.latent_channels,
                0 if "2.mp4" in group[0].clip else audio.tokens(frames, 24),
            )
        assert {name: each.shape for name, each in predict(network, group).items()} == expected


def test_an_output_does_not_depend_on_the_rest_of_the_batch(network, samples, monkeypatch):
    # Kandinsky rounds to bfloat16 in any precision, and sums in another order can land on either side of a step.
    monkeypatch.setattr("kinoloom.families.kandinsky5.network._round", lambda x, dtype: x)
    for group in groups(samples):
        alone = [predict(network, [sample]) for sample in group]
        for name, together in predict(network, group).items():
            torch.testing.assert_close(together, torch.cat([each[name] for each in alone]), atol=1e-5, rtol=1e-5)


def test_each_trainable_weight_gets_a_gradient_in_every_task_and_learns_in_some(family, network, samples):
    network.requires_grad_(True)
    for module in network.frozen_modules(family.tasks):
        module.requires_grad_(False)
    trainable = {name: weight for name, weight in named_weights(network).items() if weight.requires_grad}
    silent = set(trainable)
    for group in groups(samples):
        network.zero_grad()
        total_loss(FlowMatching()(network, collate(group), torch.float32)).sum().backward()
        assert [name for name, weight in trainable.items() if weight.grad is None] == []
        silent -= {name for name, weight in trainable.items() if weight.grad.any()}
    assert silent == set()


def test_routed_tokens_skip_the_middle_blocks_as_if_masked_there(family, samples, monkeypatch):
    monkeypatch.setattr("kinoloom.families.kandinsky5.network._round", lambda x, dtype: x)
    network = load_network(family).train().requires_grad_(True)
    network.use_routing(Routing(0.5))

    def loss_and_gradient(group):
        network.zero_grad()
        loss = total_loss(FlowMatching()(network, collate(group), torch.float32))
        loss.sum().backward()
        return loss, torch.cat([each.grad.flatten() for each in network.parameters() if each.grad is not None])

    for group, *_ in samples.values():
        with routing_by_masks() as routes:
            expected = loss_and_gradient(group)
        assert routes[0].some.tokens < routes[0].every.tokens
        assert max(errors(loss_and_gradient(group), expected)) < 1e-4


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "ltx2")) for name in FAMILIES.names()],
    indirect=True,
    scope="module",
)
@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_what_is_trained_is_saved_loaded_and_sampled(recipe, family, lora):
    run = kinoloom.train(recipe, *lora, f"output=runs/{len(lora)}")
    base, saved = dict(family.weights()), weights(run, 2)
    loaded = dict(stack(base.items(), Trained.open(run).deltas(Ranks())))
    changed = {name for name in base if not torch.equal(base[name], loaded[name])}
    assert changed
    assert changed <= {name.replace(".lora_A", "") for name in saved}
    assert all(torch.equal(loaded[name], saved[name]) for name in saved.keys() & base.keys())
    (video,) = kinoloom.sample(run, prompt="a cat", out=run / "cat.mp4")
    assert kinoloom.read_video(video).shape == (frames_for(family), 32, 32, 3)


def test_a_task_that_it_lacks_is_refused_before_anything_loads(recipe, family):
    for task in set(TASKS) - set(family.tasks):
        with pytest.raises(kinoloom.InputError, match=f"cannot do the task {task}; use one of {family.tasks[0]}"):
            kinoloom.train(recipe, f"data.tasks={{{task}=1}}")
    with pytest.raises(kinoloom.InputError, match="cannot do the task juggling"):
        family.check("juggling")


@torch.no_grad()
def test_a_batch_of_clips_encodes_as_each_does_alone(family):
    codec = family.encoder(CODEC).load(CPU, torch.float32)
    shape = family.geometry.covering_frames(5), 32, 32, 3
    clips = [[np.random.default_rng(seed).integers(0, 256, shape, np.uint8)] for seed in range(2)]
    together = Encoders(family, CPU, torch.float32).encode_many([EncodeRequest(CODEC)] * 2, clips)
    torch.testing.assert_close(together, [codec(EncodeRequest(CODEC), clip) for clip in clips], atol=1e-4, rtol=1e-4)
