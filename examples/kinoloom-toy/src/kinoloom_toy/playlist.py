"""The format: a `.playlist` file with a line for each clip, such as `walk.mp4 | A dog walks.`"""

from collections.abc import Iterator
from pathlib import Path

from kinoloom.plugin import Caption, Clip, DataSettings, FileFormat, Stream, rejection


class Playlist(FileFormat):
    name = "playlist"

    def recognises(self, settings: DataSettings) -> bool:
        return settings.source.endswith(".playlist") and Path(settings.source).is_file()

    def clips(self, settings: DataSettings) -> Iterator[Clip]:
        playlist = Path(settings.source)
        for line in filter(str.strip, playlist.read_text(encoding="utf-8").splitlines()):
            file, _, caption = map(str.strip, line.partition("|"))
            location = str(playlist.parent / file)
            if caption:
                yield Clip(file, (Stream(location),), (Caption(caption),))
            else:
                yield rejection(file, location, "no caption", f"{file} has no caption; add one after a |.")
