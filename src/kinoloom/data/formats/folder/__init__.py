"""A folder of videos and images, captioned by files of the same name or by a table."""

import os
from pathlib import Path

from kinoloom.core.settings import is_url
from kinoloom.data.formats.base import FileFormat
from kinoloom.data.formats.folder.captions import folder_captions
from kinoloom.data.formats.folder.listing import clips_in, list_folder
from kinoloom.data.formats.folder.tree import Folder
from kinoloom.data.index.captions import SIDECARS
from kinoloom.data.index.clip import Clip
from kinoloom.data.settings import DataSettings
from kinoloom.io.media import MEDIA_SUFFIXES


class FolderFormat(FileFormat):
    """A folder with all that is below it, or a single video or image. It takes any folder, so it is asked last."""

    name = "folder"
    keys = ("columns",)
    order = 60

    def recognises(self, settings: DataSettings) -> bool:
        source = settings.source
        if is_url(source) or not os.path.exists(source):  # noqa: PTH110 (it never raises)
            return False
        return Path(source).is_dir() or Path(source).suffix.lower() in MEDIA_SUFFIXES

    def clips(self, settings: DataSettings) -> list[Clip]:
        path = Path(settings.source)
        if path.is_dir():
            return list_folder(path, settings.columns)
        whole = Folder.read(str(path.parent))
        texts = [name for name in whole.files if name.lower().endswith(SIDECARS)]
        alone = Folder(whole.path, "", [path.name, *texts], [])
        return [clip for clip in clips_in(alone, listed=folder_captions(whole)) if clip.id == path.name]
