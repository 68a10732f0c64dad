"""The sizes of LTX-2's released parts, and what its video VAEs hold in memory, from traces at those sizes."""

from kinoloom.families.base import AUDIO_CODEC, CODEC, TEXT
from kinoloom.families.ltx2.configs import Version
from kinoloom.families.tiling import CodecCost

SOUND_PIECE, SOUND_MARGIN = 250, 64
"""The tokens of sound that are decoded at once, and those on each side of them, which is more than any layer sees."""
SOUND_BYTES = 1_850_000 * (SOUND_PIECE + 2 * SOUND_MARGIN)
"""What the larger vocoder holds for such a piece, in float32. The audio VAE holds less."""

_SPAN = 1025
"""The VAE takes a video whole, so its memory grows with the frames. The model's positions end at 20 seconds."""
_FIRST_VAE = CodecCost(
    1_222_479_601,
    (91, 44_100),
    (93, 43_300),
    _SPAN,
    kernels=(113_246_208, 113_246_208),
    dtype="bfloat16",
    flops=(5.92e6, 2.91e6),
)
_LATER_VAE = CodecCost(
    726_105_969,
    (91, 44_100),
    (75, 37_000),
    _SPAN,
    kernels=(28_311_552, 113_246_208),
    dtype="bfloat16",
    flops=(4.31e6, 2.38e6),
)


def vae_cost(version: Version) -> CodecCost:
    return _FIRST_VAE if version == "2.0" else _LATER_VAE


def released_parts(version: Version) -> dict[str, dict[str, int]]:
    """The parameters of each encoder's parts. Gemma 4's language model is taken to be as large as Gemma 3's."""
    vocoder, projection, connectors = (
        (55_592_802, 722_534_400, 708_940_800) if version == "2.0" else (128_537_448, 1_156_061_184, 2_016_166_400)
    )
    return {
        CODEC: {"vae": vae_cost(version).parameters},
        AUDIO_CODEC: {"audio_vae": 53_248_146, "vocoder": vocoder},
        TEXT: {"text_encoder": 11_766_034_176, "text_projection": projection, "connectors": connectors},
    }
