"""A run's adapters as the one update for each layer that a file can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kinoloom.core.errors import InputError
from kinoloom.engine.weights.deltas import WeightDelta
from kinoloom.engine.weights.updates import DORA_SCALE, LORA_A, LORA_B, MAGNITUDE, LowRank, Update, row_norms
from kinoloom.families.base import Family


@dataclass(frozen=True)
class Adapters:
    """The adapters to export, lowest first. `below` is what they were trained over, and is not exported."""

    family: Family
    deltas: Sequence[WeightDelta]
    below: Sequence[WeightDelta] = ()

    @cached_property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for delta in self.deltas for layer in delta.layers))

    @cached_property
    def rescaled(self) -> list[str]:
        """The layers that have a DoRA."""
        keys = [(layer, f"{layer}.{name}") for layer in self.layers for name in (MAGNITUDE, DORA_SCALE)]
        return [layer for layer, key in keys if any(key in delta.tensors for delta in self.deltas)]

    def trained(self, layer: str) -> list[Update]:
        return [delta.update(layer) for delta in self.deltas if delta.adapts(layer)]

    def weight(self, layer: str) -> Tensor:
        """The weight that a layer's adapters apply to. Only a DoRA needs it."""
        name = f"{layer}.weight"
        if name not in self._base:
            raise InputError(
                f"The DoRA of {layer} needs that expert's weights; add model.load_other_expert=true, or --alone."
            )
        weight = self._base[name]
        for delta in self.below:
            weight = delta.over(name, weight)
        return weight.float()

    def exported(self, layer: str) -> Update:
        """A layer's updates as one, in float32, with the last adapter's scale. LoRAs are joined, so their ranks add up.

        A layer that has none gets a DoRA that changes nothing, to fill its place in a fused layer.
        """
        scale, updates = self.deltas[-1].scale * self.deltas[-1].strength or 1.0, self.trained(layer)
        if not updates:
            weight = self.weight(layer)
            factors = {LORA_A: weight[:0], LORA_B: weight[:, :0], DORA_SCALE: row_norms(weight)}
            return LowRank({name: each.clone() for name, each in factors.items()}, scale)
        if len(updates) > 1 and {each.method for each in updates} != {LowRank.name}:
            raise InputError(
                f"{layer} has a {updates[-1].method} that was trained over an earlier run's {updates[-2].method}, and "
                "only LoRAs can be joined in one file. Add --merge; or add --alone, and load the earlier adapter first."
            )
        first, *others = (replace(self._for_comfyui(layer, each), scale=each.scale / scale) for each in updates)
        factors = dict(first.folded().factors)
        for other in (each.folded().factors for each in others):
            factors[LORA_A] = torch.cat([factors[LORA_A], other[LORA_A]])
            factors[LORA_B] = torch.cat([factors[LORA_B], other[LORA_B]], dim=1)
        return type(first)(factors, scale)

    def _for_comfyui(self, layer: str, update: Update) -> Update:
        """A DoRA at its strength, g · W + h · Δ, as ComfyUI's: dora_scale / ‖W‖ · (W + h / g · Δ)."""
        if not update.rescales:
            return update
        weight = self.weight(layer)
        on_weight, on_change = update.row_gains(weight)
        factors = {name: each for name, each in update.factors.items() if name != MAGNITUDE}
        factors[update.lead] = factors[update.lead] * (on_change / on_weight)[:, None]
        return type(update)(factors | {DORA_SCALE: on_weight * row_norms(weight)}, update.scale)

    @cached_property
    def _base(self) -> dict[str, Tensor]:
        """The base weights, as views of their mapped files."""
        return dict(self.family.weights())
