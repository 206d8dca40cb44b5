import sys

import pytest


@pytest.fixture(autouse=True)
def _recipes_forgotten(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a recipe may be edited within the second
    yield
    for name in ("recipe", "source", "points", "treadle_recipe"):
        sys.modules.pop(name, None)
