"""Adapters of every method, and a step-distillation file, with seeded values."""

import torch
from safetensors.torch import save_file

from kinoloom.engine.weights.adapter import tied_weights
from kinoloom.engine.weights.building import trainable_network
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.engine.weights.loading import named_weights
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.engine.weights.updates import MAGNITUDE, split_factor
from tests.upstream.support import seeded

METHODS = ["dora", "lokr", "loha"]


def trained(family, method, **settings):
    """An adapter as training might leave it: peft's shapes, with tied matrices equal."""
    lora = LoraSettings(**{"method": method, "rank": 2, "alpha": 1.5, "targets": "all"} | settings)
    network = trainable_network(family, family.tasks, lora, torch.float32, stored={})
    shapes = {name: weight.shape for name, weight in named_weights(network).items() if split_factor(name)}
    drawn_as, base = (
        {name: names[0] for names in tied_weights(network, shapes) for name in names},
        dict(family.weights()),
    )
    tensors = {}
    for name, shape in shapes.items():
        layer, factor = split_factor(name)
        values = seeded(drawn_as.get(name, name), *shape)
        is_magnitude = factor == MAGNITUDE
        tensors[name] = (
            base[f"{layer}.weight"].norm(dim=1) * (1 + values / 10) if is_magnitude else values / shape[1] ** 0.5 / 2
        )
    return WeightDelta(tensors, lora.scale)


def write_distillation(file, family, *, modulation=False):
    """A file in the layout of lightx2v's: a LoRA on each linear layer, and a difference for biases and norms.

    Returns what it adds to each weight of one transformer.
    """
    names, tensors, added = family.export_formats().dialect("comfyui").names, {}, {}
    for full, weight in family.weights():
        if full.startswith("transformer."):
            name = full.removeprefix("transformer.")
            module, _, ending = f"diffusion_model.{names.native(name)}".rpartition(".")
            if ending == "weight" and weight.ndim == 2:
                down, up = seeded(name, 3, weight.shape[1]) / weight.shape[1] ** 0.5, seeded(full, len(weight), 3) / 10
                tensors |= {f"{module}.lora_down.weight": down, f"{module}.lora_up.weight": up}
                added[name] = up @ down
            elif modulation or ending != "modulation":
                key = {"weight": "diff", "bias": "diff_b"}.get(ending, f"{ending}.diff")
                tensors[f"{module}.{key}"] = added[name] = seeded(name, *weight.shape) / 20
    save_file(tensors | {"diffusion_model.blocks.0.diff_m": torch.ones(1, 6, 4)}, file)
    return added
