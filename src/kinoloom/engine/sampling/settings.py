"""The `[sampling]` and `[validation]` tables, and what a user may ask a model for."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from kinoloom.core.errors import InputError
from kinoloom.core.settings import Count, Location, Settings
from kinoloom.core.settings.marks import KeepsStep, OnlyLocation
from kinoloom.core.tasks import AUDIO, VIDEO, TaskName
from kinoloom.engine.weights.settings import StackedLoras

Table = TypeVar("Table", bound=Settings)

Guidance = NonNegativeFloat | tuple[NonNegativeFloat, NonNegativeFloat]
"""One scale, or [low, high]: one for the expert for low noise, and one for that for high noise."""


def checked(table: type[Table], **values: Any) -> Table:
    """Settings from a command's arguments or a file's row. Those that are None keep their defaults."""
    try:
        return table.parse({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]} is {fault['input']!r}: {fault['msg'].lower()}.") from None


class SamplingSettings(Settings):
    """How videos are generated. The family gives the defaults."""

    steps: KeepsStep[PositiveInt] = 50
    """Steps of the solver."""
    guidance: KeepsStep[Guidance] = 6.0
    """Classifier-free guidance, or [low, high] for two experts. At 1 the negative prompt is not run."""
    audio_guidance: KeepsStep[NonNegativeFloat | None] = None
    """Classifier-free guidance of the sound. By default that of the picture."""
    shift: KeepsStep[PositiveFloat] = 7.0
    """Timestep shift."""
    negative_prompt: KeepsStep[str] = ""
    """What guidance moves away from."""
    loras: OnlyLocation[StackedLoras] = ()
    """Other adapters to stack, in order, each as `"FILE[:STRENGTH][:EXPERT]"` or a table of those keys."""

    @property
    def guided(self) -> bool:
        """Whether any step runs the negative prompt."""
        return self.guidance not in (1, (1, 1)) or self.audio_guidance not in (None, 1)

    def scales_at(self, sigma: float, boundary: float | None) -> dict[str, float]:
        """Each latent stream's guidance at a noise level."""
        video = self.guidance_at(sigma, boundary)
        return {VIDEO: video, AUDIO: video if self.audio_guidance is None else self.audio_guidance}

    def guidance_at(self, sigma: float, boundary: float | None) -> float:
        """The guidance at a noise level. The expert for high noise serves from `boundary` up."""
        if not isinstance(self.guidance, tuple):
            return self.guidance
        low, high = self.guidance
        return high if boundary is None or sigma >= boundary else low

    def check(self, boundary: float | None, table: str = "sampling") -> None:
        if isinstance(self.guidance, tuple) and boundary is None:
            raise InputError(
                f"{table}.guidance is {list(self.guidance)}, one for each of two experts, but this model has no "
                "experts; give one number."
            )


