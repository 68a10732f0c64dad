"""The files that the first release read wrongly. Their cache keys name the amendment, so no other entry is lost."""

READERS_VERSION = 3
"""Raise it with each new amendment. Files that an earlier version scanned are probed again, to see if it applies."""

HDR = "hdr"
GAMUT = "gamut"
CROP = "crop"
REPEATS = "repeats"
ORDER = "order"

_FAULTS = {
    HDR: "HDR came out too dark, or was not tone-mapped",
    GAMUT: "wide-gamut colours came out wrong",
    CROP: "the border that the container hides was shown",
    REPEATS: "Theora's repeated frames were dropped",
    ORDER: "B-frames with no display times were dropped or misplaced",
}


def explain(amendment: str) -> str:
    """What was wrong with a file before its `amendment`, which is some of the names above with spaces between."""
    return ", and ".join(_FAULTS.get(name, name) for name in amendment.split())
