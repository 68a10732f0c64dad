"""Wan's keys of the `[model]` table."""

from typing import Annotated, Literal

from pydantic import Field

from kinoloom.core.settings import LocationOrName
from kinoloom.core.settings.marks import ChangesStep, FixedForBranches
from kinoloom.families.common.parts import PartSettings


class WanSettings(PartSettings):
    """Wan 2.1 or 2.2, in diffusers' layout, in Wan's own, or as single files."""

    family: ChangesStep[Literal["wan"]]
    """The kind of model."""
    transformer_2: LocationOrName | None = None
    """Wan 2.2's low-noise expert, in place of that under `path`: a file, a folder or a Hub id."""
    image_encoder: LocationOrName | None = None
    """Wan 2.1's CLIP, in place of that under `path`: a file, a folder or a Hub id."""
    trains: FixedForBranches[Literal["both", "high", "low"]] = "both"
    """Which of Wan 2.2's experts learns. One alone sees only its own range of noise."""
    load_other_expert: ChangesStep[bool] = True
    """Keep the expert that does not learn, for samples. Without it the other serves at every noise level."""
    expert_boundary: ChangesStep[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """The noise level at which the experts change over. By default the checkpoint's."""
