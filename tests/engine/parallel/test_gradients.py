"""Every layout computes the gradient and the update of one process."""

from importlib import import_module

import pytest

import kinoloom
from kinoloom.app.commands.common import family_of
from kinoloom.app.recipe import load_recipe
from kinoloom.families import FAMILIES
from tests.engine.parallel.ranks import on_ranks, run_commands
from tests.engine.training.test_loop import weights
from tests.support import frames_for, metrics, write_manifest, write_recipe

LAYOUTS = {
    2: {"data": "{}", "sequence": "{sequence=2}", "replicated": "{shard=1}"},
    4: {"both": "{sequence=2}", "hybrid": "{shard=2}", "hybrid-sequence": "{shard=2, sequence=4}"},
}
ROUNDING = {"wan": 1e-4, "kandinsky5": 1e-3}
"""In one process, these two differ from themselves by 2e-5 and 1e-4 between micro-batches of 1 and of 2. Kandinsky
rounds its queries and keys to bfloat16, as its pipeline does."""


def prepare(folder, name):
    """A recipe that takes each task once, and leaves a weighted sum of the steps' gradients in AdamW's mean.

    Its steps mix buckets, caption lengths, dropped conditions, and clips with a track and without. 48×16 gives an odd
    number of tokens, and a batch of five divides among no ranks and makes each accumulate.
    """
    model = import_module(f"tests.miniatures.{name}").make(folder / "model")
    other = (48, 16) if "hunyuan" in name or name == "omniweaving" else (48, 32)
    family = family_of(load_recipe(write_recipe(folder, "rows.jsonl", model=model)))
    rows = write_manifest(folder, other=other, sound=True, frames=frames_for(family))
    tasks = family.tasks
    train = {
        "steps": len(tasks),
        "save_every": 99,
        "batch": 5,
        "micro_batch": 2,
        "checkpointing": "full",
        "optimizer": "adamw",
        "learning_rate": 0.0,
        "max_grad_norm": 0.0,
        "caption_dropout": 0.3,
        "condition_dropout": {"frames": 0.5, "reference": 0.5, "aligned": 0.5},
    }
    data = {"tasks": dict.fromkeys(tasks, 1), "resolution": [64, 64], "upscale": False, "fps": 24}
    data |= {"audio": bool(family.geometry.audio), "frames": [frames_for(family)]}
    return write_recipe(folder, rows, model=model, data=data, train=train)


def assert_same_on_layouts(recipe, layouts, part, tolerance, *overrides):
    alone = kinoloom.train(recipe, *overrides)
    step = len(metrics(alone))
    expected = weights(alone, step, part)
    floor = 1e-3 * max(tensor.norm() for tensor in expected.values())  # some gradients are zero but for rounding
    for ranks, named in layouts.items():
        commands = [
            ("train", recipe, *overrides, f"output=runs/{name}", f"parallel={each}") for name, each in named.items()
        ]
        on_ranks(ranks, run_commands, *commands)
        for name in named:
            run = alone.with_name(name)
            assert metrics(run, "task", "samples") == metrics(alone, "task", "samples")
            for ours, theirs in zip(
                metrics(run, "loss", "grad_norm"), metrics(alone, "loss", "grad_norm"), strict=True
            ):
                assert ours == pytest.approx(theirs, rel=tolerance)
            found = weights(run, step, part)
            errors = {key: (found[key] - each).norm() / max(each.norm(), floor) for key, each in expected.items()}
            assert max(errors.values()) < tolerance, (name, max(errors, key=errors.get))


@pytest.mark.parametrize("name", ["nano", pytest.param("omniweaving", marks=pytest.mark.slow)])
def test_every_layout_has_the_gradient_of_one_process(tmp_path, name):
    assert_same_on_layouts(prepare(tmp_path, name), LAYOUTS, "optimizer/mean/", 1e-5)


@pytest.mark.parametrize(
    "name", [*sorted(set(FAMILIES.names()) - {"nano", "ltx2"}), pytest.param("ltx2", marks=pytest.mark.slow)]
)
def test_every_family_agrees_under_sharding_and_sequence_parallelism(tmp_path, name):
    layouts = {2: {"data": "{}", "sequence": "{sequence=2}"}}
    assert_same_on_layouts(prepare(tmp_path, name), layouts, "optimizer/mean/", ROUNDING.get(name, 1e-5))


@pytest.mark.parametrize("lora", [[], pytest.param(["lora.rank=3"], marks=pytest.mark.slow)], ids=["full", "lora"])
def test_muon_and_the_average_equal_those_of_one_process(tmp_path, lora):
    overrides = "train.optimizer=muon", "train.learning_rate=0.002", "train.steps=3", "train.batch=3", "train.ema=0.5"
    layouts = {4: {"sharded": "{}", "hybrid": "{shard=2, sequence=2}", "replicated": "{shard=1}"}}
    assert_same_on_layouts(
        prepare(tmp_path, "nano"), layouts, "ema/transformer.transformer_blocks.", 1e-3, *overrides, *lora
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nano", "cosmos", "kandinsky5"])
def test_heads_exchanged_in_groups_give_the_gradient_of_one_process(tmp_path, name):
    layouts, level = {2: {"groups": "{sequence=2, head_groups=2}"}}, "train.checkpointing=attention"
    assert_same_on_layouts(prepare(tmp_path, name), layouts, "optimizer/mean/", ROUNDING.get(name, 1e-5), level)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], ["lora.rank=3", "lora.targets=all"]], ids=["full", "lora"])
def test_fused_layers_train_as_in_one_process(tmp_path, lora):
    overrides = "train.optimizer=muon", "train.learning_rate=0.002", "train.steps=2", "train.batch=2"
    recipe = prepare(tmp_path, "omniweaving")
    assert_same_on_layouts(recipe, {2: {"sharded": "{}"}}, "model/transformer.", 1e-3, *overrides, *lora)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["input", "hidden"])
def test_lora_dropout_is_that_of_one_process(tmp_path, place):
    lora = f'lora={{rank=3, targets="all", dropout=0.4, dropout_on="{place}"}}'
    layouts = {2: {"data": "{}", "sequence": "{sequence=2}"}}
    assert_same_on_layouts(prepare(tmp_path, "nano"), layouts, "optimizer/mean/", 1e-5, lora)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES.names())
def test_token_routing_is_that_of_one_process(tmp_path, name):
    layouts, tolerance = {2: {"data": "{}", "sequence": "{sequence=2}"}}, ROUNDING.get(name, 1e-5)
    assert_same_on_layouts(prepare(tmp_path, name), layouts, "optimizer/mean/", tolerance, "train.token_routing=0.4")


@pytest.mark.slow
def test_an_adapter_that_experts_share_trains_as_in_one_process(tmp_path):
    model = import_module("tests.miniatures.wan").make(tmp_path / "model", "2.2-t2v") | {"expert_boundary": 0.7}
    tables = {"lora": {"rank": 2, "shared": True}, "train": {"steps": 6, "learning_rate": 0.002, "save_every": 99}}
    recipe = write_recipe(tmp_path, write_manifest(tmp_path, other=(32, 32)), model=model, data={"fps": 24}, **tables)
    assert_same_on_layouts(recipe, {2: {"sharded": "{}"}}, "model/transformer_2.", 1e-2)
