"""What HunyuanVideo-1.5's VAE holds in memory, from a trace at its released size."""

from collections.abc import Mapping
from typing import Any

from kinoloom.families.tiling import CodecCost

_RELEASED = CodecCost(
    1_260_634_115,
    encoding=(2490, 6090),
    decoding=(4300, 7060),
    kernels=(27 * 1024 * 2048, 27 * 1024 * 8192),
    dtype="float16",
    flops=(17.2e6, 14.2e6),
)


def vae_cost(config: Mapping[str, Any]) -> CodecCost:
    return _RELEASED.widened(config.get("block_out_channels", [128])[0] / 128)
