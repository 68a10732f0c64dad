"""The keys of a `[[data]]` table that say where clips are and how to list them."""

from kinoloom.settings import Location, Settings


class SourceSettings(Settings):
    source: Location
    """Where the clips are."""
