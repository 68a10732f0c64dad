"""Matching a manifest's column names to their meanings, such as `video_path` to `video`."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kinoloom.core.errors import UnusableError
from kinoloom.data.settings.source import Column

# A name before a bar wins over those after it. Two between the same bars are a tie, which the user must settle.
_NAMES = {
    "video": "video | video_path video_file video_file_name | video_url",
    "image": "image | image_path image_path_0 image_file image_file_name img_path | image_url",
    "file": "file_name | path file file_path media media_path clip_path | clip | url",
    "caption": "caption | captions | text prompt | description",
    "caption_weights": "caption_weights",
    "id": "id | clip_id",
    "start": "start | start_time start_seconds start_sec",
    "end": "end | end_time end_seconds end_sec",
    "timestamps": "timestamps timestamp",
    "start_frame": "start_frame | frame_start",
    "end_frame": "end_frame | frame_end",
    "source_video": "source_video | source_video_path source_video_file_name",
    "references": "references | reference reference_images reference_image ref_images reference_file_names",
    "first_frame": "first_frame | first_frame_path first_frame_file_name",
    "key_frames": "key_frames",
    "control": "control | control_path control_video control_file_name",
    "controls": "controls",
    **{name: name for name in ("rejected", "crop", "scores", "split_group", "duplicate_of")},
    "mask": "mask | mask_path loss_mask mask_file_name",
    "audio": "audio_path | audio_file | audio_file_name | audio_url | audio",
}
_NUMBERED_CONTROL = re.compile(r"controlpath(\d{1,4})")  # as musubi-tuner writes them


@lru_cache(1024)
def _bare(name: str) -> str:
    """A name without case or separators, so that `Video Path`, `videoPath` and `video_path` are one."""
    return re.sub(r"[\W_]", "", name.casefold())


_MEANINGS = {
    _bare(name): (meaning, rank)
    for meaning, ranks in _NAMES.items()
    for rank, names in enumerate(ranks.split("|"))
    for name in names.split()
}


class Columns:
    """The meanings of a manifest's columns, from their usual names and from the user's `columns`."""

    def __init__(self, mapping: Mapping[Column, str]) -> None:
        self._mapping = mapping
        # Once the user names the target's column, no other may stand in for it.
        taken = {*mapping, *(("video", "image", "file") if {"video", "image"} & {*mapping} else ())}
        self._meanings = {name: each for name, each in _MEANINGS.items() if each[0] not in taken}
        self._meanings |= {_bare(name): (meaning, 0) for meaning, name in mapping.items() if name}
        self._chosen: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def known(self, name: str) -> bool:
        return _bare(name) in self._meanings or bool(_NUMBERED_CONTROL.fullmatch(_bare(name)))

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row's values by their meaning. A column that is there but empty gives None."""
        names = tuple(row)
        if names not in self._chosen:
            self._chosen[names] = self._choose(names)
        values = {meaning: _only(row, meaning, among) for meaning, among in self._chosen[names].items()}
        if numbered := sorted(meaning for meaning in values if meaning.isdigit() and values[meaning]):
            values["control"] = [values[meaning] for meaning in numbered]
        return values

    @property
    def seen(self) -> list[str]:
        """The names in all the rows read so far."""
        return list(dict.fromkeys(name for names in self._chosen for name in names))

    def found(self, *meanings: str) -> bool:
        return any(meaning in chosen for chosen in self._chosen.values() for meaning in meanings)

    def unmatched(self) -> list[str]:
        """Names in the user's mapping that no row has had."""
        return [name for meaning, name in self._mapping.items() if name and not self.found(meaning)]

    def _choose(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        ranked: dict[str, dict[int, list[str]]] = {}
        for name in filter(self.known, names):
            meaning, rank = self._meanings.get(_bare(name)) or (_bare(name).removeprefix("controlpath").zfill(4), 0)
            ranked.setdefault(meaning, {}).setdefault(rank, []).append(name)
        return {meaning: ranks[min(ranks)] for meaning, ranks in ranked.items()}


def blank(value: Any) -> bool:
    """Whether a cell is empty. pandas writes NaN for one."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def _only(row: Mapping[str, Any], meaning: str, names: list[str]) -> Any:
    """The one value that tied columns give. Raises `UnusableError` if they disagree."""
    values = [row[name] for name in names if not blank(row[name])]
    if any(value != values[0] for value in values[1:]):
        key = "video" if meaning == "file" else meaning
        raise UnusableError(
            "ambiguous columns",
            f"has both {' and '.join(map(repr, names))}, and either could be the {key}; "
            f'choose with columns = {{ {key} = "{names[0]}" }}.',
        )
    return values[0] if values else None
