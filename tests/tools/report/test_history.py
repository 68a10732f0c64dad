import json

import numpy as np
import pytest

from kinoloom.engine.checkpoint.log import Log
from kinoloom.tools.report.history import History
from tests.tools.report.folders import write_bare_run, write_metrics

STEPS = 3000


@pytest.fixture
def log(tmp_path):
    run = write_bare_run(tmp_path)
    write_metrics(run, STEPS, spike=1700)
    return run.metrics


def shown(history):
    series = history.loss(task="i2v"), history.loss(), history.column("grad_norm")
    return [np.round(each, 8).tolist() for each in series], history.notable(), history.recent_losses().tolist()


def test_a_summary_made_in_pieces_agrees_with_the_whole_log(log):
    entries, lines = log.read(), log.path.read_bytes().splitlines(keepends=True)
    whole = History.of(log, settled=0)
    for end in (*range(600, 640, 7), 1024, 1025, 1695, 1701, 1740, STEPS):
        log.path.write_bytes(b"".join(lines[:end]))
        history = History.of(log, settled=end - 5)
    assert shown(history) == shown(whole)

    excess = {}
    for task in ("t2v", "i2v"):
        own = [each for each in entries if each["task"] == task]
        losses = np.pad([each["loss"] for each in own], 12, "edge")
        excess |= {each["step"]: each["loss"] / np.median(losses[at : at + 25]) for at, each in enumerate(own)}
    high, above = history.notable()
    assert [each.step for each in above] == sorted(excess, key=excess.get, reverse=True)[:8]
    assert [each.loss for each in high] == sorted((each["loss"] for each in entries), reverse=True)[:8]
    assert json.loads(above[0].line) == entries[1699]
    assert history.loss().highs.tolist() == np.reshape([each["loss"] for each in entries], (-1, 8)).max(1).tolist()
    assert history.column("seconds").sums.sum() == pytest.approx(sum(each["seconds"] for each in entries))


def test_the_lines_that_a_summary_covers_are_not_needed_again(log):
    before = shown(History.of(log, settled=2900))
    log.path.write_bytes(log.path.read_bytes()[log.end_of(2900) :])
    assert shown(History.of(log, settled=2900)) == before


@pytest.mark.parametrize("retrained_to", [2000, STEPS, STEPS + 1])
def test_steps_that_a_resume_dropped_leave_the_summary(log, retrained_to):
    History.of(log)
    log.rewind(1500)
    with log.path.open("a") as file:
        file.writelines(json.dumps({"step": step, "loss": 9.0}) + "\n" for step in range(1501, retrained_to + 1))
    history = History.of(Log(log.path))
    assert (history.step, history.loss(task="").counts.sum()) == (retrained_to, retrained_to - 1500)
    assert 1700 not in [each.step for each in history.notable()[1]]


@pytest.mark.parametrize("text", ["", "[]", '{"step": 5}'])
def test_a_damaged_summary_is_made_again(log, text):
    before = shown(History.of(log))
    log.path.with_name("history.json").write_text(text)
    assert shown(History.of(log)) == before
