"""Whatever a parser is given, it answers quickly and in little memory, with the right result or an `InputError`.

Each test tries a few hundred seeded inputs. `FUZZ_SECONDS=60 pytest tests/fuzz -s` carries each on for a minute.
"""

import faulthandler
import os
import resource
import signal
import socket
import sys
import time
from contextlib import contextmanager
from itertools import count
from random import Random

import psutil
import pyarrow as pa
import pytest

from kinoloom.core.errors import InputError

SECONDS_PER_INPUT = 5
BYTES_PER_INPUT = 1 << 29
LONGEST_MESSAGE = 20_000


def _too_slow(*_):
    pytest.fail(f"An input took over {SECONDS_PER_INPUT} s.")  # not an `Exception`, so no parser can swallow it


@contextmanager
def _capped():
    """Caps on the processor's time, so that a busy machine fails nothing, and on the memory that is added."""
    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + BYTES_PER_INPUT, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_INPUT)
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # a loop in C never sees that signal
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("An input made its parser open a connection.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture
def refusal():
    """Calls a function under the caps. Gives the message that it refused with, or None if it did not."""
    if not psutil.LINUX:
        pytest.skip("the cap on memory needs Linux")
    pa.allocate_buffer(1)  # Arrow's allocator reserves more than the cap when it starts

    def refusal(function, *arguments):
        try:
            with _capped():
                function(*arguments)
        except InputError as error:
            cause = error
            while cause:
                assert not isinstance(cause, MemoryError), "Only the cap stopped it."
                cause = cause.__context__
            assert len(str(error)) < LONGEST_MESSAGE
            return str(error)
        return None

    return refusal


@pytest.fixture
def fuzz(refusal, request):
    """Calls `case` with one seeded generator after another. Some of its inputs must be read, and not all refused."""

    def fuzz(case, inputs=300):
        end, read = time.process_time() + float(os.environ.get("FUZZ_SECONDS", 0)), 0
        for seed in count():
            if seed >= inputs and time.process_time() > end:
                break
            try:
                read += refusal(case, Random(seed)) is None
            except BaseException as error:
                error.add_note(f"The input is the one that Random({seed}) gives.")
                raise
        print(f"{request.node.name}: {seed:,} inputs, {read:,} read and the rest refused")
        assert read

    return fuzz
