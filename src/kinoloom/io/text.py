"""Text files as editors and spreadsheets save them."""

import codecs
import re
from pathlib import Path

from kinoloom.core.errors import UnusableError

_MARKS = (  # byte-order marks; UTF-32 first, as one of its marks begins like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western text has its accents one or two at a time. Longer runs are another script, and the second form is UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\xa0-\xbf]|\xe2\x80[\x80-\xbf]")


def read_text(source: str | Path | bytes, name: str = "", *, most_bytes: int | None = None) -> str:
    """Text in UTF-8, UTF-16, UTF-32 or Windows-1252, with no byte-order mark and with lines that end in `\\n`.

    `name` is what messages call bytes. Raises `UnusableError`, which is an `InputError`.
    """
    name = name or ("The text" if isinstance(source, bytes) else str(source))
    data = source if isinstance(source, bytes) else read_bytes(source, most_bytes)
    if most_bytes is not None and len(data) > most_bytes:
        raise UnusableError("text too long", f"{name} is over the limit of {most_bytes:,} bytes; shorten it.")
    text = _decode(data, name)
    if "\0" in text:  # a few are padding, which databases leave
        if text.count("\0") > len(text) / 8 or re.search("[\1-\10]", text):
            raise UnusableError("not text", f"{name} holds binary data, not text; save it as plain UTF-8 text.")
        text = text.replace("\0", "")
    # Files that were joined keep a mark where each began, and old DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")


def read_bytes(path: str | Path, most: int | None = None) -> bytes:
    """A file's content, or one byte more than `most` of it."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (making a Path costs as much as reading a caption)
            return file.read(-1 if most is None else most + 1)
    except FileNotFoundError:
        raise UnusableError("missing", f"{path} does not exist; correct the path.") from None
    except OSError as error:
        raise UnusableError("unreadable", f"{path} cannot be read ({error.strerror}); check it.") from None


def legible(text: str) -> str:
    """Text that can be stored as UTF-8. Anything that is not Unicode, such as a stray byte in a name, is escaped."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:  # UTF-16 with no mark has a zero beside each ASCII character
        even, odd = data[::2].count(0), data[1::2].count(0)
        if max(even, odd) > 4 * min(even, odd) + len(data) // 8:
            encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise UnusableError(
                "unknown encoding",
                f"{name} starts as {encoding.upper()} but is cut or damaged; save it again as UTF-8.",
            ) from None
    # Line by line, since rows added by another editor may differ from the rest.
    lines = data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
    return "".join(_decode_line(line, f"{name} line {number}") for number, line in enumerate(lines, 1))


def _decode_line(line: bytes, place: str) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        if _NOT_WESTERN.search(line):
            raise UnusableError(
                "unknown encoding",
                f"{place} is not UTF-8, UTF-16 or Windows-1252, and its encoding cannot be told; save it as UTF-8.",
            ) from None
        return line.decode("cp1252")
