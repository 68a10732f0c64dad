"""The adapter that a run trains: which layers have one, which of its matrices train as one, and how they begin."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.engine.weights import updates
from kinoloom.engine.weights.deltas import DOWN, WeightDelta
from kinoloom.engine.weights.dropout import SampleDropout
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.engine.weights.updates import KINDS, MAGNITUDE, TRAINED_FACTORS, row_norms, split_factor
from kinoloom.families.common.names import Named
from kinoloom.families.network import Network
from kinoloom.io.console import warn

_LEADS = {kind.lead for kind in KINDS}
_DOWNS, _UPS = ({pair[side] for kind in KINDS for pair in kind.pairs} for side in (0, 1))
_LOHA_DEVIATIONS = {updates.LOHA_1A: 0.1, updates.LOHA_1B: 1.0, updates.LOHA_2B: 1.0}
"""The standard deviations with which LyCORIS begins a LoHa, so that its users' learning rates carry over."""
_LOKR_SECOND = f".{updates.LOKR_2}", f".{updates.LOKR_2A}", f".{updates.LOKR_2B}"


def add_adapter(network: Network, settings: LoraSettings) -> None:
    """Add an adapter to the layers that `lora.targets` names, leaving out frozen ones, and freeze everything else."""
    from kinoloom.engine.weights.methods import inject  # peft is slow to import

    targets = [name for name, layer in _target_layers(network, settings).items() if layer.weight.requires_grad]
    if not targets:
        raise InputError(f"lora.targets = {settings.targets!r} names no layer that can learn; choose others.")
    inject(network, settings, targets)
    if settings.drops:
        _add_dropout(network, settings, targets)
    if settings.dropout_on == "hidden" and not settings.dropout:
        warn("lora.dropout_on has no effect without lora.dropout; set that, or remove the key.")
    if settings.shared:
        network.shared_layers = _across_experts(network, targets)


def _add_dropout(network: Network, settings: LoraSettings, targets: Sequence[str]) -> None:
    inside = {module for block in network.blocks() for module in block.modules()}
    for name in targets:
        layer: Any = network.get_submodule(name)
        by_sample = network.blocks_take_every_sample and layer in inside
        down, masks = layer.lora_A["default"], partial(SampleDropout, by_sample=by_sample)
        hidden: list[nn.Module] = []
        if settings.dropout:
            width = down.out_features if settings.dropout_on == "hidden" else down.in_features
            per_sample = settings.dropout_per == "sample"
            dropout = masks(settings.dropout, width) if per_sample else nn.Dropout(settings.dropout)
            if settings.dropout_on == "hidden":
                hidden.append(dropout)
            else:
                layer.lora_dropout["default"] = dropout
        if settings.rank_dropout:
            hidden.append(masks(settings.rank_dropout, down.out_features))
        if settings.module_dropout:
            hidden.append(masks(settings.module_dropout, 1, rescales=False))
        if hidden:
            down.dropout = nn.Sequential(*hidden)
            down.register_forward_hook(_drop)


