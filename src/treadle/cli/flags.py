"""A recipe's settings as flags, beside a command's own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from treadle.core import seeds
from treadle.training.job import Job
from treadle.training.recipe import Build, build_job, settings_of

Load = Callable[[], Build]


def flag(name: str, kind: Any, default: object, metavar: str | None, text: str) -> inspect.Parameter:
    described = tyro.conf.arg(help=text, metavar=metavar, help_behavior_hint="")
    annotation = Annotated[kind, described, tyro.conf.FlagCreatePairsOff]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_COMMON = [
    flag("seed", int, 0, "N", "The seed of the run. (default: 0)"),
    flag("deterministic", bool, False, None, "Use only deterministic kernels, which are slower."),
]


@dataclass
class Parsed:
    build: Build
    settings: dict[str, Any]
    values: dict[str, Any]  # of all flags

    @property
    def seeding(self) -> dict[str, Any]:
        return {"seed": self.values["seed"] or 0, "deterministic": self.values["deterministic"]}

    def job(self) -> Job:
        return build_job(self.build, self.settings, **self.seeding)


def parse(load: Load, own: list[inspect.Parameter], arguments: list[str], command: str) -> Parsed:
    seeds.seed(0)  # for what the recipe draws as it is imported, before its flags are known
    build = load()
    settings = settings_of(build)
    names = [setting.name for setting in settings]
    # A recipe may have a setting named like one of the command's. One flag then serves both.
    flags = [*settings, *(each for each in (*_COMMON, *own) if each.name not in names)]

    def collect(**values: Any) -> dict[str, Any]:
        return values

    collect.__doc__ = build.__doc__  # tyro takes the help for each setting from it
    collect.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [each.replace(kind=each.KEYWORD_ONLY) for each in flags]
    )
    collect.__annotations__ = {each.name: each.annotation for each in flags if each.annotation is not each.empty}
    values = tyro.cli(collect, args=arguments, prog=command)
    return Parsed(build, {name: values[name] for name in names}, values)
