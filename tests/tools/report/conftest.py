import pytest

from tests.tools.report.folders import write_data, write_run


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def run(tmp_path, recipe):
    return write_run(tmp_path / "walk", recipe)
