"""The same shards give the same run wherever they are, and whatever the store does."""

import random
from collections import Counter

import pytest

from kinoloom.app.commands.pack import pack
from kinoloom.data.index.streams import open_stream
from kinoloom.io import storage
from tests.data.formats.shards.tars import batches, draws, plain_shards, scan
from tests.io.storage import servers


def run(source, folder, steps=3, workers=0, **keys):
    plan = draws(source, folder, held_out=0.2, **keys)
    index = plan.sources[0].index
    return index.fingerprint(index.column("usable")), batches(plan, steps, workers)


def test_the_run_is_the_same_from_a_disk_http_and_moto(tmp_path, s3):
    folder = plain_shards(tmp_path / "clips")
    expected, bucket = run(folder, tmp_path), s3.upload(folder, "same")
    assert len({pixels for *_, pixels in expected[1]}) > 4
    assert run(bucket, tmp_path) == run(f"{bucket}/s-*.tar", tmp_path) == expected
    with servers.http(folder) as site:
        assert run(f"{site.url}/s-{{00..02}}.tar", tmp_path) == expected


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_a_tenth_of_reads_going_wrong_changes_no_batch(tmp_path, site, kind):
    expected = run(plain_shards(tmp_path / "clips"), tmp_path, steps=20)
    faults, chance, met = [503, "stall", "cut", 429, "drop", 500], random.Random(3), Counter()

    def one_in_ten(request):
        if chance.random() < 0.1:
            met[fault := faults[met.total() % len(faults)]] += 1
            return fault
        return None

    site.fault = one_in_ten
    root = f"{site.url}/clips" if kind == "http" else "s3://clips"
    assert run(f"{root}/s-{{00..02}}.tar", tmp_path, steps=20, workers=2, timeout_seconds=0.5) == expected
    assert met.keys() == set(faults)


def test_only_a_members_bytes_are_read_and_a_disk_cache_spares_even_those(tmp_path, site):
    plain_shards(tmp_path / "clips")
    stream = scan("s3://clips/s-00.tar", tmp_path, disk_cache=str(tmp_path / "cache"))[2].target
    site.sent, site.requests = 0, []
    assert open_stream(stream) == open_stream(stream)
    assert (site.sent, len(site.requests)) == (stream.length, 1)


def pack_and_read(store, tmp_path, workers=0):
    folder = plain_shards(tmp_path / "clips")
    pattern = pack(store.upload(folder, "plain"), f"{store.url}/packed", shard_clips=5)
    assert pattern == f"{store.url}/packed/shard-{{000000..000002}}.tar"
    assert run(pattern, tmp_path, workers=workers) == run(folder, tmp_path)


def test_packing_from_moto_to_moto(tmp_path, s3, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack_and_read(s3, tmp_path)


@pytest.mark.store
def test_seaweedfs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with servers.seaweed(tmp_path / "weed") as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        pack_and_read(store, tmp_path, workers=2)
        with pytest.raises(storage.MissingError, match=r"absent\.tar"):
            scan(f"{store.url}/absent.tar", tmp_path)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
        with pytest.raises(storage.DeniedError, match=r"s-00\.tar"):
            scan(f"{store.url}/plain/s-00.tar", tmp_path)
