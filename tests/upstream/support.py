"""Gives Kinoloom the numbers that an upstream program was given, and compares the results with those recorded from it.

Weights and inputs are functions of their names, so the vectors store none of them. A result is stored as a sketch of a
few numbers. This module imports nothing of Kinoloom's, so that it also loads beside the upstream program.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Sketch = list[float]
_PROJECTIONS = 4


@cache
def vectors(name: str) -> Any:
    """The contents of `tests/vectors/NAME.json`."""
    return json.loads((Path(__file__).parents[1] / "vectors" / f"{name}.json").read_text(encoding="utf-8"))


def seeded(name: str, *shape: int) -> Tensor:
    """Uniform float32 values of mean 0 and variance 1. They come from SHAKE-256, so no library's version moves them."""
    words = np.frombuffer(hashlib.shake_256(name.encode()).digest(4 * math.prod(shape)), "<u4")
    return torch.from_numpy((words / 2**31 - 1) * math.sqrt(3)).float().reshape(shape)


def seeded_weights(shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Weights by upstream's names, scaled to keep activations near 1. None is zero, so each one affects the loss."""
    weights = {}
    for name, shape in shapes.items():
        values = seeded(name, *shape)
        if name.endswith("gamma") or (len(shape) == 1 and name.endswith("weight")):  # a norm's gain
            weights[name] = 1 + 0.1 * values
        elif len(shape) > 1:
            weights[name] = values / math.sqrt(math.prod(shape[1:]))
        else:
            weights[name] = 0.1 * values
    return weights


def sketch(tensors: Mapping[str, Tensor]) -> dict[str, Sketch]:
    """Each tensor's norm, and then its products with four seeded directions.

    An error of norm e, in any elements, moves each product by about e.
    """
    sketches = {}
    for name, tensor in tensors.items():
        flat = tensor.detach().double().flatten()
        products = seeded(f"sketch/{name}", _PROJECTIONS, len(flat)).double() @ flat
        sketches[name] = [float(f"{value:.7g}") for value in (flat.norm().item(), *products.tolist())]
    return sketches


def errors(tensors: Mapping[str, Tensor], recorded: Mapping[str, Sketch]) -> dict[str, float]:
    """Each tensor's estimated distance from the recorded one, as a share of that one's norm.

    A tensor under a thousandth of the largest is measured against that thousandth: some gradients, such as that of a
    key's bias, are zero but for rounding.
    """
    assert tensors.keys() == recorded.keys(), f"only one side has {sorted(tensors.keys() ^ recorded.keys())}"
    floor = 1e-3 * max(each[0] for each in recorded.values())
    return {
        name: math.dist(ours, recorded[name]) / math.sqrt(_PROJECTIONS) / max(recorded[name][0], floor, 1e-30)
        for name, ours in sketch(tensors).items()
    }


def assert_matches(tensors: Mapping[str, Tensor], recorded: Mapping[str, Sketch], tolerance: float = 1e-4) -> None:
    """Both sides have the same names, and every tensor is within `tolerance`, relative to its norm."""
    wrong = {name: f"{error:.1e}" for name, error in errors(tensors, recorded).items() if not error <= tolerance}
    assert not wrong, f"{len(wrong)} of {len(recorded)} tensors differ from upstream's: {wrong}"
