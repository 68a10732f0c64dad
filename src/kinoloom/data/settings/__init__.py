"""The `[[data]]` table, which gathers the keys of the modules beside it."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from kinoloom.core.geometry import Fit, Geometry, Resampling
from kinoloom.core.settings import Count, Probability
from kinoloom.core.settings.marks import ChangesStep, FixedForRun
from kinoloom.core.tasks import TASKS, Aligned, Frames, Reference, TaskName
from kinoloom.data.settings.cosmos import LayoutSettings
from kinoloom.data.settings.shards import ShardSettings
from kinoloom.data.settings.sizes import Aspect, SizeTable
from kinoloom.data.settings.source import SourceSettings
from kinoloom.data.settings.windows import MODE_KEYS, WINDOW_MODES, WindowModeName

Offset = Annotated[int, Field(ge=0, le=1_000_000)]
Rate = Annotated[float, Field(ge=0.001, le=1_000_000)]


class DataSettings(SourceSettings, ShardSettings, LayoutSettings):
    """One source of clips, and how windows are cut from them. Repeat the table to mix sources."""

    weight: ChangesStep[NonNegativeFloat | None] = None
    """Its share of the steps, or 0 for none: by default its windows with their repeats, or 1 if another sets one."""
    regularisation: ChangesStep[bool] = False
    """The clips show what the model should go on doing, as regularisation images do. They get no trigger."""
    loss_weight: ChangesStep[PositiveFloat] = 1.0
    """What the loss of this source's samples is multiplied by. For `regularisation`, it is the prior loss weight."""
    tasks: ChangesStep[dict[TaskName, NonNegativeFloat]] = Field(default_factory=lambda: {"t2v": 1.0})  # type: ignore[arg-type]
    """The share of this source's steps that each task gets. By default `{ t2v = 1 }`."""

    resolution: ChangesStep[tuple[Count, Count] | None] = None
    """A pixel area, as [width, height]: a clip gets the bucket nearest its shape. By default the family's."""
    buckets: ChangesStep[bool] = True
    """If false, every clip gets exactly `resolution`."""
    upscale: ChangesStep[bool] = True
    """If false, a clip smaller than `resolution` keeps its size."""
    size_table: ChangesStep[SizeTable | None] = None
    """One of Cosmos's tables of sizes, in place of `resolution`."""
    aspect: ChangesStep[Aspect | None] = None
    """The column of `size_table`. By default the one that the source's path names, or else the nearest to a clip."""
    fit: ChangesStep[Fit] = "crop"
    """How a clip takes its bucket's shape. Padding mirrors the picture, and the loss ignores it."""
    learn_padding: ChangesStep[bool] = False
    """Count the padding in the loss, and mark it for a model that takes a padding mask."""
    resampling: ChangesStep[Resampling] = "area"
    """The filter that scales pictures. `area` enlarges by bicubic, and `area_lanczos` by Lanczos."""
    flip: ChangesStep[bool] = False
    """Mirror half the samples from left to right, with their inputs and masks. The cache holds both forms."""
    audio: ChangesStep[bool] = False
    """Train on the sound too, where a clip has any. By default true for a family that is made for sound."""

    frames: ChangesStep[Annotated[tuple[Count, ...], Field(min_length=1)] | None] = None
    """Window lengths: a clip gives windows of each that fits, and an image one frame. By default the family's."""
    fps: ChangesStep[Rate | Literal["source"] | None] = None
    """The rate that clips are resampled to, or "source" to keep each clip's own. By default the family's."""
    fps_limits: ChangesStep[tuple[Rate, Rate] | None] = None
    """Videos whose own rate is outside [low, high] are left out."""
    frame_stride: ChangesStep[Count] = 1
    """Keep every nth frame, which divides the rate."""
    offset_frames: ChangesStep[tuple[Offset, Offset]] = (0, 0)
    """The frames to skip before a window, drawn from [least, most] as far as the window still fits."""
    windows: ChangesStep[WindowModeName] = "chunk"
    """Where windows start. The `caption` and `section` modes are Cosmos's, and by default keep each clip's rate."""
    section_frames: ChangesStep[Offset] = 256
    """The length of the sections that the `section` modes divide a clip into. With 0 it is one section."""
    min_window_seconds: ChangesStep[NonNegativeFloat] = 4.0
    """The shortest caption window or section that `caption`, `caption_whole` and `section_whole` use."""
    window_stride: ChangesStep[Count] = 1
    """The frames between the starts of `slide` windows."""
    window_count: ChangesStep[Count] = 1
    """How many `uniform` windows a clip gives of each length."""
    repeats: ChangesStep[Count] = 1
    """How often an epoch shows each window."""

    key_frame_indices: ChangesStep[Annotated[tuple[int, ...], Field(min_length=1)] | None] = None
    """The latent frames that `key_frames_to_v` is given, where a row names none. By default [0, -1]."""
    context_frames: ChangesStep[Count | None] = None
    """How many opening frames `extend` is given. By default 5, or the next length that the model takes."""
    caption_styles: ChangesStep[dict[str, NonNegativeFloat] | None] = None
    """The weight of each style of caption, such as `{ long = 7, short = 1 }`. By default the source's own."""
    trigger: ChangesStep[str] = ""
    """A word that takes the place of `[trigger]` in captions, and is put before every caption that lacks it."""
    caption_dropout: ChangesStep[Probability | None] = None
    """How often this source's caption is left out. By default `train.caption_dropout`."""
    dropout_keeps_trigger: ChangesStep[bool] = False
    """A sample whose caption is left out has the trigger as its prompt, and not an empty one."""
    default_caption: ChangesStep[str] = ""
    """The caption of clips that have none."""
    held_out: ChangesStep[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """The share of clips kept out of training, for evaluation."""
    edition: FixedForRun[Literal[1, 2]] = 2
    """The rules by which clips become samples. Runs that the first release began keep 1, and so their draws."""

    @property
    def rests(self) -> bool:
        """Whether the source gets no steps, as in a stage before the one that gives it a weight."""
        return self.weight == 0

    def unread_window_keys(self) -> frozenset[str]:
        """The keys that have no effect under this table's window mode, such as `window_stride` under `chunk`."""
        return MODE_KEYS - WINDOW_MODES[self.windows].keys

    def lengths(self, geometry: Geometry) -> list[int]:
        """The window lengths, shortest first."""
        return sorted(set(self.frames or (geometry.frames,)))

    @property
    def conditions(self) -> list[Frames | Reference | Aligned]:
        """The conditions of every task that has a share of the steps."""
        return [each for task, share in self.tasks.items() if share for each in TASKS[task].conditions]

    def unread_keys(self) -> dict[str, str]:
        """The keys, dotted in a nested table, that training does not read with these tasks, sizes and cameras, and why.

        The source's format and window mode each name their own.
        """
        frames = [each for each in self.conditions if isinstance(each, Frames)]
        needs = [
            ("context_frames", any(each.length > 1 for each in frames), "without the task extend"),
            ("key_frame_indices", any(len(each.at) > 1 for each in frames), "without the task key_frames_to_v"),
            ("controls control", Aligned("control") in self.conditions, "without the task control"),
            ("control.edge", "edge" in self.controls, 'without "edge" in `controls`'),
            ("control.blur", "blur" in self.controls, 'without "blur" in `controls`'),
            ("control.seg", "seg" in self.controls, 'without "seg" in `controls`'),
            ("learn_padding", self.fit == "pad", 'without fit = "pad"'),
            ("trigger", not self.regularisation, "with regularisation = true"),
            ("dropout_keeps_trigger", self.trigger and not self.regularisation, "without a `trigger`"),
            ("upscale", self.buckets, "with buckets = false"),
            ("resolution buckets upscale", not self.size_table, "beside `size_table`"),
            ("view_keys max_skew_seconds", self.rig, "without a `rig`"),
            ("embeddings", False, "in training, which encodes its own"),
        ]
        return {key: cause for keys, is_read, cause in needs if not is_read for key in keys.split()}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for name, bounds in (("offset_frames", self.offset_frames), ("fps_limits", self.fps_limits)):
            if bounds and bounds[0] > bounds[1]:
                raise ValueError(f"{name} is {list(bounds)}, a reversed range; put the lower bound first")
        if not any(self.tasks.values()):
            raise ValueError("tasks gives no task a weight above 0; give one, such as t2v = 1")
        if self.flip and self.rig:
            raise ValueError("flip would show a rig's left cameras what its right ones see; leave it out")
        if self.aspect and not self.size_table:
            raise ValueError("aspect picks a column of a size table; set size_table too")
        if self.controls and "control" not in self.tasks:
            raise ValueError("controls serve the control task alone; add it, as in tasks = { control = 1 }")
        return self
