"""The `[sampling]` and `[validation]` tables, and what a user may ask a model for."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kinoloom.settings import Location, Settings
from kinoloom.tasks import TaskName


class SamplingSettings(Settings):
    """How videos are generated. The family gives the defaults."""

    steps: PositiveInt = 50
    """Steps of the solver."""
    guidance: NonNegativeFloat = 6.0
    """Classifier-free guidance. At 1 the negative prompt is not run."""
    shift: PositiveFloat = 7.0
    """Timestep shift."""
    negative_prompt: str = ""
    """What guidance moves away from."""


class Request(Settings):
    """One video to generate. Its inputs decide the task."""

    prompt: str = ""
    """What the video shows, or the edit to make."""
    image: Location | None = None
    """The first frame."""
    key_frames: tuple[Location, ...] = ()
    """Frames to pass through."""
    key_times: tuple[NonNegativeFloat, ...] = ()
    """Their times in seconds. By default they are spread from the first frame to the last."""
    references: tuple[Location, ...] = ()
    """Pictures of the subject."""
    source_video: Location | None = None
    """A video to edit."""
    extend: Location | None = None
    """A video to continue from its last frames."""
    controls: dict[str, Location] = Field(default_factory=dict)
    """Control videos by name, such as `edge`."""
    task: TaskName | None = None
    """The task, if it is to be checked against the inputs."""


class ValidationSettings(Settings):
    """Videos written to the run's `samples` folder while it trains. What is not set here comes from `[sampling]`."""

    prompts: tuple[str | Request, ...] = ()
    """What to generate: prompts, or tables with a task's inputs such as `{ prompt = "a cat", image = "cat.png" }`."""
    every: PositiveInt = 250
    """Steps between rounds. The last step always has one."""
    frames: PositiveInt | None = None
    """By default, the length most trained on."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """By default, the size most trained on."""
    steps: PositiveInt | None = None
    """Steps of the solver."""
    guidance: NonNegativeFloat | None = None
    """Classifier-free guidance."""
    shift: PositiveFloat | None = None
    """Timestep shift."""
    seed: NonNegativeInt = 0
    """The first prompt's seed. It stays the same from round to round, so that rounds can be compared."""
    ema: bool = True
    """Use the averaged weights, where `train.ema` keeps them."""

    def over(self, sampling: SamplingSettings) -> SamplingSettings:
        return sampling.replace(**{k: v for k, v in self.plain().items() if k in SamplingSettings.model_fields})
