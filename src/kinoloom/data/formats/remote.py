"""Clips whose files are named by URL."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kinoloom.core.settings import is_url
from kinoloom.data.index.clip import Clip
from kinoloom.data.settings import DataSettings
from kinoloom.io import storage
from kinoloom.io.storage.redaction import split_secrets


def reachable(clips: Iterable[Clip], settings: DataSettings) -> Iterator[Clip]:
    """The clips, with their URLs registered with `storage`, which keeps any secrets so that the index holds none."""
    written: dict[str, str] = {}

    def register(url: str) -> str:
        if is_url(settings.source):
            return storage.register_like(url, settings.source)
        return storage.register(url, settings.access)

    for clip in clips:
        urls = [each.location for each in clip.streams if is_url(each.location)]
        if not urls:
            yield clip
            continue
        clashes = [url for url in urls if written.setdefault(split_secrets(url)[0], url) != url]
        if clashes and not clip.fault:
            reason = (
                f"{storage.redact(clashes[0])} differs from another URL only in its query, which is taken for a "
                "signature; write both alike, or download the files."
            )
            clip = replace(clip, fault="ambiguous URL", reason=reason)
        if not clip.fault:
            for url in urls:
                register(url)
        streams = tuple(replace(each, location=split_secrets(each.location)[0]) for each in clip.streams)
        yield replace(clip, streams=streams, reason=storage.redact(clip.reason))
