"""The keys of a `[[data]]` table for shards and object stores."""

from kinoloom.settings import Settings


class ShardSettings(Settings):
    pass
