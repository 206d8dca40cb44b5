"""The recipes that come with Treadle."""

import importlib.util

from treadle.core.errors import ConfigError
from treadle.training.recipe import Build


def demo() -> Build:
    """Return the demo's `build` function. The demo needs scikit-learn."""
    if importlib.util.find_spec("sklearn") is None:
        raise ConfigError(
            "the demo reads its digits from scikit-learn, which is not installed. Install it with: "
            'pip install scikit-learn (or install Treadle with its extra: pip install ".[demo]")'
        )
    from treadle.recipes.digits import build

    return build
