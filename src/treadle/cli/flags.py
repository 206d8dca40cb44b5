"""Parses a recipe's settings as flags, together with a command's own flags."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from treadle.core import seeds
from treadle.training.job import Job
from treadle.training.recipe import Build, build_job, settings_of

Load = Callable[[], Build]


def flag(
    name: str, kind: Any, default: object, metavar: str | None, text: str, spelled: str | None = None
) -> inspect.Parameter:
    described = tyro.conf.arg(name=spelled, help=text, metavar=metavar, help_behavior_hint="")
    annotation = Annotated[kind, described, tyro.conf.FlagCreatePairsOff]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_COMMON = [
    flag("seed", int, 0, "N", "The seed of the run. (default: 0)"),
    flag("deterministic", bool, False, None, "Use only deterministic kernels, which are slower."),
]


@dataclass
class Parsed:
    build: Build
    settings: dict[str, Any]  # the arguments for `build`
    values: dict[str, Any]  # of every flag, including the command's own

    @property
    def own(self) -> dict[str, Any]:
        """The values of those flags that are the command's alone, as the recipe has no setting of their name."""
        return {name: value for name, value in self.values.items() if name not in self.settings}

    @property
    def seeding(self) -> dict[str, Any]:
        return {"seed": self.values["seed"] or 0, "deterministic": self.values["deterministic"]}

    def job(self) -> Job:
        return build_job(self.build, self.settings, **self.seeding)


def reserve_stdout_for_json(arguments: list[str]) -> contextlib.AbstractContextManager[object]:
    """With `--json`, send whatever the recipe prints to standard error."""
    return contextlib.redirect_stdout(sys.stderr) if "--json" in arguments else contextlib.nullcontext()


def parse(load: Load, own: list[inspect.Parameter], arguments: list[str], command: str) -> Parsed:
    seeds.seed(0)  # the recipe may draw random numbers as it is imported, before --seed is known
    build = load()
    settings = settings_of(build)
    names = [setting.name for setting in settings]
    # A recipe may have a setting named like one of the command's. One flag then serves both.
    flags = [*settings, *(each for each in (*_COMMON, *own) if each.name not in names)]

    def collect(**values: Any) -> dict[str, Any]:
        return values

    collect.__doc__ = build.__doc__  # tyro takes the help for each setting from it
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in flags]
    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {each.name: each.annotation for each in flags if each.annotation is not each.empty}
    values = tyro.cli(collect, args=arguments, prog=command)
    return Parsed(build, {name: values[name] for name in names}, values)