class SampleRequest(Settings):
    """One video to generate. Its inputs decide the task. In their paths, `{view}` stands for each camera's name."""

    prompt: KeepsStep[str] = ""
    """What the video shows, or the edit to make."""
    view_prompts: KeepsStep[dict[str, str]] = Field(default_factory=dict)
    """Prompts for single cameras by name, in place of `prompt`."""
    image: Location | None = None
    """The first frame."""
    key_frames: tuple[Location, ...] = ()
    """Frames to pass through."""
    key_times: KeepsStep[tuple[NonNegativeFloat, ...]] = ()
    """Their times in seconds. By default they are spread from the first frame to the last."""
    references: tuple[Location, ...] = ()
    """Pictures of the subject."""
    source_video: Location | None = None
    """A video to edit."""
    extend: Location | None = None
    """A video to continue from its last frames."""
    audio: Location | None = None
    """A sound to make the picture for."""
    sound_for: Location | None = None
    """A video to make the sound for."""
    controls: dict[str, Location] = Field(default_factory=dict)
    """Control videos by name, such as `edge`."""
    video: Location | None = None
    """A video that the model is not shown as it is: controls are computed from it, and sampling may start from it."""
    computed: KeepsStep[tuple[str, ...]] = ()
    """Controls to compute from `video`, each a kind with an optional preset, such as `edge` or `blur:high`."""
    control_weights: KeepsStep[dict[str, NonNegativeFloat]] = Field(default_factory=dict)
    """The weight of each control by name, by default 1. The name `all` stands for the rest."""
    task: KeepsStep[TaskName | None] = None
    """The task, if it is to be checked against the inputs. Frames that it needs and is not given come from `video`."""
    width: KeepsStep[Count | None] = None
    """This video's own width. Like the keys below, it takes the place of what the other videos share."""
    height: KeepsStep[Count | None] = None
    """Its own height."""
    frames: KeepsStep[Count | None] = None
    """Its own length."""
    seed: KeepsStep[NonNegativeInt | None] = None
    """Its own seed."""
    steps: KeepsStep[PositiveInt | None] = None
    """Its own steps of the solver."""
    guidance: KeepsStep[NonNegativeFloat | None] = None
    """Its own classifier-free guidance."""
    shift: KeepsStep[PositiveFloat | None] = None
    """Its own timestep shift."""
    negative_prompt: KeepsStep[str | None] = None
    """Its own negative prompt."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The keys of `[sampling]` that it sets for itself."""
        return {name: value for name, value in self if name in SamplingSettings.model_fields and value is not None}

    def seed_or(self, usual: int) -> int:
        return usual if self.seed is None else self.seed

    def with_paths(self, change: Callable[[str], str]) -> Self:
        singles = {name: getattr(self, name) for name in ("image", "source_video", "extend", "video", "sound_for")}
        return self.replace(
            **{name: path and change(path) for name, path in singles.items()},
            audio=self.audio and change(self.audio),
            key_frames=tuple(map(change, self.key_frames)),
            references=tuple(map(change, self.references)),
            controls={name: change(path) for name, path in self.controls.items()},
        )


class ValidationSettings(Settings):
    """Videos written to the run's `samples` folder while it trains. What is not set here comes from `[sampling]`."""

    prompts: KeepsStep[tuple[str | SampleRequest, ...]] = ()
    """What to generate: prompts, or tables with a task's inputs such as `{ prompt = "a cat", image = "cat.png" }`."""
    prompts_file: Location | None = None
    """A file of more prompts, one on each line, which may have musubi-tuner's flags; or its TOML or JSON."""
    at_start: KeepsStep[bool] = True
    """Also have a round before the first step, which shows where the run starts."""
    every: KeepsStep[PositiveInt] = 250
    """Steps between rounds. The last step always has one."""
    frames: KeepsStep[PositiveInt | None] = None
    """By default, the length most trained on."""
    size: KeepsStep[tuple[PositiveInt, PositiveInt] | None] = None
    """By default, the size most trained on."""
    steps: KeepsStep[PositiveInt | None] = None
    """Steps of the solver."""
    guidance: KeepsStep[Guidance | None] = None
    """Classifier-free guidance, or [low, high] for two experts."""
    audio_guidance: KeepsStep[NonNegativeFloat | None] = None
    """Classifier-free guidance of the sound."""
    shift: KeepsStep[PositiveFloat | None] = None
    """Timestep shift."""
    loras: OnlyLocation[StackedLoras | None] = None
    """Other adapters to stack, such as one that distils the steps. Training never sees them."""
    seed: KeepsStep[NonNegativeInt] = 0
    """The first prompt's seed. It stays the same from round to round, so that rounds can be compared."""
    ema: KeepsStep[bool] = True
    """Use the averaged weights, where `train.ema` keeps them."""

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompts or self.prompts_file)

    def over(self, sampling: SamplingSettings) -> SamplingSettings:
        shared = SamplingSettings.model_fields
        return sampling.replace(**{name: value for name, value in self if name in shared and value is not None})
