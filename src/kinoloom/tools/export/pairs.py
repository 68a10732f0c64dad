"""An adapter as a pair of matrices for each layer, the form in which it is renamed, fused and stacked."""

from collections.abc import Mapping, Sequence

import torch

from kinoloom.engine.weights.deltas import DOWN, UP, WeightDelta
from kinoloom.families.common.names import Pair


def modules_of(layers: Sequence[WeightDelta]) -> list[str]:
    """The modules that any of these adapts. No tensor is read."""
    names = (name for layer in layers for name in layer.tensors if name.endswith(DOWN))
    return list(dict.fromkeys(name.removesuffix(DOWN) for name in names))


def pair_of(layer: WeightDelta, module: str) -> Pair | None:
    """One module's pair without the layer's scale, if it has one."""
    if module + DOWN not in layer.tensors:
        return None
    return layer.tensors[module + DOWN].float(), layer.tensors[module + UP].float()


def pairs_of(layer: WeightDelta) -> dict[str, Pair]:
    """All of a layer's pairs, without its scale."""
    return {module: pair for module in modules_of([layer]) if (pair := pair_of(layer, module))}


def layer_of(pairs: Mapping[str, Pair], scale: float = 1.0) -> WeightDelta:
    tensors = {name + end: half for name, pair in pairs.items() for end, half in zip((DOWN, UP), pair, strict=True)}
    return WeightDelta(tensors, scale)


def joined(adapters: Sequence[WeightDelta], module: str, scale: float) -> Pair:
    """One pair whose update, times `scale`, is the sum of the adapters' in a module. Its rank is the sum of theirs."""
    found = [(pair, adapter.scale / scale) for adapter in adapters if (pair := pair_of(adapter, module))]
    return torch.cat([down for (down, _), _ in found]), torch.cat([up * gain for (_, up), gain in found], dim=1)
