"""Linear layers that read the same tokens, such as attention's query, key and value."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def query_key_value(tokens: Tensor, source: Tensor, query: Any, key: Any, value: Any) -> Sequence[Tensor]:
    """The projections for attention from `tokens` to `source`, which in self-attention are the same."""
    return project(tokens, query, key, value) if source is tokens else [query(tokens), *project(source, key, value)]


def project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Each layer's output. Under `train.fuse` the layers have been given a way to make them in one product."""
    together = getattr(layers[0], "together", None)
    return together(x, layers) if together else [layer(x) for layer in layers]
