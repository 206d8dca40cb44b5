"""The commands, and how their errors and warnings are printed."""

import argparse
import functools
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle import recipes
from treadle._startup import end_of_startup
from treadle.cli import after, data, experiments
from treadle.cli.diagnose import TOOLS, diagnose
from treadle.cli.train import train
from treadle.core.errors import TreadleError, TreadleWarning
from treadle.core.ranks import rank
from treadle.core.version import __version__
from treadle.training.recipe import Build, build_of

_format_warning = warnings.formatwarning


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    warnings.formatwarning = _format_briefly
    try:
        end_of_startup()
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except TreadleError as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == TreadleError.__module__)  # public class
        if not (rank() and getattr(error, "is_shared", False)):  # only rank 0 prints an error that all ranks raise
            print(f"{kind.__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        warnings.formatwarning = _format_warning


def _run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="treadle", description="One PyTorch training loop for every project.")
    parser.add_argument("--version", action="version", version=f"treadle {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="command")
    _describe_recipe(commands, "train", "train a recipe, or continue its run", "[--run-dir DIR]")
    after.describe(commands)
    for name, tool in TOOLS.items():
        _describe_recipe(commands, name, tool.help, "[--json]")
    _describe_recipe(commands, "compare", "train settings on several seeds, and compare them", "--vary SETTING=A,B")
    experiments.describe(commands)
    commands.add_parser("demo", help="train a small network on handwritten digits")
    data.describe_new(commands.add_parser("new", help="write a recipe, for your data or with the blanks to fill"))
    data.describe_pack(commands.add_parser("pack", help="process a dataset once, into columns that are quick to read"))

    # The flags that follow a recipe depend on it, so they are parsed once it is loaded.
    name = arguments[0] if arguments else ""
    takes_recipe = name in ("train", "compare", *TOOLS)
    known = 2 if takes_recipe else 1 if name == "demo" else len(arguments)
    options = parser.parse_args(arguments[:known])
    flags = arguments[known:]
    if takes_recipe:
        load = functools.partial(_recipe, options.recipe)
        command = f"treadle {name} {options.recipe}"
        if name == "train":
            return train(load, flags, options.recipe.stem, command, arguments)
        if name == "compare":
            return experiments.compare(load, flags, options.recipe.stem, command)
        return diagnose(TOOLS[name], load, flags, command)
    if options.command == "demo":
        return train(recipes.demo, flags, "demo", "treadle demo", arguments)
    if options.command in after.COMMANDS:
        return after.run(options)
    if options.command == "new":
        data.run_new(options)
    elif options.command == "pack":
        data.run_pack(options)
    elif options.command in ("runs", "report", "export"):
        experiments.run(options)
    else:
        parser.print_help()
    return 0


def _describe_recipe(commands: Any, name: str, text: str, flags: str) -> None:
    commands.add_parser(
        name,
        help=text,
        usage=f"treadle {name} recipe.py [--SETTING VALUE ...] [--seed N] {flags}",
        epilog=f"To list a recipe's settings and all other flags: treadle {name} recipe.py --help",
    ).add_argument("recipe", type=Path, help="a Python file with a function build, or demo; it comes first")


def _recipe(path: Path) -> Build:
    return build_of(recipes.load(path))


def _format_briefly(message: Warning | str, *rest: Any, **more: Any) -> str:
    if isinstance(message, TreadleWarning):
        return f"Warning: {message}\n"
    return _format_warning(message, *rest, **more)
