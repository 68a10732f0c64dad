"""The `[lora]` table, and the other adapters that sampling may stack."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from kinoloom.core.settings import Location, Settings
from kinoloom.core.settings.marks import ChangesStep, FixedForBranches, KeepsStep, OnlyLocation
from kinoloom.families.formats import FormatName

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SUFFIXES = re.compile(rf"(?is)(?P<path>..+?)(?::(?P<strength>{_NUMBER}))?(?::(?P<expert>high|low))?")


class LoraSettings(Settings):
    """Train a low-rank adapter, and leave the model's own weights as they are."""

    method: FixedForBranches[Literal["lora", "dora", "lokr", "loha"]] = "lora"
    """The kind of adapter. DoRA, LoKr and LoHa are exported only for ComfyUI, or merged."""
    rank: FixedForBranches[PositiveInt] = 32
    """The adapter's rank."""
    alpha: ChangesStep[PositiveFloat | None] = None
    """The update is scaled by alpha / rank. By default alpha is the rank."""
    factor: FixedForBranches[Annotated[int, Field(ge=2)] | None] = None
    """LoKr: the side of its small matrix. By default, near the square root of the layer's side, the smallest LoKr."""
    plus_ratio: ChangesStep[PositiveFloat] = 1.0
    """LoRA+: the B (up) matrices learn at so many times `train.learning_rate`, such as 4."""
    dropout: ChangesStep[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """Dropout in the adapter."""
    dropout_on: ChangesStep[Literal["input", "hidden"]] = "input"
    """What `dropout` drops: the adapter's input, as in peft, or the values between A and B, as in musubi-tuner."""
    rank_dropout: ChangesStep[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """The share of each layer's ranks that a sample goes without. The rest are scaled up to make good."""
    module_dropout: ChangesStep[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """The share of the layers whose adapter a sample goes without."""
    max_norm: ChangesStep[PositiveFloat | None] = None
    """After each step, shrink every layer whose update has a Frobenius norm above this, such as 1."""
    dropout_per: ChangesStep[Literal["sample", "token"]] = "sample"
    """A mask for each `sample` is the same on any layout. One for each `token`, as in peft, is not."""
    shared: ChangesStep[bool] = False
    """Train one adapter for all of a model's experts, as musubi-tuner does, in place of one for each."""
    targets: ChangesStep[Literal["blocks", "all"] | Annotated[tuple[str, ...], Field(min_length=1)]] = "blocks"
    """The linear layers to adapt: those of the `blocks`, `all`, or a list of name endings such as "attn.to_q"."""
    path: OnlyLocation[Location | tuple[Location, ...] | None] = None
    """An adapter to start from, or a list of files, such as one for each expert."""
    export: KeepsStep[FormatName | None] = None
    """At each save, also write the adapter for this program to the run's `loras` folder, which is never pruned."""
    export_dtype: KeepsStep[Literal["float32", "bfloat16", "float16"]] = "float32"
    """The dtype of those files."""

    @model_validator(mode="after")
    def _keys_suit_the_method(self) -> Self:
        if self.factor and self.method != "lokr":
            raise ValueError('factor is only for method = "lokr"; set that, or leave it out')
        if self.method in ("lokr", "loha") and (self.drops or self.max_norm or self.plus_ratio != 1):
            raise ValueError(
                f"dropout, max_norm and plus_ratio act on a LoRA's A and B, which {self.method} lacks; leave them out"
            )
        if self.method != "lora" and self.export not in (None, "comfyui"):
            raise ValueError(f'the {self.export} format does not hold a {self.method}; set export = "comfyui"')
        return self

    @property
    def drops(self) -> bool:
        """Whether there is dropout of any kind."""
        return bool(self.dropout or self.rank_dropout or self.module_dropout)

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()


class StackedLora(Settings):
    """An adapter that is applied on top of the model while it samples."""

    path: Location
    """Its file or folder."""
    strength: KeepsStep[float] = 1.0
    """The factor on its update."""
    expert: KeepsStep[Literal["high", "low"] | None] = None
    """The one expert that it goes into. By default, that which its name says, or else both."""


def stacked_keys(text: str) -> dict[str, Any]:
    """The keys of a `StackedLora` that is written `FILE[:STRENGTH][:EXPERT]`. A drive's letter is part of the file."""
    if not (match := _SUFFIXES.fullmatch(text)):
        return {"path": text}
    keys: dict[str, Any] = {key: value for key, value in match.groupdict().items() if value}
    if "strength" in keys:
        keys["strength"] = float(keys["strength"])
    if "expert" in keys:
        keys["expert"] = keys["expert"].lower()
    return keys


StackedLoras = tuple[
    Annotated[
        StackedLora,
        BeforeValidator(
            lambda x: stacked_keys(x) if isinstance(x, str) else x, json_schema_input_type=str | StackedLora
        ),
    ],
    ...,
]
