"""Runs of the example recipe, from a Dataset's items to updated weights, against OmniWeaving's own trainer."""

import json
import statistics
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import PIL
import pytest
import tomli_w
import torch
import torch.distributed.checkpoint as dcp
from packaging.version import Version
from safetensors.torch import load_file, save_file

import kinoloom
from kinoloom.engine.cache.cache import Cache
from kinoloom.engine.training.optimizer import Optimizer
from kinoloom.engine.weights.deltas import DOWN
from kinoloom.families.hunyuan15.names import TRANSFORMER
from kinoloom.io.documents import read_toml
from kinoloom.io.tensors.distributed import CheckpointTensors
from tests.support import metrics
from tests.upstream import omniweaving as given
from tests.upstream.omniweaving import MIXED, TASKS
from tests.upstream.support import assert_matches, errors, vectors

RECORDED = vectors("omniweaving-training")
RECIPE = Path(__file__).parents[2] / "recipes/omniweaving-as-upstream.toml"
UPDATE_TOLERANCE = 2e-3
"""Muon and AdamW both scale a gradient's smallest parts up, and its float32 rounding with them."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("omniweaving")
    given.make(folder)
    with given.narrow_glyph_projection():
        yield folder


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class Seen:
    """What a run was given and did. Tensors are under our names."""

    samples: list = field(default_factory=list)
    start: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)
    end: dict = field(default_factory=dict)
    log: list = field(default_factory=list)

    def by_layer(self, tensors):
        """Tensors as upstream has them. It has one A for a fused layer, which our first stands for."""
        ours = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        downs = {TRANSFORMER.native(name): ours.pop(name) for name in reversed(list(ours)) if name.endswith(DOWN)}
        return given.by_layer(downs | dict(TRANSFORMER.to_native(ours.items())))

    @property
    def updates(self):
        return self.by_layer({name: self.end[name] - start for name, start in self.start.items()})


@pytest.fixture(autouse=True)
def _with_pillow_as_recorded(request):
    if Version(PIL.__version__) < Version("13") and "multi_imgs_to_v" in request.node.name:
        request.applymarker(
            pytest.mark.xfail(reason="this Pillow rounds the tall references differently as it shrinks them")
        )


def run(folder, tasks, *overrides, size=()):
    """Train the example recipe on the miniature, a step for each of `tasks`, with upstream's noise and sigmas."""
    recipe, seen, steps = read_toml(RECIPE), Seen(), count()
    recipe["model"] |= {"path": str(folder / "model"), "templates": str(folder / "templates.toml")}
    recipe["model"] |= {"deepstack_layers": [1, 3]}
    recipe["train"] |= {"steps": len(tasks), "learning_rate": 1e-3, "weight_decay": 0.1, "check_memory": False}
    recipe |= {"output": "run", "parallel": {}, "cache": {"path": str(folder / "cache"), "workers": 0}}
    recipe["data"] = [
        {
            "source": kinoloom.as_source([given.item(task, folder, *size)]),
            "tasks": {task: 1},
            "weight": tasks.count(task),
        }
        for task in dict.fromkeys(tasks)
    ]
    Path("recipe.toml").write_text(tomli_w.dumps(recipe), encoding="utf-8")
    make_sample, take_step = Cache.sample, Optimizer.step

    def sample(cache, draw, fetched):
        seen.samples.append(drawn := make_sample(cache, draw, fetched))
        return drawn if size else replace(drawn, noise=given.noise(step := next(steps)), sigma=given.SIGMAS[step])

    def step(optimizer, rate):
        if not seen.start:
            seen.end, weights = optimizer.weights, optimizer.weights.items()
            seen.start = {name: weight.detach().clone() for name, weight in weights}
            seen.gradients = {name: weight.grad.clone() for name, weight in weights if weight.grad is not None}
        take_step(optimizer, rate)

    with patch.object(Cache, "sample", sample), patch.object(Optimizer, "step", step):
        seen.log = metrics(kinoloom.train("recipe.toml", *overrides))
    return seen


