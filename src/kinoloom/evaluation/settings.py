"""The `[eval]` table."""

from kinoloom.settings import Settings


class EvalSettings(Settings):
    pass
