"""LTX-2's keys of the `[model]` table."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from kinoloom.core.settings import LocationOrName
from kinoloom.core.settings.marks import ChangesStep, KeepsStep
from kinoloom.families.common.parts import PartSettings


class Ltx2Settings(PartSettings):
    """LTX-2.0, 2.3 or 2.5, in diffusers' layout, in Lightricks' own, or as single files."""

    family: ChangesStep[Literal["ltx2"]]
    """The kind of model."""
    audio_vae: LocationOrName | None = None
    """The VAE of sound, in place of that under `path`: a file, a folder or a Hub id."""
    vocoder: LocationOrName | None = None
    """The vocoder, in place of that under `path`: a file, a folder or a Hub id."""
    connectors: LocationOrName | None = None
    """The small transformers after the language model, in place of those under `path`: a file, a folder or a Hub id."""
    text_projection: LocationOrName | None = None
    """The projection of the language model's states, where a file holds it apart from the connectors."""
    reference_downscale: ChangesStep[Literal[1, 2, 4]] = 1
    """Divide the sides of a source or control video by this, for fewer tokens. Sides are multiples of 32 times it."""
    image_crf: ChangesStep[Annotated[int, Field(ge=0, le=51)] | None] = None
    """Compress a given image with H.264 at this CRF, to look like a frame. By default 33, or 18 for 2.5. 0 is off."""
    key_frame_marker: ChangesStep[bool] = False
    """Add 2.5's learned marker to the first latent frame, as Lightricks' sampling does and its training does not."""
    distilled: KeepsStep[bool | None] = None
    """Sample on the distilled schedule, with no further guidance. By default, if the weights' name says `distilled`."""
    stg: KeepsStep[NonNegativeFloat | None] = None
    """Spatio-temporal guidance, away from a pass that skips some self-attention. 0 is off. By default 1 from 2.3 on."""
    stg_blocks: KeepsStep[Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None] = None
    """The blocks whose self-attention that pass skips, from 0. By default block 28 of 48."""
    modality_guidance: KeepsStep[NonNegativeFloat | None] = None
    """Guidance away from a pass in which picture and sound do not meet. 1 is off. By default 3 from 2.3 on."""
    guidance_rescale: KeepsStep[Annotated[float, Field(ge=0, le=1)] | None] = None
    """How far the guided prediction's spread is brought back to the unguided one's. By default 0.7 from 2.3 on."""
