import pytest

from tests.support import write_clips, write_recipe

QUICK = {"steps": 2, "save_every": 1, "warmup_steps": 0, "optimizer": "adamw", "learning_rate": 0.02}


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), model={"blocks": 1, "heads": 1}, train=QUICK)
