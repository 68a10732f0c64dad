"""Other adapters on a network that is swapped, quantized or in training."""

from functools import partial
from pathlib import Path

import pytest
import torch

from kinoloom.core.errors import InputError
from kinoloom.engine.sampling.settings import SamplingSettings, ValidationSettings
from kinoloom.engine.training.settings import TrainSettings
from kinoloom.engine.weights.building import for_inference
from kinoloom.engine.weights.deltas import WeightDelta, stack
from kinoloom.engine.weights.settings import LoraSettings, StackedLora, stacked_keys
from kinoloom.engine.weights.stacking import read_stack, stacked
from kinoloom.io.tensors.mapped import is_mapped
from tests.engine.memory.networks import trainer_of, workload_of
from tests.engine.weights.adapters import trained, write_distillation
from tests.miniatures import wan
from tests.tools.export.deltas import exporter


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    return workload_of(wan.make(tmp_path_factory.mktemp("wan"), "2.2-t2v"), LoraSettings(rank=2), frames=1)


@torch.no_grad()
def predictions(network, workload):
    """Of the expert for high noise, and of that for low."""
    sample = workload.sample(network)
    return torch.cat(
        [network(sample.noise[None], torch.tensor([sigma]), [sample.conditioning]) for sigma in (0.9, 0.3)]
    )


def merged(workload, weights, world):
    network = for_inference(workload.family, [WeightDelta(weights)], world, torch.float32, TrainSettings())
    return predictions(network, workload)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("a.safetensors", {"path": "a.safetensors"}),
        ("a.safetensors:-.5", {"path": "a.safetensors", "strength": -0.5}),
        (r"C:\loras\a.safetensors", {"path": r"C:\loras\a.safetensors"}),
        (r"C:\a b.safetensors:3:high", {"path": r"C:\a b.safetensors", "strength": 3, "expert": "high"}),
        ("D:/12:30/a.safetensors:low", {"path": "D:/12:30/a.safetensors", "expert": "low"}),
        ("ab:1e-1:HIGH", {"path": "ab", "strength": 0.1, "expert": "high"}),
        ("C:1", {"path": "C:1"}),
    ],
)
def test_a_strength_and_an_expert_follow_the_file(text, keys):
    assert stacked_keys(text) == keys


def test_validation_stacks_its_own_adapters_in_place_of_samplings(tmp_path):
    sampling = SamplingSettings.parse({"loras": ["a.safetensors:2", {"path": "b", "expert": "low"}]}, tmp_path)
    assert [(Path(each.path).parent, each.strength) for each in sampling.loras] == [(tmp_path, 2), (tmp_path, 1)]
    assert SamplingSettings.parse(sampling.to_dict()) == sampling
    assert ValidationSettings().over(sampling).loras == sampling.loras
    assert ValidationSettings.parse({"loras": []}).over(sampling).loras == ()


@pytest.mark.parametrize("savings", [{}, {"fp8": True, "swap_blocks": 4}])
def test_a_stack_predicts_as_the_merged_model_and_leaves_no_trace(savings, workload, tmp_path):
    family, trainer = workload.family, trainer_of(workload, **savings)
    added = write_distillation(file := tmp_path / "distil.safetensors", family, modulation=True)
    dora = trained(family, "dora")
    exporter(family, "comfyui").adapter([dora], tmp_path / "style")
    loras = [
        StackedLora(path=str(tmp_path / "style"), strength=0.5),
        StackedLora(path=str(file), strength=1.5, expert="high"),
        StackedLora(path=str(file), strength=0.25, expert="low"),
    ]
    updates = read_stack(loras, family)
    assert all(is_mapped(each) for _, update in updates for each in update.factors.values())

    own = WeightDelta({name: weight.detach() for name, weight in trainer.weights.items()})
    weights = dict(stack(family.weights(), [own]))
    for name, update in read_stack(loras[:1], family):
        weights[name] = update.over(weights[name])
    for part, strength in ("transformer", 1.5), ("transformer_2", 0.25):
        weights |= {f"{part}.{name}": weights[f"{part}.{name}"] + strength * each for name, each in added.items()}
    expected = merged(workload, weights, trainer.world)

    with trainer.evaluating(ema=False) as network:
        before = predictions(network, workload)
        with stacked(network, updates):
            found = predictions(network, workload)
        with pytest.raises(KeyboardInterrupt), stacked(network, updates):
            raise KeyboardInterrupt
        assert predictions(network, workload).equal(before)
    assert (before - expected).norm() > 0.2 * expected.norm()
    assert (found - expected).norm() < (0.02 if savings else 1e-5) * expected.norm()


@pytest.mark.slow
def test_a_block_that_was_compiled_without_the_stack_still_gets_it(workload, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    write_distillation(file := tmp_path / "distil.safetensors", workload.family)
    updates, found = read_stack([StackedLora(path=str(file))], workload.family), []
    for compile in False, True:
        with trainer_of(workload, compile=compile).evaluating(ema=False) as network:
            before = predictions(network, workload)
            with stacked(network, updates):
                found.append(predictions(network, workload))
            assert predictions(network, workload).equal(before)
    torch.testing.assert_close(*found)


def test_a_file_for_an_expert_that_is_not_loaded_is_left_out(workload, tmp_path, capsys):
    write_distillation(file := tmp_path / "distil_high_noise.safetensors", workload.family)
    alone = type(workload.family)(workload.family.settings.replace(trains="low", load_other_expert=False))
    assert not read_stack([StackedLora(path=str(file))], alone, announce=True)
    assert "This run does not load the high_noise expert" in capsys.readouterr().err
    read_stack([StackedLora(path=str(file))], workload.family, announce=True)
    assert "40 whole differences and a LoRA of rank 3 on 26 layers, into the high_noise" in capsys.readouterr().err
    with pytest.raises(InputError, match="this model has none"):
        read_stack([StackedLora(path=str(file), expert="low")], workload_of().family)
