"""Where messages go, depending on how the host program has configured `logging`."""

import logging
import sys
from types import SimpleNamespace

import pytest

from kinoloom.core.workers import ordered_map
from kinoloom.io import console
from kinoloom.io.console import bypassing_logging, progress, say, warn

LOGGER = logging.getLogger("kinoloom")


@pytest.fixture(autouse=True)
def _unconfigured_logging(monkeypatch):
    for logger, level in ((logging.getLogger(), logging.WARNING), (LOGGER, logging.NOTSET)):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "level", level)
    yield
    logging.disable(logging.NOTSET)  # which also clears the loggers' cached levels


def handle(logger):
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logger.addHandler(handler)


@pytest.mark.parametrize(
    ("configure", "out", "err"),
    [
        (lambda: None, "", "100%s\nodd\n"),
        (lambda: LOGGER.setLevel(logging.WARNING), "", "odd\n"),
        (lambda: LOGGER.addFilter(lambda record: record.levelno == logging.INFO), "", "100%s\n"),
        (lambda: logging.disable(logging.WARNING), "", ""),
        (lambda: LOGGER.addHandler(logging.NullHandler()), "", ""),
        (lambda: handle(LOGGER), "INFO 100%s\nWARNING odd\n", ""),
        (lambda: handle(logging.getLogger()), "WARNING odd\n", ""),
        (lambda: logging.basicConfig(level=logging.INFO), "", "INFO:kinoloom:100%s\nWARNING:kinoloom:odd\n"),
    ],
)
def test_each_message_appears_once_where_the_host_asks(configure, out, err, capsys, monkeypatch):
    monkeypatch.setattr(LOGGER, "filters", [])
    configure()
    say("100%s")
    warn("odd")
    assert capsys.readouterr() == (out, err)


def test_the_command_line_prints_whatever_imported_code_configures(capsys):
    with bypassing_logging():
        handle(logging.getLogger())
        say("plain")
    assert capsys.readouterr() == ("", "plain\n")


def test_a_handler_sees_no_secret_no_control_character_and_only_rank_0(capsys, monkeypatch):
    handle(LOGGER)
    say("https://a.example/b?key=1 \x1b[2J")
    monkeypatch.setenv("RANK", "1")
    warn("everyone's")
    warn("mine", any_rank=True)
    assert capsys.readouterr().out == "INFO https://a.example/b?*** \\x1b[2J\nWARNING mine\n"


@pytest.mark.parametrize(
    ("configure", "out", "bar"),
    [
        (lambda: None, "", True),
        (lambda: LOGGER.setLevel(logging.WARNING), "", False),
        (lambda: handle(LOGGER), "INFO Packing 1/1, 0:00:00 left  done\n", False),
    ],
)
def test_a_terminals_progress_bar_is_silenced_or_routed_too(configure, out, bar, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    configure()
    with progress("Packing", 1) as advance:
        advance("done")
    printed = capsys.readouterr()
    assert (printed.out, "Packing" in printed.err) == (out, bar)


def test_a_forked_workers_message_reaches_the_hosts_file(tmp_path):
    LOGGER.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    with ordered_map(say, ["from a worker"], workers=1) as results:
        list(results)
    handler.close()
    assert (tmp_path / "log").read_text() == "from a worker\n"


def test_a_closed_pipe_loses_the_message_and_nothing_else(capsys, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(sys.stderr, "write", closed)
        say("lost")
    say("kept")
    assert capsys.readouterr().err == "kept\n"


@pytest.mark.parametrize("terminal", [True, False])
def test_the_time_left_is_shown_when_a_step_takes_minutes_and_leaves_out_the_first(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("COLUMNS", "80")
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(console, "time", clock)
    now = 0
    with progress("Training", 1000, 100) as advance:
        for seconds in (900, 120, 120):
            now += seconds
            advance("epoch 3/20  loss 0.1234  120 s/step  22.1 GB  2,259 tokens/s  MFU 41%")
    printed = capsys.readouterr().err
    assert "103/1,000, 1 day, 5:54:00 left" in printed and "120 s/step" in printed and "41%" in printed
