"""Worker processes with results too large for a pipe to hold."""

import multiprocessing
import os
import time

import pytest

from kinoloom.core.errors import KinoloomError
from kinoloom.core.workers import ordered_map


def large(number):
    return bytes([number]) * 40_000_000


def test_results_keep_their_order():
    with ordered_map(large, range(5), 2) as results:
        assert [result[0] for result in results] == [0, 1, 2, 3, 4]


def test_an_error_is_raised_in_its_turn_with_the_workers_traceback():
    with ordered_map(int, ["1", "two"], 2) as results:
        assert next(results) == 1
        with pytest.raises(ValueError, match=r"(?s)'two'.*In a worker process:.Traceback"):
            next(results)


def test_leaving_early_does_not_wait_for_results_on_their_way():
    began = time.monotonic()
    with ordered_map(large, range(200), 2) as results:
        next(results)
    assert time.monotonic() - began < 20
    assert multiprocessing.active_children() == []


def test_a_worker_killed_while_it_sends_is_an_error_and_not_a_hang():
    with pytest.raises(KinoloomError, match="worker process was killed"), ordered_map(large, range(200), 2) as results:
        next(results)
        os.kill(multiprocessing.active_children()[0].pid, 9)
        for _ in results:
            pass
