"""Which Kinoloom this is, more exactly than its version says."""

from functools import cache
from hashlib import sha256
from pathlib import Path


@cache
def source_digest() -> str:
    """A hash of the package's code, which is the same wherever and on whichever system it is installed."""
    package = Path(__file__).parents[1]
    files = sorted(package.rglob("[!.]*.py"), key=Path.as_posix)
    return sha256(b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in files)).hexdigest()[:12]
