"""Keeping the secrets that a URL can carry out of anything that people read."""

import re
from typing import NamedTuple

_USER = re.compile(r"(?<=://)[^/\s\"]*@")
_QUERY = re.compile(r"(?i)(https?://[^\s?\"]*)\?[^\s\"<>\\]*[^\s\"'<>.,;:)\\]")
_SIGNATURE = re.compile(r"(?i)\b((?:x-amz-|x-goog-)?(?:signature|credential|security-token)|sig)=[^\s&\"'<>\\]+")
_PARTS = re.compile(r"(https?://)([^/]*@)?([^?]*)(\?.*)?", re.DOTALL | re.IGNORECASE)


def redact(text: str) -> str:
    """The text with the user, password and query of each URL in it starred out. JSON and TOML stay valid."""
    return _SIGNATURE.sub(r"\1=***", _QUERY.sub(r"\1?***", _USER.sub("***@", text)))


class Secrets(NamedTuple):
    """The parts of an HTTP URL that may grant access: `user:password@` and `?query`."""

    user: str = ""
    query: str = ""

    def added_to(self, url: str) -> str:
        bare, own = split_secrets(url)
        return bare.replace("://", "://" + (own.user or self.user), 1) + (own.query or self.query)


def split_secrets(location: str) -> tuple[str, Secrets]:
    if parts := _PARTS.fullmatch(location):
        return parts[1] + parts[3], Secrets(parts[2] or "", parts[4] or "")
    return location, Secrets()
