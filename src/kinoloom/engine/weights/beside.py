"""Fixed adapters that run beside a layer, and leave its weight as it is.

Merging would round an update away in a quantized weight, copy a memory-mapped one, and could not be undone exactly.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from kinoloom.engine.memory.quantization import QuantizedLinear
from kinoloom.engine.weights.loading import named_weights
from kinoloom.engine.weights.updates import FACTORS, Update, update_of


def run_beside(layer: nn.Module, update: Update, device: torch.device | None = None) -> ExitStack:
    """Apply an update to the output of a linear layer, or of peft's wrapper of one. Closing the result removes it.

    With a `device` the update is kept there. Otherwise it stays where it is, such as in a mapped file, and is copied
    for each call.
    """
    linear = _linear(layer)
    dtype = linear.compute_dtype if isinstance(linear, QuantizedLinear) else linear.weight.dtype
    hook = _Hook(update.folded(device, dtype) if device else update, dtype, _updates_beside(layer))
    undo = ExitStack()
    undo.enter_context(layer.register_forward_hook(hook))
    undo.callback(vars(layer).__setitem__, "updates_beside", hook.below)
    vars(layer)["updates_beside"] = (*hook.below, hook.update)
    return undo


@torch.no_grad()
def effective_weight(layer: Any, updates: tuple[Update, ...] | None = None) -> Tensor:
    """The matrix by which a layer now multiplies: dequantized, with its adapter and the `updates` beside it.

    A swapped or sharded weight is whole only while its block runs, so call this then.
    """
    with torch.autocast(_linear(layer).weight.device.type, enabled=False):
        if isinstance(layer, nn.Linear):
            weight = layer.decoded(layer.weight) if isinstance(layer, QuantizedLinear) else layer.weight
        else:
            factors = {name: each for name, each in named_weights(layer).items() if name in FACTORS}
            weight = update_of(factors, layer.scaling["default"]).over(effective_weight(layer.base_layer))
        for update in _updates_beside(layer) if updates is None else updates:
            weight = update.over(weight)
    return weight


class _Hook:
    def __init__(self, update: Update, dtype: torch.dtype, below: tuple[Update, ...]) -> None:
        self.update, self.dtype, self.below = update, dtype, below
        self._gains: tuple[Tensor, Tensor] | None = None

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self.update.rescales and self._gains is None:
            with torch.autocast(output.device.type, enabled=False):
                self._gains = self.update.row_gains(effective_weight(layer, self.below))
        change = self.update.folded(output.device, self.dtype).times(inputs[0].to(self.dtype)).to(output.dtype)
        if self._gains:
            # g − 1 is small, and keeps the precision that g would lose in 16 bits.
            excess, on_change = (self._gains[0] - 1).to(output.dtype), self._gains[1].to(output.dtype)
            change = (change * on_change).addcmul(output, excess)
            if (bias := _linear(layer).bias) is not None:
                change = change - (excess * bias).to(output.dtype)
        return output + change


def _updates_beside(layer: nn.Module) -> tuple[Update, ...]:
    return tuple(vars(layer).get("updates_beside", ()))


def _linear(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)