def _drop(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return layer.dropout(output)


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
    """The names of an adapter's matrices that train as one.

    They are a fused layer's A, the second factor of LoKrs that are exported as one, and all that experts share. A
    DoRA's magnitudes are never shared, as each expert's follow its own weights.
    """
    tied = [
        *product(network.shared_layers, (f".{factor}" for factor in TRAINED_FACTORS)),
        *product(network.exported_together, _LOKR_SECOND),
    ]
    groups = ([layer + ending for layer in layers if layer + ending in weights] for layers, ending in tied)
    return fused_weights(network, weights, DOWN) + [names for names in groups if len(names) > 1]


def for_every_expert(start: WeightDelta, shared_layers: Iterable[Sequence[str]]) -> WeightDelta:
    """A starting adapter in which the layers that share an adapter all have the one that it holds for any of them."""
    tensors = dict(start.tensors)
    for layers, factor in product(shared_layers, TRAINED_FACTORS):
        names = [f"{layer}.{factor}" for layer in layers]
        if held := [tensors[name] for name in names if name in tensors]:
            if not all(each.equal(held[0]) for each in held):
                raise InputError(
                    "lora.shared trains one adapter, but the starting adapter differs between the experts; start "
                    "from one expert's file, or leave lora.shared out."
                )
            tensors |= dict.fromkeys(names, held[0])
    return WeightDelta(tensors, start.scale)


def check_start(weights: Mapping[str, Tensor], settings: LoraSettings, start: WeightDelta) -> None:
    """Refuse a starting adapter that the run's own `weights` cannot reproduce. It reads only their shapes."""
    item = f"The starting adapter {', '.join(settings.paths)}" if settings.path else "The earlier run's adapter"
    adapted = set(WeightDelta(weights).layers)
    for layer in start.layers:
        update = start.update(layer)
        if (method := update.method.lower()) != settings.method and (method, settings.method) != ("lora", "dora"):
            raise InputError(
                f'{item} is a {update.method}, but this run trains {settings.method}; set lora.method = "{method}".'
            )
        if layer not in adapted:
            if update.rescales or update.factors[update.lead].any():
                remedy = "add a task that uses it" if settings.targets == "all" else 'set lora.targets = "all"'
                raise InputError(f"{item} adapts {layer}, which this run does not; {remedy}.")
            continue
        for factor in (factor for factor in TRAINED_FACTORS if factor in update.factors):
            theirs, ours = update.factors[factor], weights.get(f"{layer}.{factor}")
            if ours is None or not _holds(factor, ours.shape, theirs.shape):
                own = "has none" if ours is None else f"has {list(ours.shape)}"
                remedy = f"set lora.rank to at least {max(start.update(each).rank or 0 for each in start.layers)}"
                if method == "lokr":
                    rank = update.rank or max(update.factors[updates.LOKR_2].shape)
                    remedy = f"set lora.rank to {rank} and lora.factor as it was trained"
                raise InputError(
                    f"{item} holds {layer}.{factor} as {list(theirs.shape)}, but this run {own}; "
                    f"{remedy}, and check that it was made for this model."
                )


def _holds(factor: str, ours: Sequence[int], theirs: Sequence[int]) -> bool:
    """Whether a factor has the shape of another, or only a higher rank."""
    if factor not in _DOWNS | _UPS:
        return tuple(ours) == tuple(theirs)
    rank = int(factor in _UPS)
    return ours[rank] >= theirs[rank] and ours[1 - rank] == theirs[1 - rank]


def initial_adapter(
    weights: Mapping[str, Tensor],
    settings: LoraSettings,
    seed: int,
    start: WeightDelta | None,
    alike: Sequence[Sequence[str]] = (),
) -> Iterator[Named]:
    """Initial values for an adapter's matrices, which reproduce the update of `start`, or without it a zero update.

    Where the new adapter has a higher rank than `start`, the extra rows of A are random and the extra columns of B
    zero. The matrices in each group of `alike` get the same random values.
    """
    drawn_as = {name: names[0] for names in alike for name in names}
    inherited, gain = (start.tensors, start.scale / settings.scale) if start else ({}, 1.0)
    for name, weight in weights.items():
        if (factor := (split_factor(name) or ("", ""))[1]) not in TRAINED_FACTORS:
            continue
        value = torch.zeros(weight.shape)
        if factor not in _LEADS and not (factor in _UPS and name in inherited):
            deviation = _LOHA_DEVIATIONS.get(factor)
            bound = deviation * math.sqrt(3) if deviation else 1 / math.sqrt(weight.shape[1])
            generator = rng.generator(seed, drawn_as.get(name, name))
            value = torch.from_numpy(generator.uniform(-bound, bound, value.shape).astype(np.float32))
        if name in inherited:
            theirs = inherited[name].float() * (gain if factor in _LEADS else 1.0)
            value[: theirs.shape[0], : theirs.shape[1]] = theirs
        yield name, value


def initial_magnitudes(weights: Container[str], base: Iterable[Named], start: WeightDelta | None) -> Iterator[Named]:
    """Initial values for a DoRA's magnitudes: the norms of the rows that the `base` weights have under `start`."""
    for name, tensor in base:
        if (magnitude := f"{name.removesuffix('.weight')}.{MAGNITUDE}") in weights:
            yield magnitude, row_norms((start.over(name, tensor) if start else tensor).float())
