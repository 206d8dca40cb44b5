"""Recipes: Python files with a function `build`, whose keyword arguments are the settings."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.core import seeds
from treadle.core.errors import ConfigError, warn
from treadle.runs.experiment import plain
from treadle.training.job import Job

Build = Callable[..., Job]


def load_recipe(path: Path) -> Build:
    """Run a recipe's file, and return its `build`."""
    return build_of(run_recipe(path))


def run_recipe(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"there is no recipe at {path}. Check the path, or write one with: treadle new")
    return _run_file(path)


def build_of(recipe: ModuleType) -> Build:
    return _function_of(recipe, "build", "a treadle.Job; see: treadle new")


def load_function(path: Path, function: str, returning: str) -> Callable[..., Any]:
    """Run a user's file, and return one of its functions."""
    if not path.is_file():
        raise ConfigError(f"there is no file at {path}. Check the path.")
    return _function_of(_run_file(path), function, returning)


def _run_file(path: Path) -> ModuleType:
    # Under its own name and with its folder on the path, it can import its neighbours, and workers that
    # are spawned can import it.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names or "." in path.stem
    name = "treadle_recipe" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"{path} is not a Python file. A recipe's name ends in .py.")
    folder = str(path.resolve().parent)
    sys.path.insert(len(sys.path) if taken else 0, folder)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function_of(module: ModuleType, function: str, returning: str) -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(module, function, None)
    if not callable(found):
        raise ConfigError(f"{module.__file__} has no function {function}. Add one that returns {returning}")
    return found


def settings_of(build: Build) -> list[inspect.Parameter]:
    """The parameters of `build` that can be given by name."""
    try:
        parameters = inspect.signature(build, eval_str=True).parameters.values()
    except NameError as error:
        raise ConfigError(f"in the annotations of build, {error}. Import it outside TYPE_CHECKING.") from None
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return [p.replace(annotation=str | None) if p.default is None and p.annotation is p.empty else p for p in named]


def build_job(build: Build, settings: Mapping[str, Any], seed: int, *, deterministic: bool = False) -> Job:
    """Seed, call `build`, and record the settings as the job's config."""
    config = plain(settings, "config")
    seeds.seed(seed, deterministic=deterministic)
    job = build(**settings)
    if not isinstance(job, Job):
        raise ConfigError(
            f"build must return a treadle.Job, but returned {job!r}. "
            "End it with: return treadle.Job(trainer, train, valid, epochs=epochs)"
        )
    if deterministic:  # again, in case the recipe called treadle.seed itself
        seeds.choose_kernels(deterministic)
    if seed and seeds.declared_seed() != seed:
        warn("seed-overridden", f"the recipe calls treadle.seed, which overrides the seed {seed}. Remove that call.")
    own = plain(job.options.get("config") or {}, "config")
    job.options["config"] = config | own if isinstance(own, dict) else own
    return job
