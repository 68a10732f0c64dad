"""The keys of a `[[data]]` table for the `control` task."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from kinoloom.core.settings import Probability, Settings
from kinoloom.core.settings.marks import ChangesStep

Preset = Literal["none", "very_low", "low", "medium", "high", "very_high"]

COMPUTED = ("edge", "blur", "inpaint")
"""Controls that are made from the target, unless a clip stores one of the same name."""

COSMOS_NAMES = {"blur": "vis", "hdmap": "hdmap_bbox"}
"""What Cosmos calls the controls that we name otherwise."""


class ControlOptions(Settings):
    """The `[data.control]` table."""

    edge: ChangesStep[Preset | Literal["random"] | tuple[NonNegativeInt, NonNegativeInt]] = "random"
    """The thresholds of `edge`: a preset, [low, high], or drawn for each example."""
    blur: ChangesStep[Preset | Literal["random"]] = "random"
    """The strength of `blur`: a preset, or drawn for each example."""
    seg: ChangesStep[Literal["video", "rle"]] = "video"
    """Whether `seg` is a stored video, or is painted from run-length coded objects."""
    active: ChangesStep[Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] | None] = None
    """The weights of giving an example one of its controls, two, and so on. By default it gets them all."""
    mask_probability: ChangesStep[Probability] = 0.0
    """How often a control is confined to one object that covers a fifth of the picture or more."""
    image_context: ChangesStep[bool] = False
    """Add a frame from elsewhere in the clip, as a reference for its look."""
    hold_last_frame: ChangesStep[bool] = False
    """Extend a stored control that is shorter than its target, rather than leave the clip out. On for musubi-tuner."""

    @model_validator(mode="after")
    def _thresholds_rise(self) -> Self:
        if isinstance(self.edge, tuple) and self.edge[0] > self.edge[1]:
            raise ValueError(f"edge is {list(self.edge)}, a reversed range; put the lower threshold first")
        return self


class ControlSettings(Settings):
    controls: ChangesStep[tuple[Annotated[str, Field(min_length=1)], ...]] = ()
    """The controls to use: `edge`, `blur`, `inpaint`, or stored ones such as `depth`. By default all stored ones."""
    control: ChangesStep[ControlOptions] = Field(default_factory=ControlOptions)
    """How the controls are made and drawn."""

    @property
    def stored_controls(self) -> tuple[str, ...]:
        """The controls that every clip must hold as videos."""
        made = (*COMPUTED, "seg") if self.control.seg == "rle" else COMPUTED
        return tuple(name for name in self.controls if name not in made)

    @property
    def needs_objects(self) -> bool:
        """Whether every clip must hold run-length coded objects."""
        painted = "seg" in self.controls and self.control.seg == "rle"
        return painted or "inpaint" in self.controls or self.control.mask_probability > 0

    @model_validator(mode="after")
    def _controls_agree(self) -> Self:
        if len(set(self.controls)) < len(self.controls):
            raise ValueError(f"controls names one twice in {list(self.controls)}; name each once")
        for ours, theirs in COSMOS_NAMES.items():
            if theirs in self.controls:
                raise ValueError(f"the control that Cosmos calls {theirs!r} is {ours!r} here; use that name")
        if self.control.active and not any(self.control.active[: len(self.controls) or None]):
            raise ValueError("control.active gives no weight to any number of controls that there are; raise one")
        return self
