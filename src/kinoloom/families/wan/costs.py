"""What Wan's two VAEs hold in memory, from traces at their released sizes."""

from collections.abc import Mapping
from typing import Any

from kinoloom.families.tiling import CodecCost

_PLAIN = CodecCost(126_892_531, encoding=(970, 3700), decoding=(1740, 5100), flops=(6.66e6, 5.00e6))
_PATCHED = CodecCost(704_688_668, encoding=(490, 1920), decoding=(1460, 5430), encoding_tiles=2, flops=(4.64e6, 3.49e6))
"""The cost of the 5B model's VAE. diffusers tiles its input after folding 2×2 pixels into one."""


def vae_cost(config: Mapping[str, Any]) -> CodecCost:
    width = config.get("base_dim", 96)
    return _PATCHED.widened(width / 160) if config.get("patch_size") else _PLAIN.widened(width / 96)
