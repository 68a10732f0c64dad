"""Messages and progress, on stderr. Results go to stdout, and only commands print them."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from kinoloom.io.storage.redaction import redact

_LINE_EVERY_SECONDS = 10


def is_first_rank() -> bool:
    """Of several ranks, only the first speaks."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """A file name or caption with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def say(text: str, *, any_rank: bool = False) -> None:
    if any_rank or is_first_rank():
        with suppress(OSError):  # a reader that has gone, such as `tee` after Ctrl-C, must not stop a save
            print(printable(redact(text)), file=sys.stderr, flush=True)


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
    """Yield `advance(note="", by=1)`. It moves a bar with the time left, or with no terminal logs a line at times."""
    if not is_first_rank() or total <= done:
        yield lambda note="", by=1: None
    elif sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn(label, markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[note]}", markup=False),
        )
        with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done, note="")
            yield lambda note="", by=1: bar.update(task, advance=by, note=note)
    else:
        yield _Lines(label, total, done).advance


class _Lines:
    def __init__(self, label: str, total: int, done: int) -> None:
        self.label, self.total, self.first, self.done = label, total, done, done
        self.began = self.spoke = time.monotonic()

    def advance(self, note: str = "", by: int = 1) -> None:
        self.done += by
        now = time.monotonic()
        if now - self.spoke >= _LINE_EVERY_SECONDS or (note and self.done == self.total):
            self.spoke = now
            left = timedelta(seconds=round((now - self.began) / (self.done - self.first) * (self.total - self.done)))
            say(f"{self.label} {self.done:,}/{self.total:,}, {left} left  {note}".rstrip())
