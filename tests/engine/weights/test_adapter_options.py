"""Where a LoRA's dropout acts, and one LoRA for several experts."""

import pytest
import torch
from torch import nn

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.adapter import add_adapter
from kinoloom.engine.weights.building import start_adapter
from kinoloom.engine.weights.deltas import DOWN, UP, WeightDelta
from kinoloom.engine.weights.loading import allocate, named_weights
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.network import Network


class Experts(Network):
    def __init__(self, *experts):
        super().__init__()
        self.experts = experts
        for name in experts:
            self.add_module(name, nn.ModuleDict({"layer": nn.Linear(8, 8)}))

    def forward(self, noisy, sigma, conditionings):
        raise NotImplementedError

    def blocks(self):
        return list(self.children())


def adapted(settings, *experts, start=None):
    with torch.device("meta"):
        network = Experts(*experts)
    add_adapter(network, settings)
    allocate(network, torch.device("cpu"))
    start_adapter(network, settings, 0, start)
    return network


def delta(**values):
    shapes = {DOWN: (2, 8), UP: (8, 2)}
    return WeightDelta(
        {f"{part}.layer{end}": torch.full(shapes[end], value) for part, value in values.items() for end in shapes}
    )


@pytest.mark.parametrize(("place", "dropped"), [("input", [0.25, 0]), ("hidden", [0, 0.25])])
def test_dropout_acts_in_one_place_and_only_in_training(place, dropped):
    layer = adapted(LoraSettings(rank=8, dropout=0.25, dropout_on=place), "high").high["layer"]
    zeros = []
    for matrix in (layer.lora_A.default, layer.lora_B.default):
        matrix.register_forward_pre_hook(lambda _, inputs: zeros.append((inputs[0] == 0).float().mean().item()))
    layer.train()(torch.randn(2000, 8))
    layer.eval()(torch.randn(2000, 8))
    assert zeros == pytest.approx([*dropped, 0, 0], abs=0.02)


@pytest.mark.parametrize("start", [None, delta(low=1.0), delta(low=1.0, high=1.0)])
def test_experts_that_share_an_adapter_begin_with_the_same(start):
    weights = named_weights(adapted(LoraSettings(rank=4, shared=True), "high", "low", start=start))
    assert all(weights[f"high.layer{end}"].equal(weights[f"low.layer{end}"]) for end in (DOWN, UP))
    assert weights[f"high.layer{UP}"].any() == bool(start)


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(InputError, match="differs between the experts"):
        adapted(LoraSettings(shared=True), "high", "low", start=delta(low=1.0, high=2.0))
    with pytest.raises(InputError, match="this run has one network"):
        adapted(LoraSettings(shared=True), "high")
