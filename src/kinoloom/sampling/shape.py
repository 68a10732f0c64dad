"""The size, length, rate and cameras of the videos that a run makes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

from kinoloom.data.scene import Scene
from kinoloom.data.settings import DataSettings
from kinoloom.errors import InputError
from kinoloom.geometry import Size


@dataclass(frozen=True)
class View:
    """A camera, and how training made its prompt."""

    name: str
    prefix: str = ""
    captioned: bool = True


@dataclass(frozen=True)
class Shape:
    size: Size
    frames: int
    fps: Fraction
    view_ids: tuple[int, ...] = (0,)
    opening: int = 5
    """The frames that `extend` is given."""
    cameras: tuple[View, ...] = ()

    @classmethod
    def of(cls, scene: Scene, data: DataSettings) -> "Shape":
        """The shape of a scene that was drawn from `data`."""
        cameras = tuple(
            View(camera.name, data.prefix(camera), data.caption_camera in (None, camera.name))
            for camera in data.selected
        )
        return cls(scene.size, scene.frames, scene.fps, scene.view_ids, cameras=cameras).but(
            opening=data.context_frames
        )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Shape":
        size, fps, view_ids = tuple(values["size"]), Fraction(values["fps"]), tuple(values["view_ids"])
        cameras = tuple(View(**camera) for camera in values.get("cameras", ()))
        return cls(size, values["frames"], fps, view_ids, values["opening"], cameras)

    def plain(self) -> dict[str, Any]:
        return asdict(self) | {"fps": str(self.fps)}

    def but(self, **changes: Any) -> "Shape":
        """With those of the changes that are not None."""
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    @property
    def views(self) -> tuple[View, ...]:
        """With no rig, a view is named by its id."""
        return self.cameras or tuple(View(str(number)) for number in self.view_ids)

    def captions(self, prompt: str, own: Mapping[str, str]) -> tuple[str, ...]:
        """Each view's prompt, made as in training. `own` has those of the views that differ."""
        names = [view.name for view in self.views]
        if unknown := sorted(own.keys() - names):
            raise InputError(f"The run has no camera {unknown[0]!r}; choose from {', '.join(names)}.")
        texts = ((view.prefix, own.get(view.name, prompt if view.captioned else "")) for view in self.views)
        return tuple(" ".join(filter(None, parts)) for parts in texts)
