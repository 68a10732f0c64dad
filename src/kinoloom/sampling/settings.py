"""The `[sampling]` table."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from kinoloom.settings import Settings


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
