"""Cosmos's weights in other programs. Neither musubi nor ComfyUI has Transfer 2.5."""

from typing import TYPE_CHECKING, Any

from kinoloom.families.cosmos.family import Cosmos
from kinoloom.families.cosmos.names import CONTROLNET, PREFIX, SHARED, TRANSFORMER
from kinoloom.families.formats import Dialect, Formats, Noise

if TYPE_CHECKING:
    from torch import Tensor

    from kinoloom.families.batch import Conditioning

_BASE = "transformer"


def describe(family: Cosmos) -> Formats:
    controls = {branch: branch.removeprefix("controlnet_") for branch in family.branch_locations}

    def diffusers_config(part: str, config: dict[str, Any]) -> dict[str, Any]:
        """Predict's base does not say where a branch adds to it."""
        if part != _BASE or config["controlnet_block_every_n"]:
            return config
        blocks = family.config_of_branch("controlnet")["n_controlnet_blocks"]
        return config | {"controlnet_block_every_n": config["num_layers"] // blocks}

    def probe(network: Any, latents: "Tensor", noise: Noise) -> "Conditioning":
        from kinoloom.families.batch import Condition, Conditioning

        text = noise(4, network.transformer.config.crossattn_proj_in_channels)
        given = tuple(Condition("aligned", name, noise(*latents.shape)) for name in controls.values())
        return Conditioning("control", ({"text": text},), given)

    copies = {f"{_BASE}.{module}": f"{copy}." for copy, module in SHARED.items()}
    if not family.config.get("img_context_dim_in"):
        del copies[f"{_BASE}.img_context_proj"]
    diffusers = Dialect(
        config=diffusers_config,
        borrowed=dict.fromkeys(controls, copies),
        lacks=("",) if family.settings.camera_count else (),
        remedy="diffusers has no multiview model, so use --format native",
    )
    native = Dialect(
        {_BASE: TRANSFORMER} | dict.fromkeys(controls, CONTROLNET),
        prefix=PREFIX,
        borrowed={branch: {_BASE: ""} for branch in controls},
    )
    labels = controls if len(controls) > 1 else {}
    return Formats({"diffusers": diffusers, "native": native}, probe, (_BASE, *controls), labels)
