"""Layers as training would leave them, but random, and ways to compare what they do."""

import torch
from torch import nn

from kinoloom.core.settings import Settings
from kinoloom.engine.weights.deltas import DOWN, UP, WeightDelta
from kinoloom.engine.weights.loading import empty_network
from kinoloom.tools.export.exporter import Exporter
from kinoloom.tools.export.metadata import origin


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def delta_of(pairs, scale=1.0):
    tensors = {name + end: half for name, pair in pairs.items() for end, half in zip((DOWN, UP), pair, strict=True)}
    return WeightDelta(tensors, scale)


def pairs_of(delta):
    return {layer: (delta.tensors[layer + DOWN].float(), delta.tensors[layer + UP].float()) for layer in delta.layers}


def adapter(family, targets="all", rank=2, scale=0.75, seed=0):
    """On `all` linear layers, those of the `blocks`, or those whose names hold any of some words."""
    network = empty_network(family)
    in_blocks = {module for block in network.blocks() for module in block.modules()}
    pairs = {}
    for place, (name, module) in enumerate(network.named_modules(), 1000 * seed):
        named = {"all": True, "blocks": module in in_blocks}
        chosen = named[targets] if targets in named else any(word in name for word in targets)
        if isinstance(module, nn.Linear) and chosen:
            down = normal(2 * place, rank, module.in_features) / module.in_features**0.5
            pairs[name] = down, normal(2 * place + 1, module.out_features, rank) / 4
    return delta_of(pairs, scale)


def tuned(family, prefix=""):
    """Every weight under `prefix`, moved."""
    weights = ((name, weight) for name, weight in family.weights() if name.startswith(prefix))
    return WeightDelta({name: weight + normal(seed, *weight.shape) / 50 for seed, (name, weight) in enumerate(weights)})


def exporter(family, format, dtype=torch.float32):
    return Exporter(family, format, dtype, origin(family, Settings(), [], 1, ema=False))


def updates(delta):
    return {name: delta.strength * delta.scale * up @ down for name, (down, up) in pairs_of(delta).items()}
