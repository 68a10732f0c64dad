"""Sound that is kept in a file of its own, beside its video."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from kinoloom.core.errors import UnusableError
from kinoloom.core.settings import is_url
from kinoloom.data.index.clip import AUDIO, TARGET, Clip, Stream
from kinoloom.data.index.scanner.watch import watched
from kinoloom.io.media import AUDIO_SUFFIXES, VIDEO_SUFFIXES
from kinoloom.io.text import read_bytes

_SUFFIXES = (*AUDIO_SUFFIXES, ".ogg")
_OGG_SOUND = re.compile(rb"OggS.{24}(\x01vor|Opus|\x7fFLA)", re.DOTALL)
"""How an Ogg file begins that holds no picture."""


def with_sound_files(clips: Iterable[Clip]) -> Iterator[Clip]:
    """The clips, each with the sound file that has its video's name, unless it names one. Those files are no clips."""
    in_folder = cache(_sound_files)

    def paired(clip: Clip) -> Clip:
        if clip.fault or clip.having(AUDIO):
            return clip
        for target in clip.having(TARGET):
            folder, name = os.path.split(target.location)
            stem, suffix = os.path.splitext(name)  # noqa: PTH122 (pathlib would double the time of a rescan)
            found = None if is_url(target.location) else in_folder(folder).get(stem.casefold())
            if found and found != target.location and suffix.lower() in VIDEO_SUFFIXES:
                return replace(clip, streams=(*clip.streams, Stream(found, AUDIO)))
        return clip

    clips = list(map(paired, clips))
    taken = {stream.location for clip in clips for stream in clip.having(AUDIO) if _is_sound(stream.location)}
    return (clip for clip in clips if len(clip.streams) != 1 or clip.streams[0].location not in taken)


def without_sound_files(clip: Clip) -> Clip:
    """The clip as a scan that does not listen lists it, so that its sound file neither costs time nor counts."""
    if not clip.having(AUDIO):
        return clip
    return replace(clip, streams=tuple(stream for stream in clip.streams if stream.role != AUDIO))


def silenced(clip: Clip) -> Clip:
    """A clip that was scanned with its sound, as a scan that does not listen finds it."""
    return replace(clip, streams=tuple(replace(each, track=None) for each in clip.streams if each.role != AUDIO))


def _sound_files(folder: str) -> dict[str, str]:
    """The sound files of a folder, by stem. Of several with one stem, a lossless one is taken."""
    try:
        names = os.listdir(watched(folder))  # noqa: PTH208 (a Path for each of a million files is slow)
    except (OSError, ValueError):  # scanning its videos says what is wrong
        return {}
    files = filter(_is_sound, (str(Path(folder, name)) for name in names if name.lower().endswith(_SUFFIXES)))
    ranked = sorted(files, key=lambda file: (_SUFFIXES.index(file[file.rfind(".") :].lower()), file))
    return {Path(file).stem.casefold(): file for file in reversed(ranked)}


def _is_sound(path: str) -> bool:
    if not path.lower().endswith(".ogg"):
        return path.lower().endswith(AUDIO_SUFFIXES)
    with suppress(UnusableError):
        return os.path.isfile(path) and bool(_OGG_SOUND.match(read_bytes(path, 32)))  # noqa: PTH113 (it never raises)
    return False
