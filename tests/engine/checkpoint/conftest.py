import pytest

from tests.io.storage.fixtures import gate, moto_server, s3, seaweed_server, short_waits_and_no_stores  # noqa: F401
from tests.support import write_clips, write_recipe


@pytest.fixture
def recipe(tmp_path):
    """Two steps, each of them saved, and only the newest checkpoint kept."""
    train = {"steps": 2, "batch": 1, "save_every": 1, "keep": 1, "optimizer": "adamw", "check_memory": False}
    model = {"family": "nano", "blocks": 1, "heads": 1}
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), model=model, train=train)
