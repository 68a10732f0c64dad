"""Cosmos's weights in other programs. Neither musubi nor ComfyUI has Transfer 2.5."""

from collections.abc import Callable, Mapping
from typing import Any

from kinoloom.families.cosmos.checkpoints import HINT_BLOCK
from kinoloom.families.cosmos.names import CONTROLNET, PREFIX, SHARED, TRANSFORMER
from kinoloom.families.formats import Dialect, Formats

_BASE = "transformer"


def cosmos_formats(
    base_config: Mapping[str, Any],
    controls: Mapping[str, str],
    branch_config: Callable[[str], dict[str, Any]],
    *,
    multiview: bool,
) -> Formats:
    """The formats of a model whose branches take `controls`, by the name of each branch."""

    def diffusers_config(part: str, config: dict[str, Any]) -> dict[str, Any]:
        """A part's config, with the layers at which a branch adds to the base, which Predict's does not say."""
        if part != _BASE or config["controlnet_block_every_n"]:
            return config
        blocks = branch_config("controlnet")["n_controlnet_blocks"]
        return config | {"controlnet_block_every_n": config["num_layers"] // blocks}

    copies = {f"{_BASE}.{module}": f"{copy}." for copy, module in SHARED.items()}
    if not base_config.get("img_context_dim_in"):
        del copies[f"{_BASE}.img_context_proj"]
    diffusers = Dialect(
        config=diffusers_config,
        borrowed=dict.fromkeys(controls, copies),
        lacks=("",) if multiview else tuple(f"{branch}.{HINT_BLOCK}" for branch in controls),
        remedy="diffusers has no multiview model, so use --format native",
    )
    native = Dialect(
        {_BASE: TRANSFORMER} | dict.fromkeys(controls, CONTROLNET),
        prefix=PREFIX,
        borrowed={branch: {_BASE: ""} for branch in controls},
    )
    labels = controls if len(controls) > 1 else {}
    return Formats({"diffusers": diffusers, "native": native}, (_BASE, *controls), labels)
