"""The recipes that come with Treadle."""

import importlib.util
from pathlib import Path
from types import ModuleType

from treadle.core.errors import ConfigError
from treadle.training.recipe import Build, build_of, run_recipe


def load(path: Path) -> ModuleType:
    """Run the recipe that a command names: a file, or `demo`."""
    return _demo() if path == Path("demo") and not path.is_file() else run_recipe(path)


def demo() -> Build:
    """Return the demo's `build` function. The demo needs scikit-learn."""
    return build_of(_demo())


def _demo() -> ModuleType:
    if importlib.util.find_spec("sklearn") is None:
        raise ConfigError(
            "the demo reads its digits from scikit-learn, which is not installed. Install it with: "
            'pip install scikit-learn (or install Treadle with its extra: pip install ".[demo]")'
        )
    return importlib.import_module("treadle.recipes.digits")
