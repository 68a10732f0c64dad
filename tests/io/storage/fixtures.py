"""Fixtures for the tests of storage and of shards."""

import secrets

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


@pytest.fixture(scope="package")
def seaweed_server(tmp_path_factory):
    with servers.seaweed(tmp_path_factory.mktemp("seaweed")) as store:
        yield store


@pytest.fixture(params=["moto_server", pytest.param("seaweed_server", marks=pytest.mark.store)])
def gate(request, monkeypatch):
    """Each kind of store, behind a relay. `gate.store.url` is a folder of this test's own."""
    with servers.gated(request.getfixturevalue(request.param)) as gate:
        gate.store = gate.store._replace(url=f"{gate.store.url}/{secrets.token_hex(4)}")
        for name, value in gate.store.env.items():
            monkeypatch.setenv(name, value)
        yield gate


@pytest.fixture(autouse=True)
def short_waits_and_no_stores(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.delenv("KINOLOOM_DISK_CACHE", raising=False)
    monkeypatch.setattr(retries, "_FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(access, "table", {})
