import pytest

from kinoloom.machine import Machine


@pytest.fixture
def pretend(monkeypatch):
    """Call it with a `Machine`, which every command then takes for this one."""
    return lambda machine: monkeypatch.setattr(Machine, "of", lambda device: machine)
