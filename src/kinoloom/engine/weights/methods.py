"""peft's layers for each `lora.method`, fitted to frozen weights that may be quantized."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, inject_adapter_in_model
from peft.tuners.lora.dora import DoraLinearLayer
from torch import Tensor, nn

from kinoloom.engine.weights.beside import effective_weight
from kinoloom.engine.weights.settings import LoraSettings
from kinoloom.engine.weights.updates import row_norms


def inject(network: nn.Module, settings: LoraSettings, targets: Sequence[str]) -> None:
    """Wrap the `targets` in peft's layers, and freeze every other weight."""
    inject_adapter_in_model(_config(settings, list(targets)), network, low_cpu_mem_usage=True)
    if settings.method == "lora":
        return
    for name in targets:
        layer: Any = network.get_submodule(name)
        layer.get_base_layer = _BaseLayer(layer.base_layer, has_values=settings.method == "dora")
        if settings.method == "dora":
            layer.lora_magnitude_vector["default"].__class__ = _Magnitude
        else:
            layer.module_dropout["default"] = -1.0  # at 0, peft skips the adapter whenever it draws exactly 0


def _config(settings: LoraSettings, targets: list[str]) -> Any:
    rank, alpha = settings.rank, settings.alpha or settings.rank
    if settings.method == "lokr":
        return LoKrConfig(r=rank, alpha=alpha, decompose_factor=settings.factor or -1, target_modules=targets)
    if settings.method == "loha":
        return LoHaConfig(r=rank, alpha=alpha, target_modules=targets)
    dropout = settings.dropout if settings.dropout_on == "input" else 0.0
    is_dora = settings.method == "dora"
    return LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, use_dora=is_dora, target_modules=targets)


class _BaseLayer:
    """What peft is shown of a frozen layer, whose own `weight` may hold packed codes.

    DoRA reads the weight's values, and LoKr and LoHa only its shape.
    """

    def __init__(self, layer: nn.Linear, *, has_values: bool) -> None:
        self.layer, self.has_values = layer, has_values

    def __call__(self) -> "_BaseLayer":
        return self

    @property
    def weight(self) -> Tensor:
        layer = self.layer
        shape = layer.out_features, layer.in_features
        return effective_weight(layer) if self.has_values else torch.empty(shape, device="meta")

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias


class _Magnitude(DoraLinearLayer):
    """peft's DoRA, without its identity matrix of the layer's width, and with norms that are not rounded to 16 bits."""

    def get_lora_weight(self, lora_A: Any, lora_B: Any, adapter_name: str | None = None) -> Tensor:
        return lora_B.weight.detach() @ lora_A.weight.detach()

    def get_weight_norm(self, weight: Tensor, lora_weight: Tensor, scaling: float, adapter_name: Any = None) -> Tensor:
        return row_norms(weight.add(lora_weight, alpha=scaling))
