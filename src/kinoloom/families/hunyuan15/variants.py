"""The transformers that Tencent's download holds side by side, and how its own program samples each."""

import re
from pathlib import Path
from typing import Any, Literal, get_args

Variant = Literal[
    "480p_t2v",
    "480p_i2v",
    "720p_t2v",
    "720p_i2v",
    "480p_t2v_distilled",
    "480p_i2v_distilled",
    "720p_t2v_distilled",
    "720p_i2v_distilled",
]
USUAL = "480p_t2v"

_SHIFTS = {"480p_t2v": 5.0, "480p_i2v": 5.0, "720p_t2v": 9.0, "720p_i2v": 7.0}


def downloaded(folder: str | None) -> list[str]:
    """The variants that a folder in Tencent's layout has the weights of."""
    return [
        name for name in get_args(Variant) if folder and any(Path(folder, "transformer", name).glob("*.safetensors"))
    ]


def named_variant(location: str) -> str | None:
    """The variant that a name such as `hunyuanvideo1.5_720p_i2v_cfg_distilled_fp16.safetensors` says."""
    match = re.search(r"(480p|720p)[_-]([ti]2v)([_-](?:cfg[_-])?distill)?", "/".join(Path(location.lower()).parts[-2:]))
    return match and f"{match[1]}_{match[2]}{'_distilled' if match[3] else ''}"


def owner_defaults(variant: str) -> dict[str, Any]:
    """The `[sampling]` table. A distilled model has learned its guidance."""
    plain = variant.removesuffix("_distilled")
    return {"shift": _SHIFTS[plain], "guidance": 6.0 if plain == variant else 1.0}
