"""One member's trouble costs one sample."""

import os
import sys
import time

import pytest

from kinoloom.data.formats.shards.index import index_shards
from kinoloom.data.index.remarks import NOT_UNICODE
from kinoloom.data.index.scanner import Scanner, findings
from tests.data.formats.shards.tars import outcome, samples, scan, table, video, write


@pytest.mark.skipif(sys.platform != "linux", reason="the patch reaches workers only by a fork")
def test_a_member_that_hangs_or_crashes_its_decoder_stops_nothing(tmp_path, monkeypatch):
    measure, faults = findings.measure, {"1": lambda: os._exit(7), "2": lambda: time.sleep(60), "5": lambda: 1 / 0}

    def failing(stream, data, name):
        faults.get(name[0], int)()
        return measure(stream, data, name)

    monkeypatch.setattr(findings, "measure", failing)
    write(tmp_path / "set/a.tar", samples(range(4)))
    write(tmp_path / "set/b.tar", samples(range(4, 6)))
    index = index_shards(table(tmp_path / "set"), Scanner(tmp_path / "index", seconds_per_file=1.5))
    assert [what for _, what in outcome(index)] == ["clip 0", "crashed", "too slow", "clip 3", "clip 4", "crashed"]
    assert index[1].reason.startswith(f"1.mp4 in {tmp_path}/set/a.tar crashed its decoder")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_caption_reads_as_it_would_outside_the_tar(tmp_path, encoding):
    path = write(tmp_path / "a.tar", [("a.mp4", video()), ("a.txt", "the café\r\n".encode(encoding))])
    assert outcome(scan(path, tmp_path)) == [("a", "the café"), *[("a.txt", NOT_UNICODE)] * (encoding == "cp1252")]


def test_a_sources_encoding_reaches_its_members(tmp_path):
    path = write(tmp_path / "a.tar", [("a.mp4", video()), ("a.txt", "кот, solo".encode("cp1251"))])
    assert scan(path, tmp_path)[0].captions[0].text != "кот, solo"
    clip, remark = scan(path, tmp_path, encoding="cp1251")
    assert (clip.captions[0].text, remark.reason) == ("кот, solo", 'cp1251: "кот, solo"')


def test_a_key_of_wdinfo_sets_gets_a_warning_with_plain_tars(tmp_path, capsys):
    scan(write(tmp_path / "a.tar", samples(range(1))), tmp_path, resolution_filter="gt720p")
    assert "`resolution_filter` has no effect" in capsys.readouterr().err
