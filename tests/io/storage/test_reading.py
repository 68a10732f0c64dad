"""Byte ranges from each kind of store, and what happens when one goes wrong."""

import base64
import json
import multiprocessing
import ssl
import traceback
from dataclasses import replace
from functools import partial

import pytest

from kinoloom.core.errors import InputError, OutageError, UnusableError
from kinoloom.core.workers import ordered_map
from kinoloom.io import storage
from kinoloom.io.storage import Access
from tests.io.storage import servers

DATA = bytes(range(256)) * 40


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a b.bin").write_bytes(DATA)
    return tmp_path / "clips/a b.bin"


@pytest.fixture(params=["http", "s3", "gs"])
def url(request, site, stored):
    root = f"{site.url}/clips" if request.param == "http" else f"{request.param}://clips"
    access = Access(endpoint=site.url, anonymous=request.param == "gs", retries=3)
    return storage.register(root, access) + "/a b.bin"


def in_turn(*faults):
    rest = iter(faults)
    return lambda request: next(rest, None)


def check_ranges(location):
    assert storage.version(location).size == len(DATA)
    assert storage.read_bytes(location) == DATA
    assert storage.read_bytes(location, 1000, 77) == DATA[1000:1077]
    assert storage.read_bytes(location, 10_000) == DATA[10_000:]
    with pytest.raises(InputError, match="has 10,240 bytes, not the 10,300 needed"):
        storage.read_bytes(location, 10_200, 100)
    with pytest.raises(storage.MissingError, match=r"a b\.bin2 does not exist"):
        storage.read_bytes(f"{location}2")


def test_ranges_of_a_file(stored):
    check_ranges(stored)


def test_ranges_of_an_object(url):
    check_ranges(url)


def test_ranges_from_moto(s3, stored):
    check_ranges(s3.upload(stored.parent, "ranges") + "/a b.bin")


def test_ranges_from_a_server_that_has_none(site, stored):
    site.ranges = False
    check_ranges(f"{site.url}/clips/a b.bin")


def test_passing_faults_are_waited_out(site, url):
    storage.register(url, replace(storage.access.lookup(url)[0], timeout_seconds=0.5, retries=8))
    for faults in ((429, 500, 503), ("cut", "drop", "stall")):
        site.fault = in_turn(*faults)
        assert storage.read_bytes(url, 5, 5000) == DATA[5:5005]


def test_an_outage_is_not_called_damage(site, url):
    site.fault = lambda request: 503
    with pytest.raises(OutageError, match=r"a b\.bin did not answer in 4 tries \(HTTP 503\)"):
        storage.read_bytes(url)
    assert len(site.requests) == 4


def test_a_server_that_is_gone_is_an_outage(tmp_path):
    with servers.http(tmp_path) as site:
        pass
    with pytest.raises(OutageError):
        storage.version(f"{site.url}/a.tar")


@pytest.mark.parametrize(("status", "error"), [(403, storage.DeniedError), (404, storage.MissingError)])
def test_a_refusal_fails_at_once_by_name(site, url, status, error):
    site.fault = lambda request: status
    with pytest.raises(error, match=r"clips/a b\.bin") as caught:
        storage.read_bytes(url, 0, 10)
    assert len(site.requests) == 1
    assert not isinstance(caught.value, UnusableError)


def test_another_version_is_refused(url, stored):
    stamp = storage.version(url).stamp
    assert storage.read_bytes(url, 0, 3, stamp=stamp) == DATA[:3]
    stored.write_bytes(DATA[::-1])
    with pytest.raises(storage.ChangedError):
        storage.read_bytes(url, 0, 3, stamp=stamp)


def test_an_object_that_has_shrunk_below_the_range_is_another_version(url, stored):
    stamp = storage.version(url).stamp
    stored.write_bytes(DATA[:100])
    with pytest.raises(storage.ChangedError):
        storage.read_bytes(url, 5000, 3, stamp=stamp)


@pytest.mark.parametrize("pattern", ["*.tar", "*/*.tar", "**/a*.tar"])
@pytest.mark.parametrize(("status", "error"), [(403, storage.DeniedError), (500, OutageError)])
def test_a_listing_that_fails_is_not_taken_for_an_empty_one(site, pattern, status, error):
    site.fault = lambda request: status
    with pytest.raises(error):
        storage.expand(f"s3://clips/set/{pattern}", Access(retries=1))


