"""The role of each member of a shard, told from its key."""

from dataclasses import dataclass
from functools import lru_cache

from kinoloom.data.index.clip import CONTROL, EMBEDDING, RLE, TARGET
from kinoloom.data.settings.controls import COMPUTED
from kinoloom.data.settings.cosmos import CaptionType, LayoutSettings
from kinoloom.data.settings.rigs import Camera

CAPTIONS = "captions"
"""The role of a member that is read for its captions, and kept as no stream."""
SKIP = "keys_to_skip"
"""The key of a member, or in its JSON, that marks a sample to be left out."""

_CONTROL_KEYS = {
    "depth": "depth_pervideo_video_depth_anything",
    "seg": "segmentation_sam2_color_video_v2",
    "hdmap": "hdmap_bbox",
}
_OBJECTS_KEY = "segmentation_sam2"
_CONDITIONS = ("source", "mask", "reference", "first_frame")


@dataclass(frozen=True)
class Use:
    """What a member is used as: a stream's role, name and camera, or `CAPTIONS`."""

    role: str
    name: str = ""
    view: str = ""


@dataclass(frozen=True)
class MemberKeys:
    """The member keys that one `[[data]]` table needs, uses and skips."""

    needed: dict[Use, str]
    """The members that every sample of a wdinfo set must have, and the usual key of each."""
    uses: dict[str, Use]
    """Every key that has a use."""
    unwanted: frozenset[str]
    """Keys that are known, and not asked for."""

    @property
    def usual(self) -> list[str]:
        """The keys of the tars to read in a wdinfo set."""
        return list(dict.fromkeys(self.needed.values()))

    @property
    def known(self) -> set[str]:
        return {*self.uses, *self.unwanted, "metas", SKIP}

    def wanted(self, field: str) -> bool:
        """Whether a member, or a whole tar of one key, may be needed."""
        return key_of(field) not in self.unwanted


def key_of(field: str) -> str:
    """A field's key: `source` for `source.mp4`."""
    return field.lower().replace("/", "_").partition(".")[0]


def keys_of(settings: LayoutSettings) -> MemberKeys:
    return _keys(
        settings.selected,
        settings.whole_rig,
        settings.view_keys == "position",
        settings.caption_camera,
        settings.controls,
        settings.stored_controls,
        settings.needs_objects,
        settings.caption_type if settings.of_images else None,
        settings.embeddings,
    )


@lru_cache(16)
def _keys(
    selected: tuple[Camera, ...],
    rig: tuple[Camera, ...],
    by_position: bool,
    caption_camera: str | None,
    controls: tuple[str, ...],
    stored: tuple[str, ...],
    objects: bool,
    images: CaptionType | None,
    embeddings: str | None,
) -> MemberKeys:
    names = dict.fromkeys((*controls, *_CONTROL_KEYS, *COMPUTED))
    spellings: dict[Use, list[str]] = {}
    for camera in rig:
        spellings |= _of_camera(camera, list(names), stored, by_position)
    if not rig:
        spellings[Use(TARGET)] = ["images", "video"] if images else ["video", "images", "image"]
        spellings[Use(CAPTIONS)] = [f"captions_{images}"] if images else ["metas"]
        spellings[Use(RLE)] = [_OBJECTS_KEY]
        spellings |= {Use(CONTROL, name): [_CONTROL_KEYS.get(name, name), name] for name in names}
        spellings |= {Use(role): [role] for role in _CONDITIONS}
    text_keys = {
        name: f"{prefix}embeddings_captions_{images}" if images else name
        for name, prefix in (("t5_xxl", ""), ("umt5_xxl", "umT5_"))
    }

    views = [camera.name for camera in selected] or [""]
    # The first camera's captions give the windows for all.
    captioned = dict.fromkeys((views[0], caption_camera) if caption_camera else views)
    needed = [Use(TARGET, view=view) for view in views] + [Use(CAPTIONS, view=view) for view in captioned]
    needed += [Use(CONTROL, name, view) for name in stored for view in views]
    needed += [Use(RLE, view=view) for view in views if objects]
    if embeddings:
        spellings[Use(EMBEDDING)] = [text_keys[embeddings]]
        needed.append(Use(EMBEDDING))
    optional = [Use(CONTROL, name, view) for name in controls or names for view in views]
    optional += [Use(role) for role in _CONDITIONS if not rig]

    uses = {key.lower(): use for use in needed + optional for key in spellings[use]}
    known = {key.lower() for keys in (*spellings.values(), text_keys.values()) for key in keys}
    return MemberKeys({use: spellings[use][0] for use in needed}, uses, frozenset(known - uses.keys()))


def _of_camera(camera: Camera, names: list[str], stored: tuple[str, ...], by_position: bool) -> dict[Use, list[str]]:
    """The keys that each of a camera's members may have, by name or by position, with the chosen style first."""
    view, order = camera.name, -1 if by_position else 1
    labels = [view, str(camera.number)][::order]
    spellings = {
        Use(TARGET, view=view): [f"video_{label}" for label in labels],
        Use(CAPTIONS, view=view): [camera.caption_key or f"metas_{view}", "metas"][::order],
        Use(RLE, view=view): [f"{_OBJECTS_KEY}_{label}" for label in labels],
    }
    for name in names:
        named = [f"control_{view}"] * (stored == (name,)) + [f"{name}_{view}"]
        numbered = [f"world_scenario_{camera.number}"] * (name == "hdmap") + [f"{name}_{camera.number}"]
        spellings[Use(CONTROL, name, view)] = numbered + named if by_position else named + numbered
    # Such a key does not say which control it holds, so it serves only a recipe that asks for one.
    spellings[Use(CONTROL, view=view)] = [f"control_{view}"]
    return spellings
