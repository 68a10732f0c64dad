"""Checksums of a base model's weights, and its configs, whichever files and layout they are stored in."""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pydantic_core import to_jsonable_python
from torch import Tensor

from kinoloom.core.files import digest
from kinoloom.core.workers import cores
from kinoloom.engine.weights.loading import empty_network
from kinoloom.families.base import Family
from kinoloom.families.common.names import Named

_ELEMENTS_AT_ONCE = 1 << 20
_MOST_THREADS = 8


def checksums(tensors: Iterable[Named]) -> dict[str, str]:
    """A checksum of every value in each part of a network, such as `transformer`. The tensors' order does not count."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for name, checksum in _in_threads(tensors):
        parts[name.partition(".")[0]][name] = checksum.result()
    return {part: digest(found) for part, found in parts.items()}


def network_configs(family: Family) -> dict[str, Any]:
    """The config of each part that has one of diffusers', with its defaults filled in, and the family's own options."""
    configs = {
        part: {key: value for key, value in config.items() if not key.startswith("_")}
        for part, module in empty_network(family).named_children()
        if isinstance(config := getattr(module, "config", None), dict)
    }
    return dict(to_jsonable_python(configs | family.network_options()))


def _in_threads(tensors: Iterable[Named]) -> Iterator[tuple[str, Future[str]]]:
    """Begin each tensor's checksum a few ahead of the one that is given. Hashing does not hold the GIL."""
    threads, pending = min(cores(), _MOST_THREADS), deque[tuple[str, Future[str]]]()
    with ThreadPoolExecutor(threads) as pool:
        for name, tensor in tensors:
            pending.append((name, pool.submit(_checksum, tensor)))
            if len(pending) > 4 * threads:  # most tensors are small, and a thread is soon done with one
                yield pending.popleft()
        yield from pending


def _checksum(tensor: Tensor) -> str:
    """The SHA-256 of a tensor's values in float32. It goes by rows, so a large one is never widened whole."""
    tensor, found = tensor.detach() if tensor.requires_grad else tensor, hashlib.sha256()
    tensor = tensor if tensor.ndim else tensor[None]
    rows = max(_ELEMENTS_AT_ONCE // max(math.prod(tensor.shape[1:]), 1), 1)
    for start in range(0, len(tensor), rows):
        found.update(tensor[start : start + rows].flatten().float().contiguous().numpy().data)
    return found.hexdigest()
