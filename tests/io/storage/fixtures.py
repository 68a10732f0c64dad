"""Fixtures for the tests of storage and of shards."""

import pytest

from kinoloom.io.storage import access, retries
from tests.io.storage import servers


@pytest.fixture
def site(tmp_path, monkeypatch):
    """`tmp_path` over HTTP. S3 URLs lead there too, with each folder as a bucket."""
    with servers.http(tmp_path) as site:
        for name, value in servers.store_at(site.url).env.items():
            monkeypatch.setenv(name, value)
        yield site


@pytest.fixture(scope="package")
def moto_server():
    with servers.moto() as store:
        yield store


@pytest.fixture
def s3(moto_server, monkeypatch):
    for name, value in moto_server.env.items():
        monkeypatch.setenv(name, value)
    return moto_server


@pytest.fixture(autouse=True)
def short_waits_and_no_stores(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setattr(retries, "_FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(access, "table", {})
