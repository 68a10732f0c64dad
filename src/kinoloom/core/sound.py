"""What listening to a file finds."""

from dataclasses import dataclass

SILENT_BELOW = 0.001
"""The peak of a silent track: 60 dB below full scale."""
CLIPPED_ABOVE = 0.001
"""The share of a clipped track's samples that are at full scale."""


@dataclass(frozen=True)
class Track:
    """A file's sound track. With no `channels` it has none, or one that cannot be read."""

    rate: int = 0
    channels: int = 0
    start: float = 0.0
    end: float = 0.0
    """With `start`, the seconds that it covers, counted from the file's first shown frame."""
    peak: float = 0.0
    """Its largest sample, where full scale is 1."""
    clipped: float = 0.0
    """The share of its samples that are at full scale."""
    fault: str = ""
    """Why it cannot be read."""
