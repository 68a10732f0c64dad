import pytest

from kinoloom.core.machine import Machine
from tests.engine.memory.conftest import adapted  # noqa: F401


@pytest.fixture
def pretend(monkeypatch):
    """Call it with a `Machine`, which every command then takes for this one."""
    return lambda machine: monkeypatch.setattr(Machine, "of", lambda device: machine)
