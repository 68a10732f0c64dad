"""DoRA, LoKr and LoHa: peft's layers over any frozen base, and the same update when sampled, merged or exported."""

from dataclasses import replace

import pytest
import torch
from peft.tuners.lora.dora import DoraLinearLayer
from pydantic import ValidationError

from kinoloom.core.errors import InputError, KinoloomError
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.adapter import check_start
from kinoloom.engine.weights.adapter_files import read_adapter
from kinoloom.engine.weights.building import for_inference, start_adapter
from kinoloom.engine.weights.deltas import WeightDelta, stack
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.tools.export.adapters import Adapters
from tests.engine.memory.networks import gradients, rank_batch_of, trainer_of, workload_of
from tests.engine.weights.adapters import METHODS, trained
from tests.tools.export.deltas import adapter, exporter

NANO = {"family": "nano", "blocks": 1, "heads": 2}


def predict(network, workload):
    sample = workload.sample(network)
    with torch.no_grad():
        return network.eval()(sample.noise[None], torch.tensor([0.5]), [sample.conditioning])


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def family():
    return workload_of(NANO).family


@pytest.mark.parametrize("savings", [{}, {"nf4": True, "swap_blocks": 1}])
@pytest.mark.parametrize("method", METHODS)
def test_sampling_predicts_as_pefts_layers_did_in_training(method, savings):
    workload = workload_of(NANO, LoraSettings(method=method, rank=2, alpha=3))
    trainer, settings = trainer_of(workload, learning_rate=0.02, **savings), TrainSettings(**savings)
    base = predict(for_inference(workload.family, [], trainer.world, torch.float32, settings), workload)
    if not savings:
        start_adapter(trainer.network, workload.lora, 0, None, workload.family.weights())
        assert relative(predict(trainer.network, workload), base) < 1e-5
    for step in (1, 2):
        assert trainer.step(step, rank_batch_of(workload, trainer)).finite
    delta = WeightDelta({name: weight.detach() for name, weight in trainer.weights.items()}, workload.lora.scale)
    expected = predict(trainer.network, workload)
    assert relative(base, expected) > 1e-3
    sampling = for_inference(workload.family, [delta], trainer.world, torch.float32, settings)
    assert relative(predict(sampling, workload), expected) < 1e-5
    if not savings:
        merged = WeightDelta(dict(stack(workload.family.weights(), [delta])))
        network = for_inference(workload.family, [merged], trainer.world, torch.float32, settings)
        assert relative(predict(network, workload), expected) < 1e-5


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_a_dora_has_the_loss_and_the_gradients_of_pefts_own(dropout):
    workload = workload_of(NANO, LoraSettings(method="dora", rank=2, alpha=3, dropout=dropout))
    trainer = trainer_of(workload)
    ours = gradients(workload, trainer)
    for module in trainer.network.modules():
        vars(module).pop("get_base_layer", None)
        if isinstance(module, DoraLinearLayer):
            module.__class__ = DoraLinearLayer
    assert max(map(relative, ours, gradients(workload, trainer))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_gradients_survive_checkpointing_swapping_and_bfloat16(method):
    workload = workload_of(NANO | {"blocks": 3}, LoraSettings(method=method, rank=2))
    plain, saving = (
        gradients(workload, trainer_of(workload, **train))[1]
        for train in ({}, {"checkpointing": "full", "swap_blocks": 3, "precision": "bfloat16"})
    )
    assert relative(saving, plain) < 0.05


@pytest.mark.parametrize("method", METHODS)
def test_an_export_with_fused_layers_starts_a_run_where_the_first_ended(method, family, tmp_path):
    targets = "attn.to_q", "attn.to_v", "norm_out.linear", "ff.net.2"  # the key's place in the fused layer is empty
    delta = replace(trained(family, method, targets=targets), strength=0.6)
    export = exporter(family, "comfyui").adapter([delta], tmp_path / "a.safetensors")
    assert export.comparison.difference < 1e-5
    start = read_adapter(export.paths[0], family)
    expected = dict(stack(family.weights(), [delta]))
    torch.testing.assert_close(dict(stack(family.weights(), [start])), expected)

    lora = LoraSettings(method=method, rank=2 if method == "lokr" else 3, alpha=5, targets="all")
    trainer = trainer_of(workload_of(NANO, lora))
    check_start(trainer.weights, lora, start)
    start_adapter(trainer.network, lora, 0, start, family.weights())
    begun = WeightDelta({name: weight.detach() for name, weight in trainer.weights.items()}, lora.scale)
    torch.testing.assert_close(dict(stack(family.weights(), [begun])), expected)
    with pytest.raises(InputError, match=f'set lora.method = "{method}"'):
        check_start({}, LoraSettings(), start)
    smaller = lora.replace(rank=1)
    with pytest.raises(InputError, match=r"set lora\.rank to (at least )?2"):
        check_start(trainer_of(workload_of(NANO, smaller)).weights, smaller, start)


@pytest.mark.parametrize("method", METHODS)
def test_the_check_finds_an_export_that_is_not_what_was_trained(method, family, tmp_path, monkeypatch):
    def skewed(self, layer, exported=Adapters.exported):
        update = exported(self, layer)
        name = "dora_scale" if method == "dora" else update.lead
        return replace(update, factors={**update.factors, name: update.factors[name] * 1.001})

    monkeypatch.setattr(Adapters, "exported", skewed)
    with pytest.raises(KinoloomError, match="is not the trained one"):
        exporter(family, "comfyui").adapter([trained(family, method, targets=("ff.net.2",))], tmp_path)


def test_a_dora_alone_fits_over_the_adapter_that_it_was_trained_on(family, tmp_path):
    below, dora = adapter(family), trained(family, "dora", targets=("ff.net.2",))
    with pytest.raises(InputError, match="only LoRAs can be joined"):
        exporter(family, "comfyui").adapter([below, dora], tmp_path)
    with pytest.raises(InputError, match="use --format comfyui"):
        exporter(family, "diffusers").adapter([dora], tmp_path)
    exporter(family, "comfyui").adapter([dora], tmp_path, [below])
    read, expected = (dict(stack(family.weights(), [below, each])) for each in (read_adapter(tmp_path, family), dora))
    torch.testing.assert_close(read, expected)


@pytest.mark.parametrize(
    "keys", [{"factor": 4}, {"method": "lokr", "dropout": 0.1}, {"method": "loha", "plus_ratio": 4}]
)
def test_a_key_that_the_method_would_ignore_is_refused(keys):
    with pytest.raises(ValidationError, match="leave"):
        LoraSettings.parse(keys)