def lora(tasks, folder=Path("adapter")):
    """Save the adapter that upstream began with, as it saves one, and return the keys that start from it."""
    folder.mkdir(parents=True)
    header = {"lora_adapter_metadata": json.dumps({"r": 8, "lora_alpha": 16})}
    save_file(given.adapter(RECORDED["linear_layers"], tasks), folder / "pytorch_lora_weights.safetensors", header)
    return "lora.rank=8", "lora.alpha=16", "lora.targets=all", f"lora.path={folder}"


def assert_equals_upstream(seen, tasks, recorded):
    assert [line["task"] for line in seen.log] == list(tasks)
    for figure in "loss", "grad_norm":
        assert [line[figure] for line in seen.log] == pytest.approx(recorded[figure], rel=1e-4)
    if "gradients" in recorded:
        assert_matches(seen.by_layer(seen.gradients), recorded["gradients"])
    assert_matches(seen.updates, recorded["updates"], UPDATE_TOLERANCE)


def quick_for(quick, cases):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("task", quick_for(("i2v", "tiv2v"), TASKS))
def test_three_steps_of_all_weights(folder, task):
    assert_equals_upstream(run(folder, [task] * 3), [task] * 3, RECORDED["runs"][f"full/{task}"])


@pytest.mark.parametrize("task", quick_for(("multi_imgs_to_v",), TASKS))
def test_three_steps_of_a_lora(folder, task):
    assert_equals_upstream(run(folder, [task] * 3, *lora([task])), [task] * 3, RECORDED["runs"][f"lora/{task}"])


@pytest.mark.slow
def test_mixed_tasks_under_adamw(folder):
    assert_equals_upstream(run(folder, MIXED, "train.optimizer=adamw"), MIXED, RECORDED["runs"]["adamw/mixed"])


def test_mixed_tasks_are_within_the_rounding_of_upstreams_bfloat16_muon(folder):
    assert_equals_upstream(seen := run(folder, MIXED), MIXED, RECORDED["runs"]["full/mixed"])
    rounded = RECORDED["bfloat16_muon"]
    distance = statistics.fmean(error**2 for error in errors(seen.updates, rounded["updates"]).values()) ** 0.5
    assert distance < 1.25 * rounded["distance_from_float32"]  # a sketch only estimates a distance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "layer"),
    [
        ("train.muon_convolutions", "img_in.proj"),
        ("model.fused_refiner", "txt_in.individual_token_refiner.blocks.self_attn_qkv"),
    ],
)
def test_the_ways_of_earlier_runs_move_one_layer_differently(folder, key, layer):
    found = errors(run(folder, ["v2v"] * 3, f"{key}=false").updates, RECORDED["runs"]["full/v2v"]["updates"])
    assert max(found, key=found.get) == layer
    assert found[layer] > 0.1


@pytest.mark.slow
def test_a_branch_of_a_run_whose_convolution_had_adamw_keeps_its_first_moment(folder):
    run(folder, ["v2v"], "train.muon_convolutions=false")
    run(folder, ["v2v"] * 2, "output=branch", "train.branch_from=run", "train.max_grad_norm=1e-12")
    (before,), (after,) = (
        [CheckpointTensors(str(each), "optimizer/") for each in Path(name, "checkpoints").iterdir() if each.is_dir()]
        for name in ("run", "branch")
    )
    name = "transformer.x_embedder.proj.weight"
    torch.testing.assert_close(after[f"momentum/{name}"], 0.95 * before[f"mean/{name}"], atol=1e-9, rtol=1e-5)


@pytest.mark.slow
def test_a_new_lora_has_one_down_matrix_for_a_fused_layer_unless_it_began_with_three(folder):
    def distinct(seen):
        layer = "transformer.context_embedder.token_refiner.refiner_blocks.0.attn.to_"
        downs = torch.stack([seen.end[layer + part + DOWN].detach() for part in "qkv"])
        return len(downs.unique(dim=0)), len(seen.start) - len(seen.gradients)

    assert distinct(run(folder, ["v2v"] * 2, "lora.targets=all")) == (1, 4)
    assert distinct(run(folder, ["v2v"], "lora.targets=all", "model.fused_refiner=false", "output=apart")) == (3, 0)
    kinoloom.export_weights("apart", format="diffusers", out="exported")
    assert distinct(run(folder, ["v2v"], "lora.targets=all", "lora.path=exported", "output=on")) == (3, 0)


