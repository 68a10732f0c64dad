"""`sample` and `eval` on a sharded network give what one process gives."""

import json
from fractions import Fraction
from importlib import import_module
from types import SimpleNamespace

import pytest

import kinoloom
from kinoloom.app.commands.common import family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.app.runs import layout
from kinoloom.core.errors import InputError
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.sampling.shape import Shape
from kinoloom.engine.weights import building
from kinoloom.engine.weights.loading import local_shard
from tests.engine.forecast.jobs import real_recipe
from tests.engine.parallel.ranks import on_ranks
from tests.support import write_clips, write_manifest, write_recipe


def generate(run, name, share, *overrides, long=True):
    """Make videos that do not divide evenly among ranks. Each rank must hold about `share` of the weights."""
    build, shares = building.for_inference, []

    def measured(*arguments):
        weights = list((network := build(*arguments)).parameters())
        shares.append(sum(local_shard(each).numel() for each in weights) / sum(each.numel() for each in weights))
        return network

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "for_inference", measured)
        prompts = run.parents[1] / "prompts.txt"
        kinoloom.sample(run, *overrides, prompts=prompts, out=run / name / "short")
        if long:
            kinoloom.sample(run, *overrides, prompts=prompts, out=run / name / "long", length=17)
            kinoloom.evaluate(run, *overrides, name=name, videos=1, sigma_max=[0.5, 1.0], step=[0, 2])
    assert shares and shares == pytest.approx([share] * len(shares), abs=0.05)


def assert_alike(ours, theirs):
    videos = sorted(each.relative_to(theirs) for each in theirs.rglob("*.mp4"))
    assert videos
    for video in videos:
        assert abs(kinoloom.read_video(ours / video).astype(int) - kinoloom.read_video(theirs / video)).mean() < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "parallel", "more"),
    [(2, "{shard=2}", []), (4, "{shard=2, sequence=2}", ["lora.rank=2", "train.fp8=true", "train.swap_blocks=1"])],
)
def test_videos_and_losses_are_those_of_one_process(tmp_path, ranks, parallel, more):
    data = {"tasks": {"t2v": 1, "i2v": 1}, "held_out": 0.4}
    run = kinoloom.train(write_recipe(tmp_path, write_clips(tmp_path / "clips", 8), data=data), "train.steps=2", *more)
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    generate(run, "alone", 1)
    on_ranks(ranks, generate, run, "sharded", 0.5, f"parallel={parallel}")
    assert_alike(run / "sharded", run / "alone")
    assert_alike(run / "eval/sharded", run / "eval/alone")
    ours, theirs = (json.loads((run / "eval" / name / "results.json").read_text()) for name in ("sharded", "alone"))
    assert [each["loss"] for each in ours["losses"]] == pytest.approx([each["loss"] for each in theirs["losses"]], 1e-4)


def generate_short(*arguments):
    generate(*arguments, long=False)


@pytest.mark.slow
def test_experts_are_sharded_in_half_precision(tmp_path):
    model = import_module("tests.miniatures.wan").make(tmp_path / "model", "2.2-t2v") | {"expert_boundary": 0.7}
    tables = {"lora": {"rank": 2}, "train": {"steps": 2, "precision": "bfloat16"}, "sampling": {"steps": 4}}
    recipe = write_recipe(tmp_path, write_manifest(tmp_path, other=(32, 32)), model=model, data={"fps": 24}, **tables)
    run = kinoloom.train(recipe)
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    generate_short(run, "alone", 1)
    on_ranks(2, generate_short, run, "sharded", 0.5, "parallel.shard=2")
    assert_alike(run / "sharded", run / "alone")


@pytest.mark.slow
def test_a_14b_model_is_sharded_only_where_one_gpu_cannot_hold_it(tmp_path, monkeypatch):
    recipe = load_recipe(real_recipe(tmp_path, "wan-14b", (64, 64), 9), ["model.vae_tile=256"])
    family = family_of(recipe)

    def chosen(gpu_gib, size):
        monkeypatch.setattr(Machine, "of", lambda device: Machine(128 * GIB, gpu_gib * GIB))
        found = []
        world = SimpleNamespace(size=4, device=None, settings=ParallelSettings(), lay_out=found.append)
        world.on_rank0 = lambda work: work()
        layout.fit_layout(recipe, family, Shape(size, 81, Fraction(16)), world)
        return found[0].shard, found[0].sequence

    assert chosen(80, (832, 480)) == (1, 1)
    assert chosen(24, (832, 480)) in [(2, 1), (4, 1)]
    assert chosen(24, (1920, 1088)) in [(4, 2), (4, 4)]


def test_only_the_overrides_and_the_flag_ask_for_a_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    recipe = load_recipe(write_recipe(tmp_path, tmp_path, parallel={"shard": 2, "sequence": 2}))

    def asked(*overrides, sequence=1):
        found = layout.asked_layout(recipe, family_of(recipe), overrides, sequence)
        return found.shard, found.sequence

    assert [asked(), asked("parallel.shard=2"), asked(sequence=2)] == [(None, 1), (2, 1), (None, 2)]
    assert asked("parallel={shard = 2, sequence=2}") == (2, 2)
    with pytest.raises(InputError, match="must divide"):
        asked(sequence=3)
