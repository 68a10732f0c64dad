"""What Kandinsky's two VAEs hold in memory, from traces at their released sizes."""

from collections.abc import Mapping
from typing import Any

from kinoloom.families.tiling import CodecCost

_VIDEO = CodecCost(
    246_478_803, encoding=(900, 11_160), decoding=(1480, 19_690), span=17, dtype="float16", flops=(12.3e6, 9.07e6)
)
_IMAGE = CodecCost(83_819_683, encoding=(640, 640), decoding=(770, 770), dtype="bfloat16", flops=(4.13e6, 4.13e6))


def vae_cost(config: Mapping[str, Any], *, still: bool) -> CodecCost:
    return (_IMAGE if still else _VIDEO).widened(config["block_out_channels"][0] / 128)
