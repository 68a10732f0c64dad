"""The `[lora]` table."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from kinoloom.core.settings import Location, Settings
from kinoloom.core.settings.marks import ChangesStep


class LoraSettings(Settings):
    """Train a low-rank adapter, and leave the model's own weights as they are."""

    rank: ChangesStep[PositiveInt] = 32
    """The adapter's rank."""
    alpha: ChangesStep[PositiveFloat | None] = None
    """The update is scaled by alpha / rank. By default alpha is the rank."""
    plus_ratio: ChangesStep[PositiveFloat] = 1.0
    """LoRA+: the B (up) matrices learn at so many times `train.learning_rate`, such as 4."""
    dropout: ChangesStep[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """Dropout in the adapter."""
    dropout_on: ChangesStep[Literal["input", "hidden"]] = "input"
    """What `dropout` drops: the adapter's input, as in peft, or the values between A and B, as in musubi-tuner."""
    shared: ChangesStep[bool] = False
    """Train one adapter for all of a model's experts, as musubi-tuner does, in place of one for each."""
    targets: ChangesStep[Literal["blocks", "all"] | Annotated[tuple[str, ...], Field(min_length=1)]] = "blocks"
    """The linear layers to adapt: those of the `blocks`, `all`, or a list of name endings such as "attn.to_q"."""
    path: Location | None = None
    """An adapter to start from."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
