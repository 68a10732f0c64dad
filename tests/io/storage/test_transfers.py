"""A fault in a transfer costs one piece, and a store that is away is waited for."""

import random
import threading
from contextlib import closing

import pytest

from kinoloom.core.errors import OutageError
from kinoloom.io import storage
from kinoloom.io.storage import retries, transfers
from tests.io.storage.servers import BUCKET

PIECE = 5 << 20  # the least that S3 takes


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr(transfers, "_PIECE_BYTES", PIECE)
    monkeypatch.setattr(transfers, "_PIECES_AT_ONCE", 2)
    return random.Random(0).randbytes(3 * PIECE + 1000)


def test_a_transfer_that_is_cut_near_its_end_repeats_one_piece(gate, data):
    location, gate.cut_at = f"{gate.store.url}/big", dict.fromkeys(("up", "down"), len(data) - PIECE // 2)
    with storage.uploading(location, len(data)) as sink:
        sink.write(data[:7])
        sink.write(data[7:])
    with storage.open_object(location) as file:
        assert file.read(len(data) + 1) == data
        file.seek(PIECE - 2)
        assert file.read(4) == data[PIECE - 2 : PIECE + 2]
    assert not gate.cut_at
    assert all(len(data) < gate.passed[way] < len(data) + PIECE * 1.1 for way in ("up", "down"))


def test_a_download_goes_on_after_its_process_gave_up(gate, data, tmp_path):
    location = storage.register(f"{gate.store.url}/big", storage.Access(retries=0))
    storage.put_bytes(location, data)
    gate.cut_at = {"down": len(data) - PIECE // 2}
    with pytest.raises(OutageError):
        storage.download(location, tmp_path / "here/big")
    assert not (tmp_path / "here/big").exists()
    gate.passed.clear()
    storage.download(location, tmp_path / "here/big")
    assert [each.read_bytes() for each in (tmp_path / "here").iterdir()] == [data]
    assert gate.passed["down"] < PIECE * 1.1


def test_an_upload_that_fails_leaves_no_object_and_its_parts_can_be_dropped(gate, data):
    def write_and_fail():
        with storage.uploading(f"{gate.store.url}/step-1/big", len(data)) as sink:
            sink.write(data[: PIECE + 1])
            raise MemoryError

    with pytest.raises(MemoryError):
        write_and_fail()
    assert not storage.objects_in(gate.store.url, deep=True)
    with closing(gate.store.client()) as client:
        assert len(client.list_multipart_uploads(Bucket=BUCKET)["Uploads"]) == 1
        storage.abandon_uploads(f"{gate.store.url}/step-")
        assert not client.list_multipart_uploads(Bucket=BUCKET).get("Uploads")


def test_only_a_store_that_has_answered_is_waited_for_and_not_for_ever(gate, monkeypatch, capsys):
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.02)
    monkeypatch.setattr(retries, "_WARNING_EVERY_SECONDS", 0)
    location = f"{gate.store.url}/note"
    with storage.outlasting_outages(minutes=1):
        gate.closed = True
        with pytest.raises(OutageError, match="9 tries"):
            storage.put_text(location, "a")
        gate.closed = False
        storage.put_text(location, "a")
        gate.closed = True
        with pytest.raises(OutageError, match="2 tries"):
            storage.read_bytes(storage.register(f"{location}s", storage.Access(retries=1)))
        threading.Timer(1, setattr, (gate, "closed", False)).start()
        assert storage.read_bytes(location) == b"a"
    assert "s3://clips does not answer" in capsys.readouterr().err
    with storage.outlasting_outages(minutes=0.2 / 60):
        storage.read_bytes(location)
        gate.closed = True
        with pytest.raises(OutageError):
            storage.read_bytes(location)
