"""`treadle eval`, `predict` and `explain`: the commands that take a recipe and a run that it made."""

import argparse
import ast
import contextlib
import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any

from treadle import recipes
from treadle.cli.explain import explain_run
from treadle.core import seeds
from treadle.core.errors import ConfigError, DataError, TreadleError
from treadle.core.ranks import rank
from treadle.experiments.predictions import prepare_output, write_predictions
from treadle.experiments.recipe_run import RecipeRun
from treadle.experiments.scores import score
from treadle.experiments.settings import restored_settings
from treadle.runs.location import local_path
from treadle.runs.progress import safe_print
from treadle.training.recipe import Build, build_job, build_of

COMMANDS = {
    "eval": "score a run's weights on the test set, or else the validation sets",
    "predict": "write a run's predictions for new rows or images, as a CSV",
    "explain": "replay a run to a NaN or a spike, and name its cause",
}
_FOR_PREDICTION = """
def for_prediction(input, run_dir, **settings):
    table = treadle.data.Table(input, like=run_dir)  # or treadle.data.ImageFolder(input, size=64, like=run_dir)
    model = ...  # as in build. Treadle loads the run's weights into it
    return model, treadle.Loader(table, batch_size=256)"""


def describe(commands: Any) -> None:
    parsers = {}
    for name, text in COMMANDS.items():
        parser = parsers[name] = commands.add_parser(name, help=text, epilog="The settings are those of the run.")
        parser.add_argument("recipe", type=Path, help="the Python file that the run was trained with, or demo")
        parser.add_argument("--run-dir", metavar="DIR", help="default: the job's run_dir, or runs/<the recipe's name>")
    parsers["predict"].add_argument("input", help="a table, a folder of images, or one image")
    parsers["predict"].add_argument("--out", "-o", required=True, metavar="FILE.csv", help="what to write")
    parsers["explain"].add_argument("--step", type=int, metavar="N", help="default: the failure, or the worst spike")
    for name in ("eval", "explain"):
        parsers[name].add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    """Run one of the commands, and return its exit status."""
    if options.command == "predict":
        _predict(options)
        return 0
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        recipe = _load(options.recipe)
        recorded = _recorded_run(recipe, options)
        if options.command == "eval":
            result: Any = score(recorded)
        else:
            result = explain_run(options.recipe, build_of(recipe), recorded, options.step)
    if rank() == 0:
        safe_print(json.dumps(result.as_dict(), indent=2) if options.json else str(result))
    return int(options.command == "explain" and result.step is not None and not result.reproduced)


def _predict(options: argparse.Namespace) -> None:
    source, out = local_path(options.input, "the input"), local_path(options.out, "--out")
    recipe = _load(options.recipe)
    if not callable(function := getattr(recipe, "for_prediction", None)):
        raise ConfigError(f"{options.recipe} has no function for_prediction. Add one like this:\n{_FOR_PREDICTION}")
    recorded = _recorded_run(recipe, options)
    prepare_output(out, in_use=[source, *recorded.settings.values(), *_literals_in(recipe)])
    try:
        count = write_predictions(recorded, function, source, out)
    except DataError as error:
        if re.search(r" (decimal|delimiter|encoding|header|on_error)=", str(error)):
            raise DataError(f"{error}\nThat argument goes in for_prediction, in {options.recipe}.") from error
        raise
    safe_print(f"Wrote {options.out}: {count:,} {'prediction' if count == 1 else 'predictions'} by {recorded.name}.")


def _literals_in(recipe: Any) -> list[Any]:
    """Among these are the files that a recipe reads and has no setting for, such as its labels or its test set."""
    return [node.value for node in ast.walk(ast.parse(inspect.getsource(recipe))) if isinstance(node, ast.Constant)]


def _load(path: Path) -> Any:
    seeds.seed(0)  # as in training, for what the recipe draws as it is imported
    return recipes.load(path)


def _recorded_run(recipe: Any, options: argparse.Namespace) -> RecipeRun:
    build = build_of(recipe)
    return RecipeRun(build, options.run_dir or _default_run_dir(build, Path("runs", options.recipe.stem)))


def _default_run_dir(build: Build, usual: Path) -> Any:
    """Where `treadle train` keeps the run. The job is built only if it may name a place, as that needs its data."""
    setting = inspect.signature(build).parameters.get("run_dir")
    if setting is not None and setting.default not in (None, setting.empty):
        return setting.default
    if usual.exists() and inspect.isfunction(build) and "run_dir" not in inspect.getsource(build):
        return usual
    try:
        own = build_job(build, restored_settings(build, {}, str(usual)), seed=0).options.get("run_dir")
    except (TreadleError, OSError):
        raise ConfigError("cannot tell where this recipe's run is. Give its directory as --run-dir.") from None
    if not own and not usual.exists():
        raise ConfigError(f"there is no run in {usual}. Train the recipe first, or give its directory as --run-dir.")
    return own or usual
