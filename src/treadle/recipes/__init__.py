"""The recipes that come with Treadle."""

import importlib.util
from pathlib import Path

from treadle.core.errors import ConfigError
from treadle.training.recipe import Build


def demo() -> Build:
    """The `build` of the demo, which needs an extra."""
    if importlib.util.find_spec("sklearn") is None:
        raise ConfigError(
            "the demo reads its digits from scikit-learn, which is not installed. Install it with: "
            'pip install scikit-learn (or install Treadle with its extra: pip install ".[demo]")'
        )
    from treadle.recipes.digits import build

    return build


def write_template(path: Path) -> Path:
    """Write a recipe to fill in, never over an existing file, and return where."""
    if path.is_dir():
        path /= "recipe.py"
    elif path.suffix != ".py":
        path = path.with_name(f"{path.name}.py")
    if path.exists():
        raise ConfigError(f"{path} exists already, and is left as it is. Give another name: treadle new NAME.py")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(Path(__file__).with_name("template.py").read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}. Give another path.") from error
    return path
