"""A LoRA as a pair of matrices for each linear layer, `down` [rank, in] and `up` [out, rank].

In this form it is renamed, fused and concatenated.
"""

from collections.abc import Mapping, Sequence

import torch

from kinoloom.engine.weights.deltas import DOWN, UP, WeightDelta
from kinoloom.families.common.names import Pair


def modules_of(deltas: Sequence[WeightDelta]) -> list[str]:
    """The modules that any of the deltas adapts. No tensor is read."""
    names = (name for delta in deltas for name in delta.tensors if name.endswith(DOWN))
    return list(dict.fromkeys(name.removesuffix(DOWN) for name in names))


def pair_of(delta: WeightDelta, module: str) -> Pair | None:
    """A delta's (down, up) for one module, in float32 and without its scale. None if it does not adapt the module."""
    if module + DOWN not in delta.tensors:
        return None
    return delta.tensors[module + DOWN].float(), delta.tensors[module + UP].float()


def pairs_of(delta: WeightDelta) -> dict[str, Pair]:
    """A delta's (down, up) for each module, without its scale."""
    return {module: pair for module in modules_of([delta]) if (pair := pair_of(delta, module))}


def delta_of(pairs: Mapping[str, Pair], scale: float = 1.0) -> WeightDelta:
    tensors = {name + end: half for name, pair in pairs.items() for end, half in zip((DOWN, UP), pair, strict=True)}
    return WeightDelta(tensors, scale)


def joined(adapters: Sequence[WeightDelta], module: str, scale: float) -> Pair:
    """Concatenate the LoRAs of a module into one pair, whose update times `scale` is the sum of theirs."""
    found = [(pair, adapter.scale / scale) for adapter in adapters if (pair := pair_of(adapter, module))]
    return torch.cat([down for (down, _), _ in found]), torch.cat([up * gain for (_, up), gain in found], dim=1)
