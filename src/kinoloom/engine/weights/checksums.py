"""Checksums of a base model's weights, and its configs, whichever files and layout they are stored in."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_jsonable_python
from torch import Tensor

from kinoloom.core.files import digest
from kinoloom.engine.weights.loading import empty_network
from kinoloom.families.base import Family
from kinoloom.families.common.names import Named

_ELEMENTS_AT_ONCE = 1 << 22


def checksums(tensors: Iterable[Named]) -> dict[str, str]:
    """A checksum of every value in each part of a network, such as `transformer`. The tensors' order does not count."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for name, tensor in tensors:
        parts[name.partition(".")[0]][name] = _checksum(tensor)
    return {part: digest(found) for part, found in parts.items()}


def network_configs(family: Family) -> dict[str, Any]:
    """The config of each part that has one of diffusers', with its defaults filled in, and the family's own options."""
    configs = {
        part: {key: value for key, value in config.items() if not key.startswith("_")}
        for part, module in empty_network(family).named_children()
        if isinstance(config := getattr(module, "config", None), dict)
    }
    return dict(to_jsonable_python(configs | family.network_options()))


def _checksum(tensor: Tensor) -> str:
    """The SHA-256 of a tensor's values in float32. It goes by rows, so a large one is never widened whole."""
    tensor, found = tensor.detach() if tensor.requires_grad else tensor, hashlib.sha256()
    tensor = tensor if tensor.ndim else tensor[None]
    rows = max(_ELEMENTS_AT_ONCE // max(math.prod(tensor.shape[1:]), 1), 1)
    for start in range(0, len(tensor), rows):
        found.update(tensor[start : start + rows].flatten().float().contiguous().numpy().data)
    return found.hexdigest()
