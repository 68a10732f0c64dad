"""peft's layers for each `lora.method`, fitted to frozen weights that may be quantized."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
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
    is_dora = settings.method == "dora"
    return LoraConfig(r=rank, lora_alpha=alpha, use_dora=is_dora, target_modules=targets)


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


class _Magnitude(DoraLinearLayer):  # type: ignore[misc]
    """peft's DoRA, with less memory: it makes no identity matrix, and widens no activation to float32.

    Its norms are not rounded to 16 bits either, which would put noise on every output.
    """

    def forward(
        self,
        x: Tensor,
        *,
        lora_A: Any,
        lora_B: Any,
        scaling: float,
        base_layer: Any,
        base_result: Any,
        **_: Any,
    ) -> Tensor:
        """What is added to the frozen layer's output, `base_result`. That is None if `x` has had dropout."""
        weight, change = base_layer.weight, lora_B(lora_A(x))
        with torch.no_grad():  # as in DoRA's paper, the norms count as constants
            norms = row_norms(weight.add(lora_B.weight @ lora_A.weight, alpha=scaling))
        if base_result is None:
            base_result = F.linear(x, weight)
        elif base_layer.bias is not None:
            base_result = base_result - base_layer.bias.to(base_result.dtype)
        gain = self.weight.float() / norms
        return (change * (gain * scaling).to(change.dtype)).addcmul(base_result, (gain - 1).to(change.dtype))