@pytest.mark.parametrize("pattern", ["*.tar", "a*", "*/b.tar", "**/*.tar", "x/[ab].tar", "absent/*", "absent/**/*.tar"])
def test_a_glob_finds_the_same_in_a_bucket_as_on_a_disk(s3, tmp_path, pattern):
    for name in ("a.tar", "a.txt", ".hidden.tar", "x/a.tar", "x/b.tar", "x/y/b.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"1")
    roots = s3.upload(tmp_path, "globs"), str(tmp_path)
    there, here = ([at.removeprefix(root) for at in storage.expand(f"{root}/{pattern}", Access())] for root in roots)
    assert there == here


@pytest.mark.usefixtures("site")  # its environment keeps gcsfs from looking for a metadata server
def test_faults_that_waiting_cannot_mend_fail_at_once():
    from botocore.exceptions import UnauthorizedSSOTokenError
    from gcsfs.retry import validate_response
    from google.auth.exceptions import RefreshError

    def throw(error):
        raise error

    for work, message in (
        (partial(validate_response, 400, b'{"error": "invalid bucket name"}', "a"), "HTTP 400"),
        (partial(throw, RefreshError("invalid_grant")), "log in again"),
        (partial(throw, UnauthorizedSSOTokenError()), "log in again"),
        (partial(throw, ssl.SSLCertVerificationError(1, "self-signed certificate")), "self-signed"),
    ):
        with pytest.raises(InputError, match=message):
            storage.retry(work, "item")
    with pytest.raises(OutageError):
        storage.retry(partial(throw, RefreshError("unavailable", retryable=True)), "item")


def test_a_bug_is_not_retried():
    with pytest.raises(ZeroDivisionError):
        storage.retry(lambda: 1 // 0, "item")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="workers are not forked here")
def test_clients_work_on_both_sides_of_a_fork(url):
    assert storage.read_bytes(url, 0, 1) == DATA[:1]
    with ordered_map(partial(storage.read_bytes, url, length=4), range(6), workers=2) as results:
        assert list(results) == [DATA[start : start + 4] for start in range(6)]
    assert storage.read_bytes(url, 1, 1) == DATA[1:2]


def test_each_prefix_has_its_own_credentials(site, stored, tmp_path):
    keys = {
        "aws_access_key_id": "from-file",
        "aws_secret_access_key": "x",
        "endpoint_url": site.url,
        "region_name": "r1",
    }
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "clips/b.bin").write_bytes(b"b")
    storage.register("s3://clips/b.bin", Access(credentials=str(tmp_path / "keys.json")))
    signed = []
    site.fault = lambda request: signed.append(request.headers["Authorization"])
    storage.read_bytes("s3://clips/b.bin")
    storage.read_bytes("s3://clips/a b.bin")
    assert "Credential=from-file/" in signed[0] and "/r1/" in signed[0]
    assert f"Credential={servers.KEY}/" in signed[1]


@pytest.mark.parametrize("text", ['{"aws_secret_access_key": "hunter2"}', '{"aws_secret_access_key": "hunter2', "[]"])
def test_a_bad_credential_file_is_named_and_not_quoted(site, tmp_path, text):
    (tmp_path / "keys.json").write_text(text)
    storage.register("s3://clips", Access(credentials=str(tmp_path / "keys.json")))
    with pytest.raises(InputError, match=r"keys\.json is not JSON with aws_access_key_id") as caught:
        storage.read_bytes("s3://clips/a")
    assert "hunter2" not in str(caught.value)


def test_an_unknown_profile_is_named(site, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(InputError, match=r"s3://clips/a cannot be opened .*absent"):
        storage.filesystem("s3://clips/a")


def test_secrets_in_a_url_are_sent_and_never_shown(site, stored):
    url = site.url.replace("://", "://ann:hunter2@") + "/clips/a%20b.bin?sig=hunter2%2F"
    sent = []
    site.fault = lambda request: sent.append((request.path, request.headers["Authorization"]))
    bare = storage.register(url, Access(retries=0))
    assert "hunter2" not in bare
    assert storage.read_bytes(bare) == DATA
    assert sent == [("/clips/a%20b.bin?sig=hunter2%2F", f"Basic {base64.b64encode(b'ann:hunter2').decode()}")]
    for fault in (403, 404, 400, 500, "cut"):
        site.fault = lambda request, fault=fault: fault
        with pytest.raises((InputError, OutageError)) as caught:
            storage.read_bytes(url)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://ann:p@ss@host/a.tar, then", "see https://***@host/a.tar, then"),
        ("https://host/a.tar?X-Amz-Signature=abc&b=1: denied", "https://host/a.tar?***: denied"),
        ('"https://host/a?t=1" and "https://host/b?t=2"', '"https://host/a?***" and "https://host/b?***"'),
        ("https://host/my clip.mp4?sig=abc", "https://host/my clip.mp4?sig=***"),
        ("s3://bucket/me@2x/shard-00?.tar", "s3://bucket/me@2x/shard-00?.tar"),
        ("/data/why?.mp4 by ann@host", "/data/why?.mp4 by ann@host"),
    ],
)
def test_redaction(text, shown):
    assert storage.redact(text) == shown


def test_the_disk_cache_is_bounded_and_keeps_what_is_used(tmp_path):
    storage.register("s3://clips", Access(disk_cache=str(tmp_path), disk_cache_gb=1e-5))
    fetched = []

    def read(number):
        data = storage.cached("s3://clips/a", number, lambda: fetched.append(number) or bytes([number]) * 1000)
        assert data == bytes([number]) * 1000
        assert sum(path.stat().st_size for path in tmp_path.glob("*.range")) <= 10_000

    for number in range(1, 40):
        read(0)
        read(number)
    assert fetched == list(range(40))
    for path in tmp_path.glob("*.range"):
        path.write_bytes(path.read_bytes()[:-1])
    read(39)
    assert fetched[-2:] == [39, 39]
