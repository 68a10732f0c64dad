import pytest

from tests.families.loopback_hub import serving
from tests.miniatures import releases


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub-cache") as server:
        yield server


@pytest.fixture(scope="session")
def a14b(tmp_path_factory):
    """A folder with one Wan 2.2 in diffusers' layout. Tests leave it as it is."""
    releases.wan_diffusers(folder := tmp_path_factory.mktemp("experts"))
    return folder


@pytest.fixture(scope="session")
def comfyui(a14b, tmp_path_factory):
    """The `[model]` table of that model as single files."""
    return releases.wan_comfyui(a14b, tmp_path_factory.mktemp("comfyui"))
