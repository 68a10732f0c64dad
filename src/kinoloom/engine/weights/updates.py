"""The arithmetic of adapters: what a LoRA, DoRA, LoKr, LoHa or plain difference does to one weight, [out, in].

An update's factors go by peft's names. A checkpoint stores layer L's as `L.FACTOR`, such as `L.lora_A.weight`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

LORA_A, LORA_B = "lora_A.weight", "lora_B.weight"
LOKR_1, LOKR_2, LOKR_2A, LOKR_2B = "lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b"
LOHA_1A, LOHA_1B, LOHA_2A, LOHA_2B = "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"
DIFFERENCE = "diff"
MAGNITUDE = "lora_magnitude_vector.weight"
"""DoRA as peft trains it, [out]: each row of W + Δ is divided by its own norm, and multiplied by this."""
DORA_SCALE = "dora_scale"
"""DoRA as ComfyUI applies it, [out]: each row of W + Δ is divided by the norm of W's row, and multiplied by this."""


@dataclass(frozen=True)
class Update(ABC):
    """A change Δ to a weight W, where Δ is `scale` times a product of `factors`. A DoRA also rescales each row."""

    factors: Mapping[str, Tensor]
    scale: float = 1.0
    strength: float = 1.0
    """How far the weight moves from W towards the adapted one."""

    name: ClassVar[str]
    lead: ClassVar[str]
    """A factor that every update of this kind has. It begins at zero, and takes the scale where that is folded in."""
    pairs: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The factors that are multiplied as `up @ down`, each as (down, up)."""
    by_row: ClassVar[tuple[str, ...]]
    """The factors whose rows follow the weight's."""

    @abstractmethod
    def product(self) -> Tensor:
        """Δ without its scale."""

    @property
    def rescales(self) -> bool:
        return MAGNITUDE in self.factors or DORA_SCALE in self.factors

    @property
    def method(self) -> str:
        """Its name for people. In lower case, that is the `lora.method` that trains it."""
        return "DoRA" if self.rescales else self.name

    @property
    def rank(self) -> int | None:
        return next((len(self.factors[down]) for down, _ in self.pairs if down in self.factors), None)

    @property
    def multiplier(self) -> float:
        """The factor on the product. A DoRA's strength is no part of it, as it applies after the rescaling."""
        return self.scale if self.rescales else self.scale * self.strength

    def folded(self, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Self:
        """The same update with a multiplier of 1, on a device and in a dtype. A DoRA's row scales stay in float32."""
        factors = {name: each.to(device) for name, each in self.factors.items()}
        if self.multiplier != 1:
            factors[self.lead] = factors[self.lead].float() * self.multiplier
        cast = {name: x.float() if name in (MAGNITUDE, DORA_SCALE) else x.to(dtype) for name, x in factors.items()}
        return replace(self, factors=cast, scale=1.0, strength=self.strength if self.rescales else 1.0)

    def times(self, x: Tensor) -> Tensor:
        """What the product adds to a layer's output for the input `x` [..., in]."""
        return F.linear(x, self.product())

    def over(self, weight: Tensor) -> Tensor:
        """The adapted weight, in float32."""
        weight = weight.float()
        moved = self._added_to(weight)
        return weight.lerp(self._gain(weight, moved)[:, None] * moved, self.strength) if self.rescales else moved

    def row_gains(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """For a DoRA, the (g, h), each [out], with which the adapted weight is g · W + h · Δ."""
        weight = weight.float()
        gain = self.strength * self._gain(weight, self._added_to(weight))
        return gain + (1 - self.strength), gain

    def _added_to(self, weight: Tensor) -> Tensor:
        return weight + self.folded(weight.device).product()

    def _gain(self, weight: Tensor, moved: Tensor) -> Tensor:
        name, divisor = (MAGNITUDE, moved) if MAGNITUDE in self.factors else (DORA_SCALE, weight)
        return self.factors[name].to(weight) / row_norms(divisor)


class LowRank(Update):
    """LoRA: B [out, rank] @ A [rank, in]."""

    name, lead, pairs, by_row = "LoRA", LORA_B, ((LORA_A, LORA_B),), (LORA_B,)

    def product(self) -> Tensor:
        return self.factors[LORA_B] @ self.factors[LORA_A]

    def times(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.factors[LORA_A]), self.factors[LORA_B])

    def _added_to(self, weight: Tensor) -> Tensor:
        return weight.addmm(self.factors[LORA_B].to(weight), self.factors[LORA_A].to(weight), alpha=self.multiplier)


class Kronecker(Update):
    """LoKr: the Kronecker product of a small matrix and a second, which is whole or of low rank."""

    name, lead, pairs, by_row = "LoKr", LOKR_1, ((LOKR_2B, LOKR_2A),), (LOKR_1,)

    def product(self) -> Tensor:
        factors = self.factors
        second = factors[LOKR_2] if LOKR_2 in factors else factors[LOKR_2A] @ factors[LOKR_2B]
        return torch.kron(factors[LOKR_1].contiguous(), second.contiguous())


class Hadamard(Update):
    """LoHa: the element-wise product of two matrices of low rank."""

    name, lead, pairs, by_row = "LoHa", LOHA_2A, ((LOHA_1B, LOHA_1A), (LOHA_2B, LOHA_2A)), (LOHA_1A, LOHA_2A)

    def product(self) -> Tensor:
        first, second = (self.factors[up] @ self.factors[down] for down, up in self.pairs)
        return first * second


class Difference(Update):
    """A tensor of the weight's own shape. Step-distillation files have these for biases and norms."""

    name, lead, by_row = "whole difference", DIFFERENCE, (DIFFERENCE,)

    def product(self) -> Tensor:
        return self.factors[DIFFERENCE]


KINDS: tuple[type[Update], ...] = (LowRank, Kronecker, Hadamard, Difference)
TRAINED_FACTORS = (LORA_A, LORA_B, LOKR_1, LOKR_2, LOKR_2A, LOKR_2B, LOHA_1A, LOHA_1B, LOHA_2A, LOHA_2B)
"""The matrices that an adapter's Δ may be made of."""
FACTORS = (*TRAINED_FACTORS, MAGNITUDE, DORA_SCALE)


def update_of(factors: Mapping[str, Tensor], scale: float = 1.0, strength: float = 1.0) -> Update:
    """The update that some factors make."""
    return next(kind for kind in KINDS if kind.lead in factors)(factors, scale, strength)


def split_factor(name: str) -> tuple[str, str] | None:
    """The layer and the factor in the name of an adapter's tensor. None for a weight of the model's own."""
    return next(((name[: -len(factor) - 1], factor) for factor in FACTORS if name.endswith(f".{factor}")), None)


def row_norms(weight: Tensor) -> Tensor:
    """The norm of each row, in float32. As in ComfyUI an epsilon is added, so that a row of zeros may divide."""
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32) + torch.finfo(torch.float32).eps
