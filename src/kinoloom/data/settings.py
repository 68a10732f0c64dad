"""The `[[data]]` table."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from kinoloom.data.layouts.settings import LayoutSettings
from kinoloom.data.scene import Fit
from kinoloom.data.shards.settings import ShardSettings
from kinoloom.data.sources.settings import SourceSettings
from kinoloom.tasks import TaskName

WindowMode = Literal["head", "chunk", "slide", "uniform", "full", "random"]


class DataSettings(SourceSettings, ShardSettings, LayoutSettings):
    """One source of clips, and how windows are cut from them. Repeat the table to mix sources."""

    weight: PositiveFloat = 1.0
    """This source's share of the steps, against the other sources."""
    tasks: dict[TaskName, NonNegativeFloat] = Field(default_factory=lambda: {"t2v": 1.0})  # type: ignore[arg-type]
    """The share of this source's steps that each task gets."""

    resolution: tuple[PositiveInt, PositiveInt] | None = None
    """A pixel area, as [width, height]. Each clip goes to the bucket of that area nearest its shape."""
    buckets: bool = True
    """If false, every clip gets exactly `resolution`."""
    upscale: bool = True
    """If false, a clip smaller than `resolution` keeps its size."""
    fit: Fit = "crop"
    """How a clip takes its bucket's shape."""

    frames: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = None
    """Window lengths. A clip gives windows of each length that it can; an image is one frame."""
    fps: PositiveFloat | Literal["source"] | None = None
    """The rate that clips are resampled to, or "source" to keep each clip's own."""
    windows: WindowMode = "chunk"
    """Where windows start."""
    window_stride: PositiveInt = 1
    """Frames between the starts of `slide` windows."""
    window_count: PositiveInt = 1
    """How many `uniform` windows a clip gives of each length."""
    repeats: PositiveInt = 1
    """How often a pass shows each window."""

    key_frames: Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    """The latent frames that `key_frames_to_v` is given, where a row names none. By default [0, -1]."""
    trigger: str = ""
    """A word put before every caption that lacks it."""
    default_caption: str = ""
    """The caption of clips that have none."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of clips kept out of training, for evaluation."""
