"""LoRA, through peft. Layer L's adapter is `L.lora_A.weight` [rank, in] and `L.lora_B.weight` [out, rank]."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from kinoloom import rng
from kinoloom.errors import InputError
from kinoloom.families.network import Network
from kinoloom.weights.layers import DOWN, UP, Layer
from kinoloom.weights.settings import LoraSettings


def add_adapter(network: Network, settings: LoraSettings) -> None:
    """Adapt the chosen layers, of those that are not frozen, and freeze everything else."""
    from peft import LoraConfig, inject_adapter_in_model

    linear = {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}
    if settings.targets == "blocks":
        inside = {module for block in network.blocks() for module in block.modules()}
        linear = {name: module for name, module in linear.items() if module in inside}
    elif settings.targets != "all":
        endings = tuple(f".{ending}" for ending in settings.targets)
        for ending in (ending for ending in endings if not any(name.endswith(ending) for name in linear)):
            examples = [name for name, module in network.blocks()[0].named_modules() if isinstance(module, nn.Linear)]
            raise InputError(f"lora.targets has {ending[1:]}, which ends no layer's name; a block has {examples}.")
        linear = {name: module for name, module in linear.items() if name.endswith(endings)}
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or settings.rank,
        lora_dropout=settings.dropout,
        target_modules=[name for name, module in linear.items() if module.weight.requires_grad],
    )
    inject_adapter_in_model(config, network, low_cpu_mem_usage=True)


def initial_adapter(
    weights: Mapping[str, Tensor], scale: float, seed: int, start: Layer | None
) -> Iterator[tuple[str, Tensor]]:
    """Values for an adapter's weights: those of `start`, and elsewhere ones that leave the model as it is."""
    for name, weight in weights.items():
        if start and name in start.tensors:
            continue
        if name.endswith(DOWN):
            bound = 1 / math.sqrt(weight.shape[1])
            uniform = rng.generator(seed, name).uniform(-bound, bound, tuple(weight.shape))
            yield name, torch.from_numpy(uniform.astype(np.float32))
        else:
            yield name, torch.zeros(weight.shape)
    for name, tensor in start.tensors.items() if start else ():
        yield name, tensor.float() * (start.scale / scale if start and name.endswith(UP) else 1)
