"""Rotary position embedding over neighbouring pairs of channels."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of rotary angles, each [tokens, pairs]."""


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply the rotary embedding to `x` [B, tokens, heads, width], in float32."""
    turn = torch.complex(*rotation)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turn).flatten(-2).to(x.dtype)
