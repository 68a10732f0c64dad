"""Camera rigs, and the keys of a `[[data]]` table that choose among their views."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from kinoloom.core.settings import Settings
from kinoloom.core.settings.marks import ChangesStep


class Camera(Settings):
    name: ChangesStep[Annotated[str, Field(min_length=1)]]
    """The camera's name in shard keys and folder names."""
    id: ChangesStep[NonNegativeInt]
    """The view id that the model is given."""
    position: ChangesStep[NonNegativeInt | None] = None
    """The camera's number in shard keys such as `video_0`. By default its id."""
    prefix: ChangesStep[str] = ""
    """The sentence put before its captions when `view_prefixes` is on."""
    caption_key: ChangesStep[str] = ""
    """The shard key of its captions. By default `metas_` and its name."""

    @property
    def number(self) -> int:
        return self.id if self.position is None else self.position


def _driving() -> tuple[Camera, ...]:
    cameras = (
        ("front_wide_120fov", 0, "A car's wide-angle front camera, looking ahead."),
        ("cross_right_120fov", 2, "A car's wide-angle side camera, looking right."),
        ("rear_right_70fov", 4, "A car's rear-quarter camera, looking back and to the right."),
        ("rear_tele_30fov", 5, "A car's telephoto rear camera, looking behind."),
        ("rear_left_70fov", 3, "A car's rear-quarter camera, looking back and to the left."),
        ("cross_left_120fov", 1, "A car's wide-angle side camera, looking left."),
        ("front_tele_30fov", 6, "A car's telephoto front camera, looking ahead."),
    )
    metas = "metas_camera_{}_10s_chunks_qwen2p5_vl_32b".format
    return tuple(
        Camera(name=f"camera_{name}", id=view, position=position, prefix=prefix, caption_key=metas(name))
        for view, (name, position, prefix) in enumerate(cameras)
    )


RIGS = {
    "driving7": _driving(),
    "driving4": tuple(camera for camera in _driving() if camera.id in (0, 1, 3, 5)),
    "robot": (
        Camera(name="head_color", id=0, prefix="A robot's head camera, looking at its workspace."),
        Camera(name="hand_left", id=1, prefix="A robot's left wrist camera, looking along the hand."),
        Camera(name="hand_right", id=2, prefix="A robot's right wrist camera, looking along the hand."),
    ),
}


class RigSettings(Settings):
    rig: ChangesStep[
        Literal["driving7", "driving4", "robot"] | Annotated[tuple[Camera, ...], Field(min_length=1)] | None
    ] = None
    """The cameras that film each clip together: a built-in rig, or a list such as `[{ name = "top", id = 0 }]`."""
    cameras: ChangesStep[Annotated[tuple[str, ...], Field(min_length=1)] | None] = None
    """The cameras to use, in order. By default the whole rig."""
    view_keys: ChangesStep[Literal["name", "position"]] = "name"
    """Whether a wdinfo set names its tars like `video_hand_left` or like `video_1`."""
    caption_camera: ChangesStep[str | None] = None
    """The one camera whose caption is used. The other views get their prefix alone."""
    view_prefixes: ChangesStep[bool | dict[str, str]] = False
    """Put a sentence on the camera before each caption. A table replaces the sentences of the cameras it names."""
    max_skew_seconds: ChangesStep[NonNegativeFloat] = 0.1
    """A clip is rejected if the frames that its views show together could be further apart than this."""

    @property
    def whole_rig(self) -> tuple[Camera, ...]:
        return RIGS[self.rig] if isinstance(self.rig, str) else self.rig or ()

    @property
    def selected(self) -> tuple[Camera, ...]:
        """The cameras in use, in order. None without a rig."""
        by_name = {camera.name: camera for camera in self.whole_rig}
        return tuple(by_name[name] for name in self.cameras or by_name)

    def prefix(self, camera: Camera) -> str:
        if isinstance(self.view_prefixes, dict):
            return self.view_prefixes.get(camera.name, camera.prefix)
        return camera.prefix if self.view_prefixes else ""

    @model_validator(mode="after")
    def _cameras_are_known(self) -> Self:
        rig = self.whole_rig
        if not rig and (self.cameras or self.caption_camera or self.view_prefixes):
            raise ValueError("cameras, caption_camera and view_prefixes need a rig; set `rig`")
        names = [camera.name for camera in rig]
        for what, values in (
            ("rig has the name", names),
            ("rig has the view id", [camera.id for camera in rig]),
            ("rig has the position", [camera.number for camera in rig]),
            ("list of cameras has", self.cameras or ()),
        ):
            if twice := [value for value, times in Counter(values).items() if times > 1]:
                raise ValueError(f"the {what} {twice[0]!r} twice; give each camera its own")
        for name in (*(self.cameras or ()), *(self.view_prefixes if isinstance(self.view_prefixes, dict) else ())):
            if name not in names:
                raise ValueError(f"the rig has no camera {name!r}; choose from {', '.join(names)}")
        if self.caption_camera and self.caption_camera not in (chosen := self.cameras or names):
            raise ValueError(
                f"caption_camera {self.caption_camera!r} is not among the cameras in use; "
                f"choose from {', '.join(chosen)}"
            )
        return self


def views(settings: RigSettings) -> int:
    """How many views each example has."""
    return len(settings.selected) or 1
