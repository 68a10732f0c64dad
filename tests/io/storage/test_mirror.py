"""Nodes see one another's files through a store, and nothing that is there already is sent again."""

import random
import shutil

import pytest

from kinoloom.io import storage
from kinoloom.io.storage import mirror

ALL = ("*.json", "*.jsonl", "data/*")


@pytest.fixture
def nodes(gate, tmp_path, monkeypatch):
    found = []
    for name in "ab":
        monkeypatch.setenv("KINOLOOM_DISK_CACHE", str(tmp_path / name))
        found.append(storage.Mirror.at(f"{gate.store.url}/run"))
        (found[-1].folder / "data").mkdir(parents=True)
    return found


def held(node):
    files = (path for path in node.folder.rglob("*") if path.is_file())
    return {path.relative_to(node.folder).as_posix(): path.read_bytes() for path in files}


def test_a_log_that_grows_is_sent_and_fetched_about_once(gate, nodes, monkeypatch):
    monkeypatch.setattr(mirror, "_LOG_PIECE_BYTES", 100_000)
    (writer, reader), chance = nodes, random.Random(0)
    for _ in range(12):
        with (writer.folder / "metrics.jsonl").open("ab") as log:
            log.write(chance.randbytes(70_000))
        writer.push(["*.jsonl"])
        reader.pull(["*.jsonl"])
    assert held(reader) == held(writer)
    assert max(gate.passed.values()) < 1.7 * 12 * 70_000  # whole, it would be 6.5 times


def test_a_log_that_is_cut_short_and_written_on_is_the_same_on_an_empty_disk(nodes, monkeypatch):
    monkeypatch.setattr(mirror, "_LOG_PIECE_BYTES", 20)
    (writer, reader), chance = nodes, random.Random(1)
    for turn in range(15):
        with (writer.folder / "metrics.jsonl").open("ab") as log:
            if turn % 4 == 3:
                log.truncate(chance.choice([0, chance.randrange(log.tell())]))
            log.write(chance.randbytes(chance.choice([0, 5, 30, 30])))
        writer.push(["*.jsonl"])
        if turn % 5 == 4:
            shutil.rmtree(reader.folder.parent)
        reader.pull(["*.jsonl"])
        assert held(reader) == held(writer)
        writer, reader = (reader, writer) if turn % 3 == 2 else (writer, reader)


def test_a_file_that_is_written_again_unchanged_is_not_sent(gate, nodes):
    (writer, reader), index = nodes, random.Random(0).randbytes(9 << 20)
    for _ in range(2):
        gate.passed.clear()
        (writer.folder / "data/0.arrow").write_bytes(index)
        writer.push(ALL)
        reader.pull(ALL)
        writer.pull(ALL)
    assert gate.passed.total() < 20_000
    assert held(reader) == {"data/0.arrow": index}


def test_only_a_push_of_removals_deletes_and_a_pull_drops_what_a_killed_writer_left(nodes):
    writer, reader = nodes
    for name in ("run.json", "data/0.arrow", ".hidden.json", "status.json"):
        (writer.folder / name).write_text(name)
    writer.push([*ALL, "!status.json"])
    (writer.folder / "data/0.arrow").unlink()
    writer.push(["data/*"])
    (reader.folder / "left.json").write_text("{}")
    reader.pull(ALL, keep_own=True)
    assert set(held(reader)) == {"run.json", "data/0.arrow", "left.json"}
    writer.push(["data/*"], removals=True)
    reader.pull(ALL)
    assert held(reader) == {"run.json": b"run.json"}


def test_files_go_up_in_the_order_of_their_patterns(nodes, monkeypatch):
    sent = []
    monkeypatch.setattr(mirror, "upload", lambda path, place: (sent.append(path.name), storage.upload(path, place)))
    for name in ("data/0.arrow", "saves.json", "run.json"):
        (nodes[0].folder / name).write_text(name)
    nodes[0].push(["run.json", *ALL])
    assert sent == ["run.json", "saves.json", "0.arrow"]


def test_a_copy_is_known_by_its_folder_and_its_neighbours_are_not(nodes):
    assert storage.Mirror.holding(nodes[0].folder) == nodes[0]
    assert storage.Mirror.holding(nodes[0].folder.with_name("other")) is None
