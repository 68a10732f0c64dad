import pytest

from kinoloom.engine.cache.encoding import Encoders
from tests.support import write_clips, write_recipe

BRIEF = {"model": {"blocks": 1, "heads": 1}, "train": {"steps": 2, "optimizer": "adamw"}}
"""Tables for the least run that still shows what it was fed."""


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 4).name, **BRIEF)


@pytest.fixture(scope="session")
def hunyuan(tmp_path_factory):
    from tests.miniatures import hunyuan15

    return hunyuan15.make(tmp_path_factory.mktemp("hunyuan15"))


@pytest.fixture(scope="session")
def omniweaving(tmp_path_factory):
    from tests.miniatures import omniweaving

    return omniweaving.make(tmp_path_factory.mktemp("omniweaving"))


@pytest.fixture
def loaded(monkeypatch):
    """The names of the encoders that have been loaded."""
    names, get = [], Encoders.__getitem__

    def spy(self, name):
        names.extend({name} - self.loaded.keys())
        return get(self, name)

    monkeypatch.setattr(Encoders, "__getitem__", spy)
    return names
