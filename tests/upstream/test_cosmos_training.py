"""The example recipes for Cosmos Transfer 2.5, against steps and samples recorded from NVIDIA's own code."""

import re
import shutil
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from kinoloom import train
from kinoloom.app.recipe import load_recipe
from kinoloom.data.plan.draws import Draws
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.sampling.requests import spec_of
from kinoloom.engine.sampling.sampler import Sampler
from kinoloom.engine.sampling.settings import SampleRequest
from kinoloom.engine.sampling.shape import Shape, View
from kinoloom.engine.training.trainer import Trainer
from kinoloom.families.cosmos import Cosmos, encoders
from kinoloom.families.cosmos.names import BOOKKEEPING, CONTROLNET, TRANSFORMER
from kinoloom.io.media import write_image
from tests.families.support import load_network
from tests.support import metrics
from tests.upstream import cosmos
from tests.upstream.support import assert_matches, seeded, vectors

RECORDED = vectors("cosmos_training")
_CONTEXT_FRAME = 4
_SIDE_BY_SIDE = [
    *('model.control_channels=["depth", "edge", "seg"]', 'data.controls=["depth", "seg"]'),
    *("train.all_clean=true", "train.micro_batch=2", "train.condition_dropout={aligned=0.5}"),
]


def cases(names, *quick):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    cosmos.make_model(folder := tmp_path_factory.mktemp("cosmos"))
    return folder


@pytest.fixture(autouse=True)
def seeded_captions(monkeypatch):
    monkeypatch.setattr(
        encoders.TextEncoder, "__call__", lambda _, request, __: {"text": cosmos.embedding(request.text)}
    )


def project(folder, name, model):
    """A case's example recipe, the overrides that make it three steps of the miniature, and the starting weights."""
    case = RECORDED["cases"][name]
    multiview, file = case["model"] == "multiview", folder / "model.safetensors"
    # NVIDIA's example starts from a general checkpoint too, and leaves out its image layers.
    start = cosmos.save_checkpoint(
        file, cosmos.unrolled(**RECORDED["miniatures"]["multiview" if multiview else "general"])
    )
    views = list(cosmos.CAMERAS.values()) if multiview else [""]
    cosmos.write_clips(folder / "clips", "hdmap_bbox" if multiview else "depth", views, case["height"])
    if name == "side-by-side":
        for clip in cosmos.CLIPS:
            cosmos.write_lossless(folder / f"clips/control_input_seg/{clip}.mkv", cosmos.pixels(f"seg/{clip}"))
    recipe = Path(shutil.copy(cosmos.EXAMPLES / f"{case['model']}.toml", folder))
    recipe.write_text(re.sub(r"(?m)^(size_table|caption_camera|view_prefixes) = .*$", "", recipe.read_text()))
    overrides = [
        *(f"model.path={model}", f"model.transformer={file}", f"model.controlnet={file}", "cache.workers=0"),
        *(f"data.resolution=[{cosmos.WIDTH}, {cosmos.HEIGHT}]", "data.buckets=false", "data.frames=[9]", "data.fps=16"),
        *("train.steps=3", "train.batch=2", "train.warmup_steps=1", "train.decay_steps=3"),
        *([f"data.cameras={views}"] if multiview else []),
        *(["model.trains=both", "train.micro_batch=2"] if name.endswith("with-base") else []),
        *(["train.micro_batch=2"] if name == "image-context" else []),
        *(_SIDE_BY_SIDE if name == "side-by-side" else []),
    ]
    return recipe, overrides, start


def native(name):
    part, _, rest = name.partition(".")
    return (TRANSFORMER if part == "transformer" else CONTROLNET).native(rest)


def joined(tensors):
    """Tensors under NVIDIA's names, with each layer's joined over the blocks as they were recorded."""
    groups = defaultdict(list)
    for name in sorted(tensors):
        groups[re.sub(r"blocks\.\d+\.", "blocks.#.", name)].append(tensors[name].flatten())
    return {name: torch.cat(group) for name, group in groups.items()}


def give_recorded_draws(monkeypatch, draws):
    """Fix what is random, by settings that leave each draw no choice. The rest of the way is the trainer's own."""
    at, sample = Draws.at, Cache.sample

    def recorded_at(self, step, slot, attempt=0):
        clip = Path(at(self, step, slot, attempt).example.clip).stem
        sigma, frames, dropped = draws[step - 1][cosmos.CLIPS.index(clip)]
        settings = self.settings.replace(
            clean_frames=(*[0.0] * frames, 1.0),
            caption_dropout=float("caption" in dropped),
            condition_dropout={kind: float(kind in dropped) for kind in ("reference", "aligned")},
        )
        draw = at(Draws(self.corpus, settings, self.seed), step, slot, attempt)
        conditions = tuple(
            replace(each, slices=(replace(each.slices[0], start=Fraction(_CONTEXT_FRAME, 16)),))
            if each.kind == "reference"
            else each
            for each in draw.example.spec.conditions
        )
        example = replace(draw.example, spec=replace(draw.example.spec, conditions=conditions))
        return replace(draw, example=example, sigma=sigma, key=step)

    def recorded_sample(self, draw, fetched):
        drawn = sample(self, draw, fetched)
        return replace(drawn, noise=seeded(f"noise/{Path(drawn.clip).stem}/{draw.key}", *drawn.noise.shape))

    monkeypatch.setattr(Draws, "at", recorded_at)
    monkeypatch.setattr(Cache, "sample", recorded_sample)


