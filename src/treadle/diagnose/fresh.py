"""Building a recipe's job in a process that has never run any of the user's code."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from treadle.core import seeds
from treadle.core.errors import ConfigError, TreadleError
from treadle.training.job import Job
from treadle.training.recipe import Build, build_job, load_function, settings_of

T = TypeVar("T")

_INSIDE = "TREADLE_FRESH_PROCESS"
_COMMAND = "from treadle.diagnose.fresh import serve; serve()"


class Named(NamedTuple):
    """A function at the top of a file. `module` is its name if it is part of a package."""

    file: Path
    function: str
    module: str | None


@dataclass(frozen=True)
class Recipe:
    build: Named | bytes  # or else its pickle
    settings: dict[str, Any]
    seed: int
    deterministic: bool

    def changed(self, settings: Mapping[str, Any], seed: int) -> "Recipe":
        own = {"seed": seed} if "seed" in self.settings else {}
        return dataclasses.replace(self, settings={**self.settings, **settings, **own}, seed=seed)

    def job(self) -> Job:
        seeds.seed(0)  # for what it draws as it is imported
        if isinstance(self.build, bytes):
            build = pickle.loads(self.build)
        elif self.build.module is not None:
            build = getattr(importlib.import_module(self.build.module), self.build.function)
        else:
            build = load_function(self.build.file, self.build.function, "a treadle.Job")
        return build_job(build, self.settings, self.seed, deterministic=self.deterministic)


def recipe_of(build: Build, settings: Mapping[str, Any] | None, seed: int, deterministic: bool, tool: str) -> Recipe:
    if os.environ.get(_INSIDE):
        raise ConfigError(f'{tool} imports this file again. Put the call under `if __name__ == "__main__":`.')
    if not callable(build):
        raise ConfigError(f"{tool} takes the function that builds a job, not a {type(build).__name__}: {tool}(build).")
    given = dict(settings or {})
    while isinstance(build, functools.partial) and not build.args:
        given = build.keywords | given
        build = build.func
    defaults = {each.name: each.default for each in settings_of(build)}
    own = {"seed": seed} if "seed" in defaults else {}
    # Defaults are recorded with a run too, so that a change of one is noticed.
    simple = {name: value for name, value in defaults.items() if _is_simple(value)}
    return Recipe(_sendable(build), simple | own | given, seeds.checked_seed(seed), deterministic)


def _is_simple(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_simple, value))
    return isinstance(value, int | float | str | Path | None)


class Starter:
    """Calls functions in fresh processes, one at a time.

    Importing torch takes seconds. So on Linux a process that has done only that is kept, and forks for each call.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._server: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: Any, shows_output: bool = False) -> T:
        """What the function returns. Its failure is raised as a TreadleError."""
        folder = Path(self._folder.name)
        (folder / "path").write_bytes(pickle.dumps([os.path.abspath(each) for each in sys.path]))
        (folder / "call").write_bytes(pickle.dumps((function, arguments, shows_output)))
        (folder / "result").unlink(missing_ok=True)
        if self._server is None or self._server.poll() is not None:
            command, pipe = [sys.executable, "-c", _COMMAND, str(folder)], subprocess.PIPE
            self._server = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | {_INSIDE: "1"})
        assert self._server.stdin is not None
        assert self._server.stdout is not None
        self._server.stdin.write(b"\n")
        self._server.stdin.flush()
        status = self._server.stdout.readline().strip().decode()
        if not status or sys.platform != "linux":
            status = str(self._server.wait())
        if not (folder / "result").exists():
            raise TreadleError(f"its process ended with status {status}")
        failure, result = pickle.loads((folder / "result").read_bytes())
        if failure:
            raise TreadleError(failure)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """A call that is under way is told to stop, and a run then saves."""
        if self._server is not None:
            self._server.terminate()
            self._server.communicate()
        self._folder.cleanup()


def serve() -> None:
    folder, answers = Path(sys.argv[1]), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    if sys.platform != "linux":
        return _answer(folder) if sys.stdin.readline() else None
    importlib.import_module("torch._dynamo")  # as every optimizer does
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child gets it from the terminal
    while sys.stdin.readline():
        if (child := os.fork()) == 0:
            answers.close()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            return _answer(folder)
        signal.signal(signal.SIGTERM, functools.partial(_pass_on, child))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(BrokenPipeError):
            answers.write(b"%d\n" % status)


def _pass_on(child: int, number: int, _: object) -> None:
    os.kill(child, number)


def _answer(folder: Path) -> None:
    sys.path[:] = pickle.loads((folder / "path").read_bytes())
    sys.stdin = open(os.devnull)  # noqa: SIM115
    outcome: tuple[str | None, Any]
    try:
        function, arguments, shows_output = pickle.loads((folder / "call").read_bytes())
        for descriptor in () if shows_output else (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        outcome = None, function(*arguments)
    except KeyboardInterrupt:
        return
    except TreadleError as error:
        outcome = f"{type(error).__name__}: {error}", None
    except Exception:
        outcome = traceback.format_exc(-4), None
    (folder / "result").write_bytes(pickle.dumps(outcome))


def _sendable(build: Build) -> Named | bytes:
    """By name where it has a file, so that all of that file runs afresh. From a notebook or a closure, by value."""
    module, name = inspect.getmodule(build), getattr(build, "__name__", "")
    file = getattr(module, "__file__", None)
    if module is not None and file is not None and os.path.isfile(file) and getattr(module, name, None) is build:
        in_package = module.__spec__ is not None and bool(module.__spec__.parent)
        return Named(Path(file).resolve(), name, module.__spec__.name if module.__spec__ and in_package else None)
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(build))
    except Exception as error:
        raise ConfigError(f"build cannot be sent to a fresh process: {error}. Put it at the top of a file.") from error
