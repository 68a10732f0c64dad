"""From the members of one sample in a shard to a clip.

Members are keyed by WebDataset field: `mp4`, `txt` or `source.mp4` in a plain tar, and `video.mp4` or `metas.json`
in a set with one tar for each key.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.data.formats.cosmos import captions
from kinoloom.data.formats.cosmos.keys import CAPTIONS, SKIP, Use, key_of, keys_of
from kinoloom.data.formats.cosmos.packed import unpack
from kinoloom.data.index.captions import read_caption
from kinoloom.data.index.clip import AUDIO, TARGET, Caption, Clip, Stream
from kinoloom.data.settings import DataSettings
from kinoloom.data.settings.cosmos import LayoutSettings
from kinoloom.io.media import AUDIO_SUFFIXES, MEDIA_SUFFIXES

Read = Callable[[Stream], bytes]

MEDIA = {suffix[1:] for suffix in MEDIA_SUFFIXES - {".ogg"}}
"""The fields that hold a video or an image. In a shard, `ogg` is the sound that goes with one."""
SOUND = {suffix[1:] for suffix in (*AUDIO_SUFFIXES, ".ogg")}

MEMBER_KEYS = ("caption_type", "embeddings", "rig", "cameras", "view_keys", "caption_camera", "controls", "control")
"""The `[[data]]` keys that decide what each member is for."""

_VERSION = 1


def identity(settings: DataSettings) -> list[Any]:
    """The effect of `MEMBER_KEYS` and `encoding` on `to_clip`, in the form that names index files."""
    keys = keys_of(settings)
    uses = {key: list(vars(use).values()) for key, use in keys.uses.items()}
    cameras = [[camera.name, camera.number] for camera in settings.selected]
    usual = [_VERSION, settings.caption_type, settings.caption_camera, cameras, list(keys.needed.values()), uses]
    return [*usual, settings.encoding] if settings.encoding else usual


def to_clip(sample_id: str, members: dict[str, Stream], read: Read, settings: LayoutSettings) -> Clip:
    """The sample as a clip, or as a rejection. Only text is read."""
    try:
        document = captions.parse(read(members["json"]), f"{sample_id}.json") if "json" in members else None
        if isinstance(document, dict) and "kinoloom" in document:
            clip = unpack(sample_id, document, members, [camera.name for camera in settings.selected])
        else:
            clip = _assemble(sample_id, members, document, read, settings)
        if not clip.having(TARGET):
            raise UnusableError("missing member", f"{sample_id} has no video or image; add one, or remove the sample.")
    except UnusableError as error:
        return Clip(sample_id, tuple(members.values())[:1], fault=error.kind, reason=error.message)
    return clip


def _assemble(item: str, members: dict[str, Stream], document: Any, read: Read, settings: LayoutSettings) -> Clip:
    """The clip of a sample that `kinoloom pack` did not write, with each member's role told from its key."""
    keys = keys_of(settings)
    found: dict[Use, list[Stream]] = {use: [] for use in keys.needed}  # so that views come in the recipe's order
    for field, stream in members.items():
        key = key_of(field)
        if key == SKIP and read(stream).strip() == b"1":
            raise _skipped(item)
        use = Use(TARGET) if field.lower() in MEDIA and not settings.rig else keys.uses.get(key)
        if field.lower() in SOUND or (key == AUDIO and field.lower().rpartition(".")[2] in SOUND):
            use = Use(AUDIO)
        if key == "metas" and settings.rig:  # one list for all cameras
            for shared in (each for each in keys.needed if each.role == CAPTIONS):
                found[shared].append(stream)
        elif use:
            found.setdefault(use, []).append(stream)

    # A sample with a bare `mp4` or `jpg` is plain WebDataset, where captions are optional.
    keyed = not any(field.lower() in MEDIA for field in members)
    for use, key in keys.needed.items():
        optional = use.role == CAPTIONS and (not keyed or "txt" in members or document is not None)
        if not found[use] and not optional:
            what = "video or image" if use == Use(TARGET) else f"{key} member"
            raise UnusableError("missing member", f"{item} has no {what}; add it, or remove the sample.")

    streams = tuple(
        replace(stream, **vars(use))
        for use, held in found.items()
        if use.role != CAPTIONS
        for stream in (held if use.role == "reference" else held[:1])
    )
    metas = {use.view: held[0] for use, held in found.items() if use.role == CAPTIONS and held}
    parsed = {each: captions.parse(read(each), f"The metas member of {item}") for each in dict.fromkeys(metas.values())}
    documents = {view: parsed[stream] for view, stream in metas.items()}
    if any(isinstance(each, dict) and each.get(SKIP) in (1, "1") for each in (document, *parsed.values())):
        raise _skipped(item)
    if documents or (captions.has_windows(document) and not settings.rig):
        return Clip(item, streams, _cosmos_captions(item, documents or {"": document}, settings))
    written = read_caption(read(members["txt"]), f"{item}.txt") if "txt" in members else ()
    return Clip(item, streams, written or captions.of_whole_clip(document))


def _cosmos_captions(item: str, documents: dict[str, Any], settings: LayoutSettings) -> tuple[Caption, ...]:
    if settings.of_images:
        return captions.of_image(next(iter(documents.values())), settings.caption_type, item)
    if not settings.rig:
        return captions.of_video(documents[""], settings.caption_type, item)
    by_view = {}
    for camera in (each for each in settings.selected if each.name in documents):
        metas = documents[camera.name]
        if isinstance(metas, list) and camera.number >= len(metas):
            raise UnusableError("no caption", f"The metas of {item} have no entry for {camera.name}; add one.")
        by_view[camera.name] = metas[camera.number] if isinstance(metas, list) else metas
    return captions.of_rig(by_view, settings.caption_type, item)


def _skipped(item: str) -> UnusableError:
    return UnusableError("marked to skip", f"{item} has {SKIP} set to 1; clear it to use the sample.")
