"""Rotary position embedding over neighbouring pairs of channels."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, each [tokens, pairs]."""


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn `x` [B, tokens, heads, width], in float32."""
    turn = torch.complex(*rotation)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turn).flatten(-2).to(x.dtype)
