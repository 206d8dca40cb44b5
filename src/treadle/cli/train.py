"""`treadle train`: a recipe's settings as flags, beside the command's own."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import tyro

from treadle.core import seeds
from treadle.training.recipe import Build, build_job, settings_of


def _flag(name: str, kind: Any, default: object, metavar: str | None, text: str) -> inspect.Parameter:
    described = tyro.conf.arg(help=text, metavar=metavar, help_behavior_hint="")
    annotation = Annotated[kind, described, tyro.conf.FlagCreatePairsOff]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def train(load: Callable[[], Build], arguments: list[str], name: str, command: str) -> None:
    """Train the recipe that `load` gives, in `runs/<name>` unless it or a flag says otherwise."""
    seeds.seed(0)  # for what the recipe draws as it is imported, before its flags are known
    build = load()
    own = [
        _flag("seed", int, 0, "N", "The seed of the run. (default: 0)"),
        _flag("run_dir", Path | None, None, "DIR", f"Where the run is kept. (default: runs/{name})"),
        _flag("deterministic", bool, False, None, "Use only deterministic kernels, which are slower."),
        _flag("accept_changes", tuple[str, ...], (), "NAME [NAME ...]", "Continue a run despite these changes."),
    ]
    settings = settings_of(build)
    names = [setting.name for setting in settings]
    # A recipe may have a setting named like one of the command's. One flag then serves both.
    values = _parse([*settings, *(flag for flag in own if flag.name not in names)], build, arguments, command)

    job = build_job(build, {k: values[k] for k in names}, values["seed"] or 0, deterministic=values["deterministic"])
    options = {"run_dir": values["run_dir"] or job.options.get("run_dir") or Path("runs", name)}
    if values["accept_changes"]:
        options["accept_changes"] = values["accept_changes"]
    job.fit(**options)


def _parse(flags: list[inspect.Parameter], build: Build, arguments: list[str], command: str) -> dict[str, Any]:
    def collect(**values: Any) -> dict[str, Any]:
        return values

    collect.__doc__ = build.__doc__  # tyro takes the help for each setting from it
    collect.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    )
    collect.__annotations__ = {flag.name: flag.annotation for flag in flags if flag.annotation is not flag.empty}
    return tyro.cli(collect, args=arguments, prog=command)