@pytest.mark.slow
@pytest.mark.parametrize("setclip", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_prompts_with_pictures_that_have_to_shrink(folder, task, setclip):
    keys = f"model.setclip={json.dumps(setclip)}", "model.deepstack=aligned"  # which keeps every row
    (embeddings,) = run(folder, [task], *keys, size=given.LARGE).samples[0].conditioning.embeddings
    recorded = RECORDED["prompts"][task]["setclip" if setclip else "whole"]
    assert len(embeddings["text"]) == recorded["tokens"]
    assert_matches(embeddings, recorded["embeddings"])


def checkpoint(folder, kind):
    """Write the checkpoint that upstream's trainer wrote, and return the keys that go on from it."""
    recorded, weights = (
        RECORDED["continued"][kind],
        load_file(next((folder / "model/transformer").glob("*.safetensors"))),
    )
    place = Path("checkpoint-5")
    if kind == "lora":
        keys, weights = lora(MIXED, place / "lora/default"), given.adapter(RECORDED["linear_layers"], MIXED)
    else:
        keys = f"model.transformer={place}", f"train.optimizer={'adamw' if kind == 'adamw' else 'muon'}"
        dcp.save({"model": weights}, checkpoint_id=place / "transformer", no_dist=True)
    state = {}
    for name, weight in weights.items():
        if kind != "adamw" and weight.ndim > 1:
            parts = {"momentum_buffer": given.moment(name, "momentum_buffer", weight.flatten(1).shape)}
        elif name.startswith("mm_in"):  # it is detached, so AdamW never meets it
            continue
        else:
            moments = ("exp_avg", "exp_avg_sq") if kind == "adamw" else ("moment1", "moment2")
            parts = {part: given.moment(name, part, weight.shape) for part in moments}
            parts["step"] = torch.tensor(5.0) if kind == "adamw" else 5
        state[name.replace(".weight", ".default.weight") if kind == "lora" else name] = parts
    dcp.save({"optimizer": {"state": state}}, checkpoint_id=place / "optimizer", no_dist=True)
    torch.save(recorded["training_state"], place / "training_state.pt")
    assert given.listing(place / "optimizer") == recorded["optimizer_listing"]
    return *keys, f"train.optimizer_from={place}"


@pytest.mark.parametrize("kind", quick_for(("full", "lora"), ("full", "lora", "adamw")))
def test_a_checkpoint_goes_on_with_its_optimizer_state(folder, kind):
    assert_equals_upstream(run(folder, MIXED, *checkpoint(folder, kind)), MIXED, RECORDED["continued"][kind])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "change", "remedy"),
    [
        ("full", "train.optimizer=adamw", 'set train.optimizer = "muon"'),
        ("full", "train.muon_convolutions=false", "set train.muon_convolutions = true"),
        ("full", "lora.rank=8", r"add or remove \[lora\]"),
        ("lora", "lora.rank=16", "LoRA rank"),
        ("full", "train.optimizer_from=checkpoint-5/transformer", "name a checkpoint-N"),
    ],
)
def test_optimizer_state_that_does_not_fit_is_refused(folder, kind, change, remedy):
    with pytest.raises(kinoloom.InputError, match=remedy):
        run(folder, MIXED, *checkpoint(folder, kind), change)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_native_export_is_the_one_that_upstream_loaded(folder, kind):
    adapter = lora(["v2v"]) if kind == "lora" else ()
    run(folder, ["v2v"] * 3, *adapter)
    kinoloom.export_weights("run", format="native", out="export")
    assert given.contents(Path("export")) == RECORDED["exports"][kind]["contents"]
    keys = (*adapter, "lora.path=export") if adapter else ("model.transformer=export/transformer",)
    (line,) = run(folder, ["v2v"], "output=exported", *keys).log
    assert line["loss"] == pytest.approx(RECORDED["exports"][kind]["loss"], rel=1e-5)
