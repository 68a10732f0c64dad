import pytest

from kinoloom.core.geometry import Geometry
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings


@pytest.fixture
def root(tmp_path):
    """An empty folder for a data set."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def corpus(tmp_path):
    def corpus(source, scanner=None, **keys):
        settings = DataSettings.parse({"source": str(source), **keys})
        geometry = Geometry(resolution=(64, 32), frames=5)
        return Corpus.scan([settings], geometry, Scanner(tmp_path / "indexes", **(scanner or {})))

    return corpus


@pytest.fixture
def scan(corpus):
    def scan(source, **keys):
        [found] = corpus(source, **keys).sources
        return found

    return scan