@cases(RECORDED["cases"], "padded", "image-context", "multiview-with-base")
def test_three_steps_from_the_clips_are_nvidias_steps(tmp_path, monkeypatch, model, name):
    case, (recipe, overrides, start) = RECORDED["cases"][name], project(tmp_path, name, model)
    gradients, trainers, backward = {}, [], Trainer.backward

    def watched_backward(self, step, rank_batch):
        result = backward(self, step, rank_batch)
        if step == 1:
            trainers.append(self)
            gradients.update({native(key): weight.grad.clone() for key, weight in self.weights.items()})
        return result

    give_recorded_draws(monkeypatch, case.get("draws", RECORDED["draws"]))
    monkeypatch.setattr(Trainer, "backward", watched_backward)
    losses, norms = zip(*metrics(train(recipe, *overrides), "loss", "grad_norm"), strict=True)
    assert list(losses) == pytest.approx(case["losses"], rel=1e-5)
    assert list(norms) == pytest.approx(case["grad_norms"], rel=1e-4)
    assert_matches(joined(gradients), case["gradients"])

    updates, averaged = (
        {native(key): weight.detach() - start[native(key)] for key, weight in weights.items()}
        for weights in (trainers[0].weights, trainers[0].average)
    )
    # An update of 5e-5 to a norm's gain of 1 is only some 400 steps of float32.
    assert_matches(joined(updates), case["updates"], tolerance=5e-3)
    assert_matches({"updates": torch.cat([averaged[key].flatten() for key in sorted(averaged)])}, case["ema"], 5e-3)


@pytest.mark.parametrize("given", [0, 2])
@cases(["control", "image-context", "multiview"], "image-context")
def test_samples_are_nvidias_samples(tmp_path, model, name, given):
    recipe, overrides, _ = project(tmp_path, name, model)
    recipe = load_recipe(recipe, [*overrides, "sampling.steps=5", "sampling.negative_prompt=negative"])
    family, multiview = Cosmos(recipe.model), name == "multiview"
    views = list(cosmos.CAMERAS.values()) if multiview else [""]
    ids = tuple(cosmos.CAMERAS) if multiview else (0,)
    shape = Shape((cosmos.WIDTH, cosmos.HEIGHT), cosmos.FRAMES, Fraction(16), ids, cameras=tuple(map(View, views)))
    for view in views:
        cosmos.write_lossless(tmp_path / f"opening-{view}.mkv", cosmos.pixels(Path(view, "a").as_posix())[:5])
    write_image(tmp_path / "look.png", cosmos.pixels("a")[_CONTEXT_FRAME])
    (controls,) = (tmp_path / "clips").glob("control_input_*")
    request = SampleRequest(
        view_prompts={view: Path(view, "a").as_posix() for view in views},
        controls={"depth": f"{controls}/{{view}}/a.mkv"},
        extend=str(tmp_path / "opening-{view}.mkv") if given else None,
        references=(str(tmp_path / "look.png"),) if name == "image-context" and not given else (),
    )
    settings = recipe.suited_to(family).sampling
    sampler = Sampler(family, load_network(family), Encoders(family, torch.device("cpu"), torch.float32), settings)
    prepared = sampler.prepare(spec_of(request, shape, family), seed=0)
    (latents,) = sampler.denoise([replace(prepared, noise=seeded("sample", *prepared.noise.shape))])
    assert_matches({"latents": latents[:, :, given:]}, RECORDED["cases"][name]["samples"][str(given)])


def test_the_default_sampler_visits_nvidias_noise_levels(model):
    family = Cosmos(Cosmos.settings_type.parse({"family": "cosmos", "path": str(model)}))
    solver = family.solver(**family.sampling_defaults())
    assert solver.scheduler.sigmas.tolist() == pytest.approx(RECORDED["sampler"]["sigmas"], abs=1e-6)
    assert [round(1000 * sigma) for sigma in solver.sigmas] == RECORDED["sampler"]["timesteps"]


@pytest.mark.parametrize("name", RECORDED["settings"])
def test_an_example_recipe_has_the_settings_of_its_experiment(name):
    ours, theirs = load_recipe(cosmos.EXAMPLES / f"{name}.toml").train, dict(RECORDED["settings"][name])
    del theirs["experiment"]
    rates = theirs.pop("rates")
    values = {"betas": [0.9, 0.999], "decay_steps": ours.steps} | ours.to_dict()
    assert {key: values[key] for key in theirs} == theirs
    # NVIDIA's warm-up starts from 9e-11, and ours from 0.
    assert [ours.learning_rate_at(int(step)) for step in rates] == pytest.approx(list(rates.values()), abs=1e-10)


@pytest.mark.parametrize(("name", "cameras", "time_scale"), [("general", 0, 1), ("multiview", 7, 1 / 3)])
def test_every_tensor_of_a_released_network_has_its_place(tmp_path, name, cameras, time_scale):
    shapes = cosmos.unrolled(**RECORDED["released"][name])
    hollow = {f"net.{key}": torch.zeros((), dtype=torch.bfloat16).expand(shape) for key, shape in shapes.items()}
    torch.save(hollow, file := tmp_path / "ema_bf16.pt")
    parts = dict.fromkeys(("transformer", "vae", "text_encoder"), str(file))
    settings = Cosmos.settings_type.parse({"family": "cosmos", "camera_count": cameras, **parts})
    family = Cosmos(settings, {"derived": True})
    assert {native(key): list(tensor.shape) for key, tensor in family.weights()} == {
        key: shape for key, shape in shapes.items() if not re.fullmatch(BOOKKEEPING, key)
    }
    assert family.config["rope_scale"] == pytest.approx([time_scale, 3, 3])
