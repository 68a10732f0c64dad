"""An adapter as a pair of matrices for each layer, the form in which it is renamed, fused and stacked."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from kinoloom.families.common.names import Pair
from kinoloom.weights.layers import DOWN, UP, Layer


def pairs_of(layer: Layer) -> dict[str, Pair]:
    """Without the layer's scale."""
    modules = [name.removesuffix(DOWN) for name in layer.tensors if name.endswith(DOWN)]
    return {name: (layer.tensors[name + DOWN].float(), layer.tensors[name + UP].float()) for name in modules}


def layer_of(pairs: Mapping[str, Pair], scale: float = 1.0) -> Layer:
    tensors = {name + end: half for name, pair in pairs.items() for end, half in zip((DOWN, UP), pair, strict=True)}
    return Layer(tensors, scale)


def joined(adapters: Sequence[Layer]) -> Layer:
    """One adapter whose update is the sum of theirs, as its rank is. It has the scale of the last."""
    scale = adapters[-1].scale or 1.0
    found: dict[str, list[Pair]] = defaultdict(list)
    for adapter in adapters:
        for name, (down, up) in pairs_of(adapter).items():
            found[name].append((down, up * (adapter.scale / scale)))
    pairs = {
        name: (torch.cat([down for down, _ in each]), torch.cat([up for _, up in each], dim=1))
        for name, each in found.items()
    }
    return layer_of(pairs, scale)
