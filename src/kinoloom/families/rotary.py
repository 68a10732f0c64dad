"""Rotary position embedding over neighbouring pairs of channels."""

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of rotary angles, each [tokens, pairs]."""


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply the rotary embedding to `x` [B, tokens, heads, width], in float32."""
    if torch.compiler.is_compiling():  # Inductor makes no code for complex numbers; eagerly they take fewer passes
        (cos, sin), (even, odd) = (each[:, None] for each in rotation), x.float().unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2).to(x.dtype)
    turn = torch.complex(*rotation)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turn).flatten(-2).to(x.dtype)
