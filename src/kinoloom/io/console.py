"""Messages and progress bars. Results go to stdout, and only the command line prints them.

Messages go to the `kinoloom` logger. While no handler would receive them, they are printed on stderr instead.
"""

import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta

from kinoloom.io.storage.redaction import redact

_LINE_EVERY_SECONDS = 10
_BAR_WIDTH = 16
_LOGGER = logging.getLogger("kinoloom")
_RECORDED = ContextVar[list[str] | None]("warnings", default=None)
_bypass = False


def is_first_rank() -> bool:
    """Whether this process is rank 0, which alone logs messages and prints results."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escape the control characters in a file name or caption, so that it cannot control the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def quoted(argument: object) -> str:
    """An argument of a command in a message, as it can be pasted into this system's shell: PowerShell, or else sh."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"(?!-)[\w.:=+/\\-]+", text):  # PowerShell splits -a.b in two
        return text
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"  # curly quotes end a string too


def say(text: str, *, any_rank: bool = False) -> None:
    """Log what is being done, at INFO. Only rank 0 logs, unless `any_rank` is set."""
    _log(logging.INFO, text, any_rank)


def warn(text: str, *, any_rank: bool = False) -> None:
    """Log, at WARNING, something that was skipped, replaced or ignored, and that the user may want to fix."""
    if (recorded := _RECORDED.get()) is not None:
        recorded.append(redact(text))
    _log(logging.WARNING, text, any_rank)


@contextmanager
def recording_warnings(texts: list[str]) -> Iterator[None]:
    """Add this thread's warnings within the block to `texts`, besides logging them."""
    token = _RECORDED.set(texts)
    try:
        yield
    finally:
        _RECORDED.reset(token)


def say_error(text: str, *, any_rank: bool = False) -> None:
    """Log, at ERROR, why the process is about to exit. Code that can raise an error raises it instead."""
    _log(logging.ERROR, text, any_rank)


@contextmanager
def bypassing_logging() -> Iterator[None]:
    """Print every message on stderr, as the command line does, even if a data set's code configures `logging`."""
    global _bypass
    before, _bypass = _bypass, True
    try:
        yield
    finally:
        _bypass = before


def _log(level: int, text: str, any_rank: bool) -> None:
    if not (any_rank or is_first_rank()) or not _is_enabled(level):
        return
    file, line, function, _ = _LOGGER.findCaller(stacklevel=3)
    record = _LOGGER.makeRecord(_LOGGER.name, level, file, line, printable(redact(text)), (), None, function)
    with suppress(OSError):  # a reader that has gone, such as `tee` after Ctrl-C, must not stop a save
        if _host_has_handlers():
            _LOGGER.handle(record)
        elif _bypass or _LOGGER.filter(record):
            print(record.getMessage(), file=sys.stderr, flush=True)


def _host_has_handlers() -> bool:
    return not _bypass and _LOGGER.hasHandlers()


def _is_enabled(level: int) -> bool:
    """Whether a message of this level is logged. Until the host sets a level or a root handler, INFO is too."""
    if _bypass:
        return True
    root = logging.getLogger()
    if _LOGGER.level == logging.NOTSET and root.level == logging.WARNING and not root.handlers:
        return not _LOGGER.disabled and level > root.manager.disable
    return _LOGGER.isEnabledFor(level)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show progress from `done` to `total`. Yields `advance(note="", by=1)`, to call as the work is done.

    A terminal gets a bar. With no terminal, or if the host handles messages, a line is logged every ten seconds.
    """
    if not is_first_rank() or total <= done or not _is_enabled(logging.INFO):
        yield lambda note="", by=1: None
    elif not _host_has_handlers() and sys.stderr.isatty():
        with _progress_bar(label, _Pace(total, done)) as advance:
            yield advance
    else:
        yield _ProgressLines(label, _Pace(total, done)).advance


class _Pace:
    """How much is done, and how long the rest will take. rich's own estimate needs two advances within 30 seconds."""

    def __init__(self, total: int, done: int) -> None:
        self.total, self.done = total, done
        self._marks = [(time.monotonic(), done)]
        """The time and the count at the start, at the first advance, and at the latest."""

    def advance(self, by: int) -> None:
        if by:
            self.done += by
            self._marks[2:] = [(time.monotonic(), self.done)]

    def __str__(self) -> str:
        """The count and the time left. Once a second advance has come, the first, which warms up, is left out."""
        if len(self._marks) == 1:
            return f"{self.done:,}/{self.total:,}"
        (began, first), (now, _) = self._marks[-2:]
        left = timedelta(seconds=round((now - began) / (self.done - first) * (self.total - self.done)))
        return f"{self.done:,}/{self.total:,}, {left} left"


@contextmanager
def _progress_bar(label: str, pace: _Pace) -> Iterator[Callable[..., None]]:
    from rich import progress as bars
    from rich.console import Console
    from rich.table import Column

    def advance(note: str = "", by: int = 1) -> None:
        pace.advance(by)
        bar.update(task, completed=pace.done, pace=str(pace), note=note)

    columns = (
        bars.TextColumn(label, markup=False),
        bars.BarColumn(_BAR_WIDTH, table_column=Column(no_wrap=True)),
        bars.TextColumn("{task.fields[pace]}"),
        bars.TextColumn("{task.fields[note]}", markup=False, table_column=Column()),  # it wraps in a narrow terminal
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=pace.total, completed=pace.done, pace=str(pace), note="")
        yield advance


class _ProgressLines:
    def __init__(self, label: str, pace: _Pace) -> None:
        self.label, self.pace, self.logged = label, pace, time.monotonic()

    def advance(self, note: str = "", by: int = 1) -> None:
        self.pace.advance(by)
        now = time.monotonic()
        if now - self.logged >= _LINE_EVERY_SECONDS or (note and self.pace.done == self.pace.total):
            self.logged = now
            say(f"{self.label} {self.pace}  {note}".rstrip())
