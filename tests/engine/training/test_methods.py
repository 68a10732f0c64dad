"""Regularisation, output preservation and Prodigy: what each computes, that it is forecast, and that it resumes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import kinoloom
from benchmarks.common import peak_bytes
from benchmarks.models import make_trainer, recipe_of
from kinoloom.app.recipe.methods import check_methods
from kinoloom.core.machine import GIB, Machine
from kinoloom.engine.cache.cache import collate
from kinoloom.engine.cache.encoding import Encoders
from kinoloom.engine.forecast.advice import Limits, propose
from kinoloom.engine.forecast.demands import Demands
from kinoloom.engine.forecast.flops import FlopCounter
from kinoloom.engine.forecast.peak import Forecaster
from kinoloom.engine.forecast.phases import JobForecaster
from kinoloom.engine.parallel.settings import ParallelSettings
from kinoloom.engine.training.optimizer import Optimizer
from kinoloom.engine.training.preservation import Preservation
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.training.trainer import RankBatch
from tests.engine.memory.networks import LORA, trainer_of, workload_of
from tests.engine.parallel.test_gradients import assert_same_on_layouts
from tests.engine.training.test_loop import weights
from tests.support import metrics, write_clips, write_recipe

NANO = {"family": "nano", "blocks": 1, "heads": 1}
PRESERVING = "train.output_preservation=2"


@pytest.fixture
def recipe(tmp_path):
    """A LoRA on a subject that flips and keeps its trigger, and on a regularisation source."""
    subject = {"trigger": "ohwx", "flip": True, "caption_dropout": 0.4, "dropout_keeps_trigger": True}
    path = write_recipe(tmp_path, write_clips(tmp_path / "subject", 2), model=NANO, data=subject, lora={"rank": 2})
    values = kinoloom.load_recipe(path).explicit()
    prior = {"source": str(write_clips(tmp_path / "class", 2)), "regularisation": True, "loss_weight": 0.5}
    values["data"].append(prior | {"resolution": [32, 32]})
    values["cache"]["path"] = str(tmp_path / "cache")
    return values


def test_every_method_resumes_bit_for_bit_from_a_cache_that_holds_all_it_needs(recipe, tmp_path, monkeypatch):
    methods = PRESERVING, "train.optimizer=prodigy", "train.prodigy_d0=1e-3", "train.prodigy_d_coef=9"
    whole = kinoloom.train(recipe, *methods, f"output={tmp_path / 'whole'}", "train.steps=8")
    kinoloom.train(recipe, *methods, "train.steps=5")
    monkeypatch.delattr(Encoders, "encode")
    resumed = kinoloom.train(recipe, *methods, "train.steps=8")
    keys = "samples", "loss", "grad_norm", "learning_rate"
    assert metrics(resumed, *keys) == metrics(whole, *keys)
    torch.testing.assert_close(weights(resumed, 8, ""), weights(whole, 8, ""), rtol=0, atol=0)

    lines = metrics(whole)
    assert lines[0]["learning_rate"] == 1e-3 / 2 and lines[4]["learning_rate"] > 1e-3
    assert ["losses/preservation" in line for line in lines] == [True, False] * 4
    assert lines[0]["losses/preservation"] == 0 < lines[6]["losses/preservation"]
    assert lines[6]["loss"] == pytest.approx(lines[6]["losses/preservation"] + lines[6]["losses/velocity"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layouts", "method"),
    [
        ({"sharded": "{}", "sequence": "{sequence=2}", "replicated": "{shard=1}"}, "train.optimizer=adamw"),
        ({"replicated": "{shard=1}"}, "train.optimizer=prodigy"),
    ],
)
def test_two_ranks_train_as_one_does(tmp_path, layouts, method):
    data, train = {"trigger": "ohwx", "flip": True}, {"batch": 3, "micro_batch": 1, "checkpointing": "full"}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips"), data=data, train=train, lora={"rank": 2})
    assert_same_on_layouts(recipe, {2: layouts}, "optimizer/mean/", 1e-3, PRESERVING, method)


def test_the_gradient_is_that_of_the_weighted_loss_and_the_distance_from_a_separate_base():
    workload = workload_of(NANO, LORA)
    trainer, base = (trainer_of(workload, batch=1, output_preservation=2.0, checkpointing="full") for _ in range(2))
    with torch.no_grad():
        for name, weight in trainer.weights.items():
            weight.normal_(std=0.1)
            base.weights[name].zero_()
    sample = workload.sample(trainer.network)
    other = replace(sample.conditioning, embeddings=({"text": torch.randn(3, 96)},))
    sample = replace(sample, untriggered=other, loss_weight=0.25)
    trainer.backward(1, RankBatch([sample], sample, 1))

    batch = collate([sample])
    noisy = torch.lerp(batch.latents, batch.noise, sample.sigma)
    learnt = trainer.network(noisy, batch.sigma, [sample.conditioning]) - (batch.noise - batch.latents)
    drift = trainer.network(noisy, batch.sigma, [other]) - base.network(noisy, batch.sigma, [other]).detach()
    loss = 0.25 * (learnt.square().mean() + 2 * drift.square().mean())
    expected = torch.autograd.grad(loss, list(trainer.weights.values()))
    torch.testing.assert_close(
        [weight.grad for weight in trainer.weights.values()], list(expected), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize(
    ("method", "compile"),
    [("dora", False), ("lokr", False), ("loha", False), pytest.param("lora", True, marks=pytest.mark.slow)],
)
def test_preservation_turns_off_every_kind_of_adapter(method, compile, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    workload = workload_of(NANO, LORA.replace(method=method))
    trainer = make_trainer(workload, compile=compile)  # whose adapter begins with no effect
    batch, network = collate([workload.sample(trainer.network)]), trainer.network
    noisy, predictions = torch.lerp(batch.latents, batch.noise, batch.sigma.item()), []
    with torch.no_grad():
        for change in (0.0, 0.1):
            for weight in trainer.weights.values():
                weight.add_(change * torch.randn_like(weight))
            predictions.append(network(noisy, batch.sigma, batch.conditionings))
    (loss,) = Preservation()(network, batch, torch.float32).values()
    assert 0 < loss.item() == pytest.approx((predictions[1] - predictions[0]).square().mean().item(), rel=1e-3)


@pytest.mark.slow
def test_the_forecast_counts_preservation_and_prodigy():
    plain = workload_of({"family": "nano", "blocks": 6, "heads": 2}, LORA, (128, 96))
    workload, keys = replace(plain, preserves=True), {"checkpointing": "none", "optimizer": "prodigy"}
    counter = FlopCounterMode(display=False)

    def train():
        trainer = trainer_of(workload, batch=1, output_preservation=1.0, **keys)
        sample = workload.sample(trainer.network)
        trainer.step(1, RankBatch([sample], sample, 1))
        return trainer, sample

    without, forecast = (
        Forecaster(each, torch.float32, 1).peak(TrainSettings(**keys), ParallelSettings()) for each in (plain, workload)
    )
    assert without.total < forecast.total == pytest.approx(peak_bytes(train), rel=0.15)
    trainer, sample = train()
    assert forecast.optimizer == pytest.approx(4 * sum(each.nbytes for each in trainer.weights.values()), rel=0.01)
    with sdpa_kernel(SDPBackend.MATH), counter:
        trainer.backward(1, RankBatch([sample], sample, 1))
    assert FlopCounter(workload).of([sample]) == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_each_expert_takes_the_steps_of_a_prodigy_of_its_own():
    start = {name: torch.randn(6, 4) for name in ("high.a", "high.b", "low.a")}
    ours, theirs = ({name: value.clone().requires_grad_() for name, value in start.items()} for _ in range(2))
    settings = TrainSettings(optimizer="prodigy", prodigy_d_coef=2, prodigy_bias_correction=True, betas=(0.8, 0.9))
    optimizer = Optimizer(ours, settings, None, experts=("high", "low"))
    options = {
        "d_coef": 2,
        "bias_correction": True,
        "betas": (0.8, 0.9),
        "weight_decay": 0.01,
        "safeguard_warmup": True,
    }
    groups = {expert: [name for name in start if name.startswith(expert)] for expert in ("high", "low")}
    references = {key: pytorch_optimizer.Prodigy([theirs[name] for name in groups[key]], **options) for key in groups}
    for expert in ["high", "low", "low"] * 30:
        for each in (ours, theirs):
            for name, weight in each.items():
                weight.grad = weight.detach() - 1 if name in groups[expert] else None
        rate = references[expert].param_groups[0]["d"]
        assert optimizer.step(1.0) == rate
        references[expert].step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert (ours["low.a"] - 1).norm() < 0.2 * (start["low.a"] - 1).norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (f"{PRESERVING} lora=", "but this run trains all the weights"),
        (f"{PRESERVING} data.regularisation=true", "but no source has one"),
        ("train.optimizer=prodigy lora.plus_ratio=4", "leave out lora.plus_ratio"),
        ("train.optimizer=prodigy", "set parallel.shard = 1"),
    ],
)
def test_a_method_that_cannot_work_is_refused(recipe, changes, message):
    with pytest.raises(kinoloom.InputError, match=message):
        kinoloom.plan(recipe, *changes.split(), ranks=2 if "shard" in message else 1)


@pytest.mark.slow
def test_no_proposal_replaces_prodigy_or_shards_it():
    workload = workload_of(NANO)
    forecaster = JobForecaster(Demands(workload, workload, workload), "float32", Machine(32 * GIB, 24 * GIB), 2)
    recipe = recipe_of(workload, optimizer="prodigy", batch=2, micro_batch=1).replace(
        parallel=ParallelSettings(shard=1)
    )
    floor = forecaster.step.floor(recipe.train, recipe.parallel)
    assert propose(forecaster, recipe, Limits(floor - 1), ["train"]) is None
    assert propose(
        forecaster, recipe.replace(train=recipe.train.replace(optimizer="adamw")), Limits(floor - 1), ["train"]
    )


def test_the_manuals_example_is_a_recipe_whose_every_key_has_an_effect(tmp_path, capsys):
    page = (Path(__file__).parents[3] / "docs/methods.md").read_text("utf-8")
    (tmp_path / "recipe.toml").write_text(page.split("```")[1].removeprefix("toml"))
    for name in ("jane", "other-women"):
        write_clips(tmp_path / name, 1)
    check_methods(kinoloom.load_recipe(tmp_path / "recipe.toml"), 1)
    assert "50%" in kinoloom.scan(tmp_path / "recipe.toml")["summary"]
    assert "has no effect" not in capsys.readouterr().err


def test_keys_of_a_method_that_is_not_in_use_get_a_warning(recipe, capsys):
    kinoloom.scan(recipe, "train.prodigy_d0=0.1", "train.preservation_class=dog", "data.trigger=ohwx")
    assert capsys.readouterr().err.count("; remove the key.") == 3


def test_the_class_word_serves_drift_without_preservation(recipe, capsys):
    kinoloom.scan(recipe, "train.preservation_class=dog", "data.0.held_out=0.5")
    assert "preservation_class" not in capsys.readouterr().err


def test_prodigy_has_a_rate_of_1_and_warns_of_one_meant_for_adamw(recipe, capsys):
    assert kinoloom.load_recipe(recipe, "train.optimizer=prodigy").train.learning_rate == 1
    check_methods(kinoloom.load_recipe(recipe, "train.optimizer=prodigy", "train.learning_rate=1e-4"), 1)
    assert "multiplies the rate that Prodigy finds" in capsys.readouterr().err
