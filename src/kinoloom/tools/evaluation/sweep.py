"""A sweep: every item under every combination of some settings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from kinoloom.core.files import digest
from kinoloom.core.settings import Settings
from kinoloom.data.specs import Example, FrameSlice
from kinoloom.engine.sampling.chunks import Chunks
from kinoloom.engine.sampling.requests import start_of, steer
from kinoloom.engine.sampling.settings import Guidance, SampleRequest
from kinoloom.tools.evaluation.examples import identity


class Sweep(Settings):
    """The values of each setting. A control or a weight of None is the item's own."""

    step: tuple[NonNegativeInt, ...]
    guidance: tuple[Guidance, ...]
    strength: tuple[float, ...] = (1.0,)
    control: tuple[str | None, ...] = (None,)
    """Each is one control or several joined by `+`, such as `edge:high+depth`."""
    control_weight: tuple[NonNegativeFloat | None, ...] = (None,)
    sigma_max: tuple[Annotated[float, Field(gt=0, le=1)], ...] = (1.0,)
    seed: tuple[NonNegativeInt, ...] = (0,)

    def points(self) -> Iterator[dict[str, Any]]:
        """Each combination, without the settings that are None."""
        axes = {name: dict.fromkeys(values) for name, values in self}
        for values in product(*axes.values()):
            yield {name: value for name, value in zip(axes, values, strict=True) if value is not None}


@dataclass(frozen=True)
class SweepCell:
    """One video of a sweep."""

    item: str
    number: int
    """The item's index in its whole set. It is added to the seed, as `sample` adds a prompt's."""
    example: Example
    start: tuple[FrameSlice, ...]
    settings: dict[str, Any]
    chunks: Chunks | None
    context: str
    """A digest of all else that decides the video, such as the weights."""
    request: SampleRequest
    """What the item asks for, of which its own seed and sampling settings count here."""

    @classmethod
    def of(
        cls,
        item: str,
        number: int,
        example: Example,
        settings: dict[str, Any],
        chunks: Chunks | None,
        context: str,
        request: SampleRequest,
    ) -> "SweepCell":
        """Raises `InputError` if the item lacks what the settings need."""
        control, weight = settings.get("control"), settings.get("control_weight")
        if control or weight is not None:
            example = steer(example, control.split("+") if control else (), {} if weight is None else {"all": weight})
        return cls(item, number, example, start_of(example, settings["sigma_max"]), settings, chunks, context, request)

    @property
    def name(self) -> str:
        """The cell's name, from its own settings alone. `strength` and `sigma_max` are left out where they are 1."""
        values = {name: value for name, value in self.settings.items() if name != "step"}
        shown = [
            f"{name}-{_text(value)}"
            for name, value in values.items()
            if value != 1 or name not in ("strength", "sigma_max")
        ]
        safe = re.sub(r"[^\w.+-]", "-", "_".join(shown), flags=re.ASCII)[:160]
        return f"step-{self.settings['step']:08d}/{self.number:04d}_{safe}"

    @cached_property
    def inputs(self) -> str:
        """A digest of the cell's example, which names the input files that it shares with other cells."""
        return digest(identity(self.example))[:10]

    @cached_property
    def file(self) -> str:
        """Where its video goes. The name covers all that decides the content, so a file that exists is up to date."""
        chunks = self.chunks and (self.chunks.frames, self.chunks.overlap)
        own = (
            [self.request.seed, self.request.sampling] if self.request.seed is not None or self.request.sampling else []
        )
        return f"{self.name}_{digest(self.context, self.settings, self.inputs, chunks, *own)[:10]}.mp4"


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(_text, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
