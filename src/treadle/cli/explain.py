"""`treadle explain`: the verdict, and the `treadle train` command that makes its fork."""

import contextlib
import dataclasses
import io
import itertools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.cli.flags import parse
from treadle.core.errors import ConfigError
from treadle.diagnose.explain.explanation import Explanation, explain
from treadle.experiments.recipe_run import RecipeRun
from treadle.runs.experiment import flattened, plain
from treadle.runs.fork import Fork
from treadle.training.recipe import Build, settings_of

_NO_COMMAND = "Fork it in Python: no flags of treadle train give the settings that the run had."


def explain_run(recipe: Path, build: Build, run: RecipeRun, step: int | None) -> Explanation:
    explanation = explain(run.job(), run.run_dir, step)
    if explanation.fork is None:
        return explanation
    settings = _settings_as_flags(build, run.settings)
    if settings is None:
        return dataclasses.replace(explanation, verdict=f"{explanation}\n{_NO_COMMAND}")
    command = shlex.join(["treadle", "train", str(recipe), *settings, *_own_flags(run, explanation.fork)])
    return dataclasses.replace(explanation, verdict=f"{explanation}\n  {command}")


def _settings_as_flags(build: Build, settings: dict[str, Any]) -> list[str] | None:
    """A fork has the settings that it is given, so these repeat its parent's. None unless they parse to the same."""
    defaults: dict[str, Any] = {}
    for setting in settings_of(build):
        with contextlib.suppress(ConfigError):  # the default is one that cannot be recorded, or there is none
            defaults |= flattened({setting.name: plain(setting.default, "")})
    wanted = plain(settings, "config")
    changed = {name: value for name, value in flattened(wanted).items() if defaults.get(name, ...) != value}
    flags = [word for name, value in changed.items() for word in _flag(name, value, defaults.get(name))]
    with contextlib.suppress(SystemExit, ConfigError), contextlib.redirect_stderr(io.StringIO()):
        if plain(parse(lambda: build, [], flags, "treadle train").settings, "config") == wanted:
            return flags
    return None


def _own_flags(run: RecipeRun, fork: Fork) -> Iterator[str]:
    """Those of `treadle train` itself. One that the recipe has as a setting is among the settings."""
    record = run.stored.record
    values = {
        "seed": record["seed"],
        "deterministic": bool(record.get("deterministic")),
        "ranks": record["ranks"] if record.get("ranks", 1) > 1 else None,
        "validate_batches": run.signature.get("valid.validate_batches"),
    }
    for name, value in values.items():
        if value and name not in run.settings:
            yield from _flag(name, value, False)
    yield from [*_flag("run_dir", _unused_beside(run.name)), *_flag("from", run.name), *_flag("from_step", fork.step)]
    if fork.skip_batches:
        yield from _flag("skip_batches", fork.skip_batches)


def _flag(name: str, value: Any, default: Any = None) -> list[str]:
    parents, dot, last = name.replace("_", "-").rpartition(".")
    if isinstance(value, bool) and isinstance(default, bool):
        return [f"--{parents}{dot}{'' if value else 'no-'}{last}"]
    flag, words = f"--{parents}{dot}{last}", _words(value)
    return [f"{flag}={words[0]}"] if len(words) == 1 and words[0].startswith("-") else [flag, *words]


def _words(value: Any) -> list[str]:
    return [word for item in value for word in _words(item)] if isinstance(value, list) else [str(value)]


def _unused_beside(run_dir: str) -> str:
    stem = os.path.abspath(run_dir) if Path(run_dir).name in ("", "..") else run_dir
    names = (f"{stem}-fork{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not os.path.exists(name))
