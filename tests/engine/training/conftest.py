import pytest

from tests.support import write_clips, write_recipe


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips"), data={"tasks": {"t2v": 1, "i2v": 1}})
