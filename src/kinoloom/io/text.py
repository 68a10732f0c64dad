"""Text files as editors and spreadsheets save them."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kinoloom.core.errors import UnusableError
from kinoloom.io.console import warn

_MARKS = (  # byte-order marks; UTF-32 first, as one of its marks begins like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WESTERN = "cp1252"
_LIKELY = (_WESTERN, "gb18030", "cp932", "cp949", "big5hkscs", "utf-16-le", "utf-16-be")
"""What chardet chooses among. With another one-byte code page here, short Western text such as "déjà vu" is misread."""
_LETTERS_SHOWN = 60


@dataclass(frozen=True)
class CodePageText:
    """A file that was not Unicode, and how it was read."""

    name: str
    encoding: str
    excerpt: str
    """Its text around the first character that is not ASCII."""

    def __str__(self) -> str:
        return f'{self.name} as {self.encoding}: "{self.excerpt}"'


_DECODING = ContextVar[tuple[str | None, list[CodePageText]] | None]("decoding", default=None)


@contextmanager
def decoding(encoding: str | None) -> Iterator[list[CodePageText]]:
    """Within the block, text that is not Unicode is in `encoding`, if that is given. Yields a list of all such text.

    It holds for whatever calls `read_text` in this thread, so a format need not pass an encoding down.
    """
    found: list[CodePageText] = []
    token = _DECODING.set((encoding, found))
    try:
        yield found
    finally:
        _DECODING.reset(token)


def read_text(source: str | Path | bytes, name: str = "", *, most_bytes: int | None = None) -> str:
    """Text in Unicode or a code page, with no byte-order mark and with lines that end in `\\n`.

    `name` is what messages call bytes. Raises `UnusableError`, which is an `InputError`.
    """
    name = name or ("The text" if isinstance(source, bytes) else str(source))
    data = source if isinstance(source, bytes) else read_bytes(source, most_bytes)
    if most_bytes is not None and len(data) > most_bytes:
        raise UnusableError("text too long", f"{name} is over the limit of {most_bytes:,} bytes; shorten it.")
    text = _decode(data, name)
    if "\0" in text:
        if not _is_padded(text.encode()):
            raise _not_text(name)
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
    if marked := next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None):
        try:
            return data.decode(marked)
        except UnicodeDecodeError:
            raise UnusableError(
                "unknown encoding", f"{name} starts as {marked.upper()} but is cut or damaged; save it again as UTF-8."
            ) from None
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\0" in data and _is_padded(data):
        data = data.replace(b"\0", b"")
    return data.decode() if _is_utf8(data) else _decode_other(data, name)


def _decode_other(data: bytes, name: str) -> str:
    """Text that is not UTF-8 and has no byte-order mark, in the encoding that the user or else chardet names."""
    chosen, found = _DECODING.get() or (None, None)
    remedy = "save it as UTF-8" if found is None else "save it as UTF-8, or name its code page in `encoding`"
    if not (encoding := chosen or _detect(data)):
        raise _not_text(name)
    # Rows that another editor added to a Western file may be UTF-8. In other code pages a line can be so by chance.
    parts = data.splitlines(keepends=True) if encoding == _WESTERN else [data]
    try:
        text = "".join(each.decode("utf-8" if len(parts) > 1 and _is_utf8(each) else encoding) for each in parts)
    except UnicodeDecodeError as error:
        line = data[: data.find(error.object) + error.start].count(b"\n") + 1
        fault = f"{name} line {line} is neither Unicode nor {encoding}"
        raise UnusableError("unknown encoding", f"{fault}; {remedy}.") from None
    if not encoding.startswith("utf"):
        (_warn_once if found is None else found.append)(CodePageText(name, encoding, _excerpt(text)))
    return text


def _detect(data: bytes) -> str | None:
    """The encoding that chardet finds, or None for binary data."""
    import chardet  # slow to import, and seldom needed

    # chardet reads only the start of what it is given, and a long manifest may have one line that is not Unicode.
    # Each line is ended, or its last byte would be forgiven as half of a character.
    lines = (line + b"\n" for line in data.rstrip(b"\x1a").splitlines() if not _is_utf8(line))
    sample = data if b"\0" in data else b"".join(lines)
    return chardet.detect(sample, include_encodings=_LIKELY, compat_names=False)["encoding"]


def _is_utf8(data: bytes) -> bool:
    """Whether some bytes are text in UTF-8. UTF-16 can pass for it, but has a zero beside each Latin letter."""
    with suppress(UnicodeDecodeError):
        return "\0" not in data.decode()
    return False


def _is_padded(data: bytes) -> bool:
    """Whether the zero bytes in some text are only the few that databases leave as padding."""
    return data.count(0) <= len(data) / 8 and not re.search(b"[\1-\10]", data)


def _excerpt(text: str) -> str:
    first = re.search(r"[^\0-\x7f]|$", text)
    start = max((first.start() if first else 0) - _LETTERS_SHOWN // 2, 0)
    return " ".join(text[start : start + _LETTERS_SHOWN].split())


@cache
def _warn_once(text: CodePageText) -> None:
    warn(f"Not Unicode: read {text}. If that is wrong, save it as UTF-8.")


def _not_text(name: str) -> UnusableError:
    return UnusableError("not text", f"{name} holds binary data, not text; save it as plain UTF-8 text.")
