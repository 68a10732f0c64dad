"""The list of formats, and which of them reads a source or a stream. Nothing else tests what kind a source is."""

from functools import cache
from pathlib import Path
from typing import Any

from kinoloom.core.errors import InputError
from kinoloom.core.registry import Registry
from kinoloom.core.settings import is_url
from kinoloom.data.formats.base import Format
from kinoloom.data.formats.folder import FolderFormat
from kinoloom.data.formats.manifest.tables import TABLE_SUFFIXES
from kinoloom.data.index.clip import Stream
from kinoloom.data.settings import DataSettings
from kinoloom.io.console import warn
from kinoloom.io.storage import redact

FORMAT_KEYS = {
    *("columns", "caption_type", "embeddings", "view_keys"),
    *("shards", "catalogue_entry", "resolution_filter", "shard_keys", "shard_base"),
}
"""The `[[data]]` keys that have no effect unless the source's format declares them. The rest apply to any source."""


@cache
def formats() -> tuple[Format, ...]:
    """Every format, plugins included, in the order in which they are asked about a source."""
    registry: Registry[Format] = Registry(Format, "kinoloom.data.formats", "kinoloom.formats")
    found = []
    for name in registry.names():
        try:
            found.append(registry[name]())
        except InputError as error:  # every source is shown to every format, so this would stop every recipe
            warn(str(error))
    return tuple(sorted(found, key=lambda each: each.order))


def format_of(settings: DataSettings) -> Format:
    """The first format that recognises a source. Raises `InputError` if none does."""
    for each in formats():
        if each.recognises(settings):
            return each
    source = settings.source
    if is_url(source):
        raise InputError(f"The source {redact(source)} is not a manifest or tar shards; name one of those.")
    try:
        Path(source).stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise InputError(f"The source {source} does not exist; correct the path.") from None
    except OSError as error:
        raise InputError(f"The source {source} cannot be read ({error.strerror}); check it.") from None
    raise InputError(
        f"The source {source} is of no known kind; give a folder, a manifest ({', '.join(TABLE_SUFFIXES)}), "
        "a musubi-tuner config with [[datasets]], or tar shards."
    )


def reader_of(stream: Stream) -> Format:
    """The format that reads a stream: the one with its scheme, or else one that reads media files."""
    return next((each for each in formats() if each.scheme and stream.location.startswith(each.scheme)), FolderFormat())


def is_config(location: str | Path) -> bool:
    """Whether a location is another trainer's config, which may be TOML as a recipe is."""
    unchecked = DataSettings.model_construct(source=str(location))
    return any(each.is_config and each.recognises(unchecked) for each in formats())


def implied_keys(source: str) -> dict[str, Any]:
    """The `[[data]]` keys that a source's layout implies, such as `rig` where each camera has a folder."""
    return next(filter(None, (each.implied_keys(source) for each in formats())), {})


def unread_keys(settings: DataSettings) -> set[str]:
    """The `[[data]]` keys that have no effect on a source, as its format does not read them."""
    return FORMAT_KEYS - set(format_of(settings).keys)
