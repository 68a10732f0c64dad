"""The size, length, rate and cameras of the videos that a run makes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from kinoloom.core import rng
from kinoloom.core.errors import InputError
from kinoloom.core.geometry import Size
from kinoloom.data.plan.draws import Draws
from kinoloom.data.plan.examples import draw_example
from kinoloom.data.settings import DataSettings
from kinoloom.data.specs import VideoSpec
from kinoloom.engine.sampling.settings import SampleRequest


@dataclass(frozen=True)
class View:
    """A camera, and how training built its prompt: what `prefix` it had, and whether the caption followed."""

    name: str
    prefix: str = ""
    captioned: bool = True


@dataclass(frozen=True)
class Shape:
    """What is fixed of a video before its prompt and inputs: its (width, height), frames, rate and cameras."""

    size: Size
    frames: int
    fps: Fraction
    view_ids: tuple[int, ...] = (0,)
    opening: int = 5
    """How many frames `extend` is conditioned on."""
    cameras: tuple[View, ...] = ()
    audio: bool = False
    """Whether it has sound, as the run trained on some."""

    @classmethod
    def of(cls, spec: VideoSpec, data: DataSettings) -> "Shape":
        """The shape of a video spec that was drawn from `data`."""
        cameras = tuple(
            View(camera.name, data.prefix(camera), data.caption_camera in (None, camera.name))
            for camera in data.selected
        )
        shape = cls(spec.size, spec.frames, spec.fps, spec.view_ids, cameras=cameras)
        return shape.but(opening=data.context_frames)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Shape":
        size, fps, view_ids = tuple(values["size"]), Fraction(values["fps"]), tuple(values["view_ids"])
        cameras = tuple(View(**camera) for camera in values.get("cameras", ()))
        return cls(size, values["frames"], fps, view_ids, values["opening"], cameras, values.get("audio", False))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"fps": str(self.fps)}

    def but(self, **changes: Any) -> "Shape":
        """A copy with these fields changed, leaving out changes that are None."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def asked_by(self, request: SampleRequest) -> "Shape":
        """A copy with the width, height and frames that a request sets for itself."""
        return self.but(size=(request.width or self.size[0], request.height or self.size[1]), frames=request.frames)

    @property
    def views(self) -> tuple[View, ...]:
        """The cameras, or with no rig, a view named after each id."""
        return self.cameras or tuple(View(str(number)) for number in self.view_ids)

    def captions(self, prompt: str, own: Mapping[str, str]) -> tuple[str, ...]:
        """Each view's prompt, made as in training. `own` has those of the views that differ."""
        names = [view.name for view in self.views]
        if unknown := sorted(own.keys() - names):
            raise InputError(f"The run has no camera {unknown[0]!r}; choose from {', '.join(names)}.")
        texts = ((view.prefix, own.get(view.name, prompt if view.captioned else "")) for view in self.views)
        return tuple(" ".join(filter(None, parts)) for parts in texts)


def largest(shapes: Iterable[Shape]) -> Shape:
    return max(shapes, key=lambda each: math.prod([*each.size, each.frames, len(each.view_ids)]))


def commonest_shape(draws: Draws) -> Shape:
    """The size, length and rate that a run trains on most. Any video comes before stills, however many they are."""
    shares: defaultdict[tuple[Size, int], float] = defaultdict(float)
    subjects = set()
    for pool in draws.plan.pools:
        for shape, count in zip(pool.windows.shapes, np.diff(pool.windows.shape_bounds).tolist(), strict=True):
            shares[shape] += pool.weight * count / len(pool.windows)
            if not draws.sources[pool.source].settings.regularisation:
                subjects.add(shape)
    shape = max(shares, key=lambda each: (each[1] > 1, each in subjects, shares[each]))
    pool = max((pool for pool in draws.plan.pools if shape in pool.windows.shapes), key=lambda pool: pool.weight)
    (window,) = pool.windows.at(pool.windows.shape_bounds[[pool.windows.shapes.index(shape)]])
    spec = draw_example(draws.sources[pool.source], window, pool.task, partial(rng.generator, 0)).spec
    audio = any(source.settings.audio for source in draws.sources)
    source = draws.sources[pool.source]
    usual = Shape.of(spec, source.settings)
    return usual.but(audio=audio, opening=source.geometry.covering_frames(usual.opening))
