"""Remarks: entries of an index that stand for no clip, but for something that a scan has to say of a file."""

from collections.abc import Iterable
from pathlib import PurePath

from kinoloom.data.index.clip import Clip, rejection
from kinoloom.io.storage import redact
from kinoloom.io.text import CodePageText

ORPHAN = "caption with no clip"
PASSED_OVER = "passed over"
"""A file that is not media, or a folder that is not looked into."""
NOT_UNICODE = "not Unicode"
"""A text file in a code page. Its reason is the code page and the text as read."""
STOCK_CAPTION = "stock caption"
"""A clip to which its format has given a caption, as it has none. The remark has the clip's location."""

REMARKS = (ORPHAN, PASSED_OVER, NOT_UNICODE, STOCK_CAPTION)
"""The faults that mark an entry as a remark. It is never counted as a clip, used or rejected."""


def not_unicode(texts: Iterable[CodePageText]) -> list[Clip]:
    """A remark for each of the files that `decoding` has listed."""
    return [
        rejection(PurePath(name := redact(each.name)).name, name, NOT_UNICODE, f'{each.encoding}: "{each.excerpt}"')
        for each in dict.fromkeys(texts)
    ]
