"""The layers that an OmniWeaving LoRA adapts, from its flags or its file, as our `lora.targets`."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from braceexpand import braceexpand
from safetensors import SafetensorError, safe_open

from kinoloom.core.errors import InputError
from kinoloom.families.hunyuan15.names import TRANSFORMER

_ANY = "999"
"""Stands for the number of any block."""
_BLOCK = re.compile(r"(?<=blocks\.)\d+")
_LINEAR = [
    name
    for pattern in (
        "double_blocks.999.{img,txt}_{mod.linear,attn_{q,k,v,proj},mlp.fc{1,2}}",
        "txt_in.individual_token_refiner.blocks.999.{self_attn_{qkv,proj},mlp.fc{1,2},adaLN_modulation.1}",
        "txt_in.{input_embedder,c_embedder.linear_{1,2},t_embedder.mlp.{0,2}}",
        "{time_in.mlp.{0,2},byt5_in.fc{1,2,3},vision_in.proj.{1,3},mm_in.linear_{1,2}}",
        "final_layer.{linear,adaLN_modulation.1}",
    )
    for name in braceexpand(pattern)
]


def targets(endings: Iterable[str]) -> list[str] | str:
    """Upstream's target modules as `lora.targets`. As in peft, each matches the layers whose names end with it."""
    chosen = []
    for ending in endings:
        block = next(iter(_BLOCK.findall(ending)), _ANY)
        names = (name.replace(_ANY, block) for name in _LINEAR)
        if not (found := [name for name in names if f".{name}".endswith(f".{ending}")]):
            raise InputError(f"The LoRA target {ending} ends no linear layer's name; use those such as img_attn_q.")
        chosen += found
    if {name for name in _LINEAR if not name.startswith("mm_in.")} <= set(chosen):
        return "all"
    return list(dict.fromkeys(ours.replace(_ANY, "*") for name in chosen for ours in TRANSFORMER.diffusers(name)))


def describe_adapter(folder: Path) -> dict[str, Any]:
    """The `[lora]` keys of what diffusers' `save_lora_adapter` wrote. Without metadata, alpha is the rank."""
    file = folder / "pytorch_lora_weights.safetensors" if folder.is_dir() else folder
    try:
        with safe_open(file, "numpy") as opened:
            config, keys = json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}")), opened.keys()
            ranks = {
                key.partition(".lora_A.")[0]: opened.get_slice(key).get_shape()[0] for key in keys if ".lora_A." in key
            }
        rank = max(ranks.values())
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{file} is not a LoRA that OmniWeaving saved ({error}); name its lora/default.") from error
    layers = (_BLOCK.sub(_ANY, name.replace("._checkpoint_wrapped_module", "")) for name in ranks)
    values = {"rank": rank, "alpha": config.get("lora_alpha", rank), "dropout": config.get("lora_dropout", 0)}
    return values | {"targets": targets(dict.fromkeys(layers))}
