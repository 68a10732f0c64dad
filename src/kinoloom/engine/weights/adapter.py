"""LoRA, through peft. Layer L's adapter is `L.lora_A.weight` [rank, in] and `L.lora_B.weight` [out, rank]."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.engine.weights.deltas import DOWN, UP, WeightDelta
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.families.network import Network
from kinoloom.io.console import warn


def add_adapter(network: Network, settings: LoraSettings) -> None:
    """Add LoRA to the layers that `lora.targets` names, leaving out frozen ones, and freeze everything else."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = [name for name, layer in _target_layers(network, settings).items() if layer.weight.requires_grad]
    if not targets:
        raise InputError(f"lora.targets = {settings.targets!r} names no layer that can learn; choose others.")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or settings.rank,
        lora_dropout=settings.dropout if settings.dropout_on == "input" else 0.0,
        target_modules=targets,
    )
    inject_adapter_in_model(config, network, low_cpu_mem_usage=True)
    if settings.dropout_on == "hidden":
        if not settings.dropout:
            warn("lora.dropout_on has no effect without lora.dropout; set that, or remove the key.")
        for name in targets:
            network.get_submodule(f"{name}.lora_A.default").register_forward_hook(partial(_drop, settings.dropout))
    if settings.shared:
        network.shared_layers = _across_experts(network, targets)


def _drop(share: float, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return F.dropout(output, share, layer.training)


def _across_experts(network: Network, layers: Sequence[str]) -> list[list[str]]:
    """`layers` in groups that differ only in the expert that they belong to."""
    alike = defaultdict(list)
    for layer in layers:
        expert, _, rest = layer.partition(".")
        if expert in network.experts:
            alike[rest].append(layer)
    if not (groups := [group for group in alike.values() if len(group) > 1]):
        raise InputError("lora.shared is for several experts that learn, but this run has one network; leave it out.")
    return groups


def run_beside(layer: nn.Linear, down: Tensor, up: Tensor) -> None:
    """Add a fixed LoRA's update to a layer's output without merging it: `down` [rank, in], `up` [out, rank].

    Merging would round the update away in a quantized weight, or copy a memory-mapped one.
    """
    layer.register_forward_hook(partial(_add_update, down, up))


def _add_update(down: Tensor, up: Tensor, layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + F.linear(F.linear(inputs[0].to(down.dtype), down), up).to(output.dtype)


def _target_layers(network: Network, settings: LoraSettings) -> dict[str, nn.Linear]:
    linear = _linear_layers(network)
    if settings.targets == "all":
        return linear
    if settings.targets == "blocks":
        inside = {module for block in network.blocks() for module in block.modules()}
        return {name: layer for name, layer in linear.items() if layer in inside}
    chosen: dict[str, nn.Linear] = {}
    for ending in settings.targets:
        found = {name: layer for name, layer in linear.items() if fnmatchcase(f".{name}", f"*.{ending}")}
        if not found:
            known = ", ".join(_linear_layers(network.blocks()[0]))
            raise InputError(f"lora.targets has {ending}, which ends no layer's name; a block's layers are {known}.")
        chosen |= found
    return chosen


def _linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def fused_weights(network: Network, weights: Container[str], *endings: str) -> list[list[str]]:
    """The names of the weights with one of `endings` in each of `network.fused_layers` that is wholly in `weights`."""
    groups = ([layer + ending for layer in layers] for layers in network.fused_layers for ending in endings)
    return [names for names in groups if all(name in weights for name in names)]


def tied_weights(network: Network, weights: Container[str]) -> list[list[str]]:
    """The names of LoRA matrices that train as one: a fused layer's A, and the A and the B that experts share."""
    shared = [[layer + ending for layer in layers] for layers in network.shared_layers for ending in (DOWN, UP)]
    return fused_weights(network, weights, DOWN) + shared


def for_every_expert(start: WeightDelta, network: Network) -> WeightDelta:
    """A starting adapter in which the layers that share a LoRA all have the one that it holds for any of them."""
    tensors = dict(start.tensors)
    for layers, ending in product(network.shared_layers, (DOWN, UP)):
        if held := [tensors[layer + ending] for layer in layers if layer + ending in tensors]:
            if not all(each.equal(held[0]) for each in held):
                raise InputError(
                    "lora.shared trains one adapter, but the starting adapter differs between the experts; start "
                    "from one expert's file, or leave lora.shared out."
                )
            tensors |= {layer + ending: held[0] for layer in layers}
    return WeightDelta(tensors, start.scale)


def initial_adapter(
    weights: Mapping[str, Tensor],
    settings: LoraSettings,
    seed: int,
    start: WeightDelta | None,
    alike: Sequence[Sequence[str]] = (),
) -> Iterator[tuple[str, Tensor]]:
    """Initial values for a LoRA's `weights`, which reproduce the update of `start`, or without it a zero update.

    Where the new LoRA has a higher rank than `start`, the extra rows of A are random and the extra columns of B zero.
    The A matrices in each group of `alike` get the same random values.
    """
    drawn_as = {name: names[0] for names in alike for name in names}
    inherited, gain = (start.tensors, start.scale / settings.scale) if start else ({}, 1.0)
    item = f"The starting adapter {settings.path}" if settings.path else "The earlier run's adapter"
    for name in (name for name in inherited if name.endswith(UP) and name not in weights and inherited[name].any()):
        remedy = "add a task that uses it" if settings.targets == "all" else 'set lora.targets = "all"'
        raise InputError(f"{item} adapts {name.removesuffix(UP)}, which this run does not; {remedy}.")
    for name, weight in weights.items():
        down = name.endswith(DOWN)
        value = torch.zeros(weight.shape)
        if down:
            bound = 1 / math.sqrt(weight.shape[1])
            generator = rng.generator(seed, drawn_as.get(name, name))
            value = torch.from_numpy(generator.uniform(-bound, bound, value.shape).astype(np.float32))
        if name in inherited:
            ours, theirs = (value, inherited[name]) if down else (value.T, inherited[name].T.float() * gain)
            if len(theirs) > len(ours) or theirs.shape[1] != ours.shape[1]:
                raise InputError(
                    f"{item} holds {name} as {list(inherited[name].shape)}, but this run's is {list(weight.shape)}; "
                    f"set lora.rank to at least {len(theirs)}, and check that it was made for this model."
                )
            ours[: len(theirs)] = theirs
        yield name, value
