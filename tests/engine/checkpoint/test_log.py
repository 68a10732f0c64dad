import json

import pytest

from kinoloom.engine.checkpoint import log as logs
from kinoloom.engine.checkpoint.log import Log

STEPS = (1, 2, 5, 6, 9)


def line(step):
    return json.dumps({"step": step, "samples": ["a" * 7 * step]}).encode() + b"\n"


@pytest.mark.parametrize("torn", [b"", b'{"step": 7, "sam', b'{"step": 7, "sam\n', b"\0" * 40 + b"\n"])
def test_a_step_is_found_and_rewound_to_wherever_a_line_is_torn(tmp_path, torn):
    log, branch = Log(tmp_path / "metrics.jsonl"), Log(tmp_path / "branch/metrics.jsonl")
    for place in range(len(STEPS) + 1):
        for step in range(11):
            log.path.write_bytes(b"".join([*map(line, STEPS[:place]), torn, *map(line, STEPS[place:])]))
            kept = [json.loads(line(each)) for each in STEPS if each <= step]
            assert (log.last_step(), log.at(step)) == (9, kept[-1] if step in STEPS else None)
            if place == 3:
                branch.rewind(step, log)
                assert branch.read() == kept
            log.rewind(step)
            log.append({"step": 11})
            assert log.read() == [*kept, {"step": 11}]


def test_a_log_that_was_never_written_is_empty(tmp_path):
    log = Log(tmp_path / "metrics.jsonl")
    assert (log.read(), log.last_step(), log.at(1), log.end_of(1)) == ([], 0, None, 0)


def test_rewinding_a_long_log_parses_a_few_lines_and_leaves_the_rest_in_place(tmp_path, monkeypatch):
    log, parsed, entry_in = Log(tmp_path / "metrics.jsonl"), [], logs.entry_in
    lines = [b'{"step": %d}\n' % step for step in range(1, 100_001)]
    log.path.write_bytes(b"".join(lines))
    inode = log.path.stat().st_ino
    monkeypatch.setattr(logs, "entry_in", lambda line: parsed.append(line) or entry_in(line))
    log.rewind(99_750)
    assert len(parsed) < 30
    assert (log.path.read_bytes(), log.path.stat().st_ino) == (b"".join(lines[:99_750]), inode)
