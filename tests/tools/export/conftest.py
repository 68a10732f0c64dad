from functools import cache
from importlib import import_module

import pytest

from kinoloom.families import FAMILIES


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """Opens a family's miniature, named as `family` or `family:variant`, with other settings if they are given."""

    @cache
    def make(name):
        family, *variant = name.split(":")
        if family == "nano":
            return {"family": "nano", "blocks": 2, "heads": 1}
        return import_module(f"tests.miniatures.{family}").make(tmp_path_factory.mktemp(family), *variant)

    def open_miniature(name, **settings):
        kind = FAMILIES[name.partition(":")[0]]
        return kind(kind.settings_type.parse(make(name) | settings))

    return open_miniature
